"""Memory stays flat however many shapes and kernels a process meets."""

import sys

import pytest

import tilewright as tw
from tests.support.problems import three_directions
from tests.support.processes import run_script
from tilewright import TensorSpec

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def growth_in_kb(setup, warm_up, rounds, **environment):
    """How much more is resident after `rounds` more calls of the `step(i)` that `setup` defines."""
    measure = f"""
        def resident_after(numbers):
            for i in numbers:
                step(i)
            gc.collect()
            return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE >> 10

        import gc, mmap
        before = resident_after(range({warm_up}))
        print(resident_after(range({warm_up}, {warm_up + rounds})) - before)
    """
    return int(run_script(setup + measure, **environment).stdout)


@pytest.mark.slow
@linux_only
def test_new_shapes_push_out_old_ones():
    setup = """
        import numpy as np, tilewright as tw
        from tilewright.planning.plans import primitives
        primitives._capacity = 64
        def step(i):
            tw.conv(np.ones((1, 4, 3 + i % 31, 3 + i % 37), "f"), np.ones((8, 4, 2, 2), "f"))
    """
    assert growth_in_kb(setup, 400, 700) < 2000  # keeping them takes about 16,000


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize(
    ("distinct", "rounds"), [(1, 3000), (10_000, 400)], ids=["link", "compile"]
)
def test_dropped_kernels_are_freed(distinct, rounds, tmp_path):
    setup = f"""
        from tests.language.test_caches import compiler, compiles
        from tilewright.language import linker
        compiler._loaded._capacity, linker._LINKS_PER_SESSION = 0, 32
        def step(i):
            compiles(i % {distinct})
    """
    # llvmlite itself loses 1.5 KB in each compilation. One session for all would lose 9 KB a link.
    assert growth_in_kb(setup, 100, rounds, TILEWRIGHT_CACHE=tmp_path) < 1500


@pytest.mark.parametrize("order", ["C", "channels_last"])
@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (64, 1), (64, 64)])
def test_scratch_does_not_grow_with_the_image(channels, groups, order, cpu):
    x = TensorSpec((8, channels, 4000, 4000), order=order)
    for operation in three_directions(x, TensorSpec((64, channels // groups, 3, 3)), groups=groups):
        plan = tw.plan(operation, cpu)
        assert plan.scratch_bytes < (16 + 4 * tw.get_threads()) << 20, plan
