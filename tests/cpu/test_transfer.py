import numpy as np
import pytest

import tilewright as tw
from tests.support.guards import guarded
from tilewright.cpu.blocks.transfer import transfer
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Grid
from tilewright.kernels.views import View


def copy_box(k, box, source, target):
    transfer(k, box.extent, source.shifted(*box.start), target.shifted(*box.start))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("step", [1, 2, 7, -1])
@pytest.mark.parametrize("orders", [("C", "C"), ("C", "channels_last"), ("channels_last", "C")])
def test_blocks_move_between_any_orders_and_strides(orders, step, dtype, cpu, rng):
    for shape in [(3, 2, 2), (2, 16, 16), (2, 17, 35), (5, 33, 3)]:
        dense = [tw.TensorSpec(shape, dtype, order) for order in orders]
        x, y = (tw.TensorSpec(shape, dtype, strides=[s * step for s in d.strides]) for d in dense)
        program = Program(tw.Conv(x, np.ones((shape[1], shape[1], 1)), out=y), cpu.target)
        views = [View.of(program.array(n), s.strides, s.order) for n, s in (("x", x), ("y", y))]
        program.step(copy_box, Grid(shape, (1, *shape[1:])), *views)
        program.load()
        source, target = guarded(x, rng.standard_normal(shape)), guarded(y)

        program.run(source, source, target)

        np.testing.assert_array_equal(target, source)
