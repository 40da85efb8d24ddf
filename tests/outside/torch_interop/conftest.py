import pytest

from tests.support.outside import require_module, require_program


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
