"""Checks against outside systems. Ask for those through `tests.support.outside`."""

from contextlib import closing
from unittest import mock

import pytest

from benchmarks.harness import Settings, Unavailable
from benchmarks.harness.worker import Worker
from benchmarks.peers import onednn
from tests.support.networks import imagenet_input
from tests.support.outside import missing, require_model, require_module
from tilewright.planning.lookup import CPU
from tilewright.planning.plans import primitives


@pytest.fixture
def without_kernels():
    """The reference computes each call, so that many problems take no time to compile."""
    primitives.clear()
    with mock.patch.dict(vars(CPU), target=None):
        yield
    primitives.clear()


@pytest.fixture(scope="session")
def torch():
    return require_module("torch")


@pytest.fixture(scope="session")
def onednn_process():
    """oneDNN brings a C++ runtime of its own, and so needs a process of its own."""
    with closing(Worker(Settings(threads=1), onednn.environment())) as process:
        try:
            process.call(onednn.version)
        except Unavailable:
            missing("oneDNN")
        yield process


@pytest.fixture(scope="session")
def resnet18_weights():
    """The pretrained arrays of timm's ResNet-18, by name."""
    path = require_model("timm/resnet18.a1_in1k", "model.safetensors")
    return require_module("safetensors.numpy").load_file(path)


@pytest.fixture(scope="session")
def photograph():
    """Stefan van der Walt's cat (CC0), as ImageNet models take it: float32 (1, 3, 224, 224)."""
    return imagenet_input("chelsea")
