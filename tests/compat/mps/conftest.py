import pytest

from tilewright.compat import mps


@pytest.fixture
def device():
    return mps.default_device()


@pytest.fixture
def commands(device):
    return device.make_command_queue().make_command_buffer()
