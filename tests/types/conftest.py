import pytest

from tests.support.gpu.machines import imitated_gpus


@pytest.fixture(params=["cpu", "cuda"])
def engine(request):
    """The name of each engine. The GPU is imitated."""
    if request.param == "cpu":
        yield "cpu"
    else:
        with imitated_gpus():
            yield "cuda"
