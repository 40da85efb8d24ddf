import zlib

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from tilewright.cpu.engine import CpuEngine
from tilewright.language.target import host_targets

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", params=host_targets(), ids=lambda target: target.isa)
def cpu(request):
    """An engine for each instruction set that this processor can run."""
    return CpuEngine(request.param)


@pytest.fixture
def rng(request):
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
