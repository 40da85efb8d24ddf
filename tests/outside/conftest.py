"""Checks against outside systems. Ask for those through `tests.support.outside`."""

import pytest

from tests.support.networks import imagenet_input
from tests.support.outside import require_data, require_model, require_module


@pytest.fixture(scope="session")
def outside_data():
    """The folder of outside files."""
    return require_data("")


@pytest.fixture(scope="session")
def torch():
    return require_module("torch")


@pytest.fixture(scope="session")
def resnet18_weights():
    """The pretrained arrays of timm's ResNet-18, by name."""
    path = require_model("timm/resnet18.a1_in1k", "model.safetensors")
    return require_module("safetensors.numpy").load_file(path)


@pytest.fixture(scope="session")
def photograph():
    """Stefan van der Walt's cat (CC0), as ImageNet models take it: float32 (1, 3, 224, 224)."""
    return imagenet_input("chelsea")
