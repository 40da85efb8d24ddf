import pytest


@pytest.fixture(autouse=True)
def seeded_on_one_thread(torch):
    """Beside another test process, OpenMP's threads would mostly wait for each other."""
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
