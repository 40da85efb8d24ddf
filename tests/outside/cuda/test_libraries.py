"""The engine beside NVIDIA's bindings and PyTorch."""

import re
import subprocess
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tests.outside.cuda.through_bindings import SIGNATURES
from tests.support.gpu import driver as imitation
from tests.support.gpu.lending import CUDA, Lent, OnHost, relabelled
from tests.support.gpu.machines import imitated_gpus, real_gpu
from tests.support.outside import require_module, require_program
from tests.support.processes import run_python
from tilewright.cuda import driver

HERE = Path(__file__).parent
STREAM = 77


def test_every_driver_call_passes_through_the_real_bindings(tmp_path):
    require_module("cuda.bindings.driver")
    with imitated_gpus():  # or else skip
        library = tmp_path / "libcuda.so.1"
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library]
    subprocess.run([require_program("cc"), *options, HERE / "libcuda.c"], check=True)
    process = run_python(HERE / "through_bindings.py", library, LD_LIBRARY_PATH=tmp_path)
    assert process.returncode == 0, process.stderr
    assert set(re.findall(r"\bcu[A-Z]\w+", Path(driver.__file__).read_text())) == set(SIGNATURES)


def test_the_imitation_has_the_drivers_constants():
    real = require_module("cuda.bindings.driver")
    attributes = imitation.CUdevice_attribute, imitation.CUpointer_attribute
    for kind in imitation.CUresult, imitation.CUevent_flags, *attributes:
        for member in kind:
            assert getattr(getattr(real, kind.__name__), member.name) == member.value
    assert real.CU_STREAM_LEGACY == imitation.LEGACY


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16"])
def test_pytorchs_capsules_cross_in_both_directions(torch, name):
    x = torch.arange(-12, 12).to(getattr(torch, name)).reshape(2, 3, 4)[:, 1:].permute(2, 0, 1)
    with imitated_gpus():
        y = tw.elementwise(Lent(x), "relu")
        assert y.dtype.name == name
        assert torch.equal(torch.from_dlpack(OnHost(y)), x.relu())


@pytest.fixture
def second_gpu(torch, monkeypatch):
    """Makes a tensor claim cuda:1. As in PyTorch, it exports only while that is current."""

    def current(device):
        return mock.patch.object(torch.cuda, "current_device", lambda: device.index)

    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", current)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: STREAM, raising=False)

    class Claiming(torch.Tensor):
        is_cuda, device = True, torch.device("cuda:1")

        def get_device(self):
            return 1

        def __dlpack__(self, *, stream=None, **options):
            if torch.cuda.current_device() != 1:
                raise BufferError("cuda:1 is not the current device")
            return relabelled(self.as_subclass(torch.Tensor).__dlpack__(**options), CUDA, 1)[0]

    with imitated_gpus(devices=2) as bindings:
        yield bindings, lambda tensor: tensor.as_subclass(Claiming)


def test_a_tensors_stream_waits_on_any_device_and_the_host_does_not(torch, second_gpu):
    (bindings, on_second_gpu), x, out = second_gpu, -torch.ones(2), torch.zeros(2)
    tw.elementwise(on_second_gpu(x), "abs", out=on_second_gpu(out))

    assert not out.any()
    bindings.finish(STREAM)
    assert out.tolist() == [1, 1] and out._version > 0
    assert torch.cuda.current_device() == 0


def test_a_negation_that_is_only_a_flag_is_not_lost(torch, second_gpu):
    _, on_second_gpu = second_gpu
    lazy = torch.tensor([1 + 2j, 3 - 4j]).conj().imag
    x = on_second_gpu(torch.ones(2))

    assert tw.elementwise(on_second_gpu(lazy)).to_numpy().tolist() == [-2, 4]
    for write in (tw.elementwise, tw.plan(tw.Elementwise(x), "cuda:1").compile()):
        with pytest.raises(tw.DTypeError, match="out must be an array to write in"):
            write(x, out=on_second_gpu(lazy))
    assert lazy.tolist() == [-2, 4]


@pytest.mark.gpu
def test_pytorch_on_a_stream_of_its_own(torch):
    real_gpu()
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.randint(-3, 4, (64, 64, 56, 56), device="cuda").float()
        w = torch.randint(-3, 4, (64, 64, 3, 3), device="cuda").float()
        y = torch.from_dlpack(tw.elementwise(tw.conv(x, w, padding=1), "relu"))
        expected = torch.nn.functional.conv2d(x.double(), w.double(), padding=1).relu()
        assert y.is_cuda
        np.testing.assert_array_equal(y.cpu(), expected.round().cpu())


@pytest.mark.gpu
@pytest.mark.parametrize("is_default", [True, False])
def test_libraries_may_reuse_their_memory_as_soon_as_a_call_returns(torch, is_default):
    real_gpu()
    cupy = pytest.importorskip("cupy")
    streams = (
        (nullcontext(),) * 2
        if is_default
        else (torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True))
    )
    ones = partial(torch.ones, device="cuda"), partial(cupy.ones, dtype="float32")
    for stream, make, library in zip(streams, ones, (torch, cupy), strict=True):
        with stream:
            results = []
            for factor in range(8):  # each takes milliseconds, and the next overwrites its input
                results.append(tw.matmul(make((4096, 4096)) * factor, make((4096, 4096))))
            for factor, y in enumerate(results):
                assert bool((library.from_dlpack(y) == 4096 * factor).all())


@pytest.mark.gpu
def test_tensors_as_pytorch_really_has_them(torch):
    real_gpu()
    x = torch.arange(-12.0, 12.0, device="cuda").reshape(2, 3, 4)
    views = x[:, 1:, ::2].mT, x[0, 0, 0], x[:0], x[:1].expand(5, 3, 4), torch._neg_view(x)
    for tensor in *views, x.half(), x.bfloat16(), x.double(), x.int(), torch.nn.Parameter(x, False):
        y = torch.from_dlpack(tw.elementwise(tensor, "relu"))
        assert y.shape == tensor.shape and torch.equal(y.double(), tensor.relu().double())
    for tensor in x.clone().requires_grad_(), x.to_sparse(), x.cfloat():
        with pytest.raises(tw.DTypeError):
            tw.elementwise(tensor, "relu")
