"""A pytest plugin that sends the tests of no particular engine to a GPU.

pytest -p tests.support.gpu.by_default [--imitated] tests/functions/test_pooling.py
"""

from contextlib import nullcontext
from unittest import mock

import pytest

from tests.support.gpu.machines import imitated_gpus
from tilewright.planning import lookup


def pytest_addoption(parser):
    parser.addoption("--imitated", action="store_true", help="imitate the GPU on the host")


@pytest.fixture(autouse=True, scope="session")
def gpu_by_default(request):
    machine = imitated_gpus() if request.config.getoption("imitated") else nullcontext()
    with machine, mock.patch.object(lookup, "CPU", lookup.find_engine("cuda")):
        yield
