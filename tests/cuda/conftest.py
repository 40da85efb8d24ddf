"""These tests imitate a GPU on the host. Those marked `gpu` make the same checks on a real one."""

import pytest

from tests.support.gpu.machines import AsTheyLie, imitated_gpus, real_gpu
from tilewright.planning.lookup import find_engine


@pytest.fixture
def bindings():
    """The driver of two imitated GPUs."""
    with imitated_gpus(devices=2) as driver:
        yield driver


@pytest.fixture(params=["imitated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """While it lasts, engine="cuda" works."""
    if request.param == "real":
        return AsTheyLie(real_gpu())
    bindings = request.getfixturevalue("bindings")
    return AsTheyLie(find_engine("cuda"), bindings)
