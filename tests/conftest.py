import zlib

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from tests.support.emulation import emulated_engine
from tests.support.targets import runnable_targets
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


@pytest.fixture(scope="session", params=runnable_targets(), ids=lambda target: target.isa)
def cpu(request):
    """An engine for each instruction set that this processor can run."""
    return CpuEngine(request.param)


@pytest.fixture(scope="session")
def neon(tmp_path_factory):
    """An engine for Arm, emulated where need be. Each launch then takes some 20 ms."""
    if not host_targets()[0].is_x86:
        yield CpuEngine()
        return
    with emulated_engine(tmp_path_factory.mktemp("neon")) as engine:
        yield engine


@pytest.fixture(scope="session", params=[*(t.isa for t in runnable_targets() if t.is_x86), "neon"])
def any_cpu(request):
    """Each engine of `cpu`, and `neon`."""
    if request.param == "neon":
        return request.getfixturevalue("neon")
    return CpuEngine(next(t for t in runnable_targets() if t.isa == request.param))


@pytest.fixture
def rng(request):
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
