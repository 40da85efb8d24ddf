import pytest

from tests.support.outside import require_module


@pytest.fixture(autouse=True)
def one_task_at_a_time():
    with require_module("dask").config.set(scheduler="synchronous"):
        yield
