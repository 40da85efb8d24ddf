import pytest


@pytest.fixture(autouse=True)
def seeded(torch):
    torch.manual_seed(0)
