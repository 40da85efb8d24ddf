"""The engine beside NVIDIA's bindings and PyTorch."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.outside.cuda.through_bindings import SIGNATURES
from tests.support.gpu import driver as imitation
from tests.support.gpu.lending import Lent, OnHost
from tests.support.gpu.machines import imitated_gpus, real_gpu
from tests.support.outside import require_module, require_program
from tests.support.processes import run_python
from tilewright.cuda import driver

HERE = Path(__file__).parent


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
    for kind in imitation.CUresult, imitation.CUdevice_attribute, imitation.CUevent_flags:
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
