import pytest

from tests.support.outside import require_module, require_program
from tilewright.planning.lookup import CPU
from tilewright.planning.plans import primitives


@pytest.fixture(autouse=True)
def seeded_on_one_thread(torch):
    """Beside another test process, OpenMP's threads would mostly wait for each other."""
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=["inductor", "aot_eager"])
def backend(request, monkeypatch, tmp_path):
    """The name of a backend of `torch.compile`."""
    if request.param != "inductor":
        yield request.param
        return
    require_program("g++")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    # Vector headers and the probes for them take most of the C++ compiler's time.
    quick = {"cpp.simdlen": 1, "cpp.vec_isa_ok": True, "cpp_cache_precompile_headers": False}
    with require_module("torch._inductor.config").patch(quick):
        yield request.param


@pytest.fixture
def without_kernels(monkeypatch):
    """As where no code can be generated. It spares compiling kernels that other tests cover."""
    monkeypatch.setattr(CPU, "target", None)
    primitives.clear()
    yield
    primitives.clear()


@pytest.fixture
def any_size(monkeypatch):
    """Calls of every size go to Tilewright, where small ones would be left to PyTorch."""
    monkeypatch.setattr("tilewright.interop.torch._serving.ways.is_gainful", lambda *_: True)
    monkeypatch.setattr("tilewright.interop.torch._backend.segments._FEW", 0)
    primitives.clear()
    yield
    primitives.clear()


@pytest.fixture
def planned(monkeypatch):
    """The plan of each operation that an operator or a network binds, in order."""
    plans, find = [], require_module("tilewright.graph.layers.base").primitive_for

    def record(*arguments):
        plans.append((primitive := find(*arguments)).plan)
        return primitive

    monkeypatch.setattr("tilewright.graph.layers.base.primitive_for", record)
    primitives.clear()
    return plans
