import ctypes
import mmap
import sys

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import assert_matches_reference, normal
from tests.support.processes import run_script


def scatter_free_pages(pages, gaps=24, spacing=5 << 30):
    """Make the next small mappings land gigabytes apart, as they may in an old, large process."""
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_ssize_t

    def reserve(size):
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        address = libc.mmap(None, ctypes.c_size_t(size), 0, flags, -1, ctypes.c_long(0))
        assert address != -1
        return address

    start = reserve((gaps + 1) * spacing)
    while reserve(mmap.PAGESIZE) > start:  # the highest gap is used first, so fill those above
        pass
    for gap in range(1, gaps + 1):
        libc.munmap(ctypes.c_void_p(start + gap * spacing), ctypes.c_size_t(pages * mmap.PAGESIZE))


def run_kernels_with_constants(pages):
    x = tw.TensorSpec((2, 3, 9, 9))
    for operation in (tw.Pool(x, "average", 3, padding=1), tw.Elementwise(x, "tanh")):
        plan = tw.plan(operation)
        scatter_free_pages(pages)
        assert_matches_reference(plan, normal(np.random.default_rng(0), x), error=1e-6)


@pytest.mark.skipif(sys.platform != "linux", reason="counts on where Linux puts a mapping")
@pytest.mark.parametrize("pages", [1, 2, 3])
def test_kernels_load_into_a_scattered_address_space(pages):
    run_script(f"""
        from tests.language.test_linker import run_kernels_with_constants
        run_kernels_with_constants({pages})
    """)
