"""Checks against outside systems. Ask for those through `tests.support.outside`."""

import numpy as np
import pytest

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
    square = require_module("skimage.data").chelsea()[:, 75:375]
    pixels = require_module("skimage.transform").resize(square, (224, 224))
    normalised = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return np.ascontiguousarray(normalised.transpose(2, 0, 1)[None], np.float32)
