"""Batch and image sizes arrive at run time, so many of them share a few kernels."""

import pytest

import tilewright as tw
from tilewright.operations.resample import Resample

ROW = tw.TensorSpec((6,))
OPERATIONS = {
    "batch norm": lambda x: tw.BatchNorm(x, mean=ROW, variance=ROW),
    "its gradient": lambda x: tw.BatchNormBackward(x, x, mean=ROW, variance=ROW, training=True),
    "moments": lambda x: tw.Moments(x, (2, 3)),
    "argmax": lambda x: tw.Reduce(x, "argmax", 3),
    "add a row": lambda x: tw.Elementwise(x, [tw.post.add(tw.TensorSpec(x.shape[3:]))]),
    "reorder": lambda x: tw.Elementwise(x, out=tw.TensorSpec(x.shape, order=(0, 3, 1, 2))),
    "pad": lambda x: tw.Pad(x, 1, mode="reflect"),
    "resample": lambda x: Resample(
        x, tw.TensorSpec((2, x.shape[2]), "int64"), tw.TensorSpec((2, x.shape[2])), 3
    ),
}


@pytest.mark.parametrize("order", ["C", "channels_last"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_forty_sizes_share_a_few_kernels(name, order):
    """What does vary is a choice among a few: the vectors' width, and whether sums are split."""
    specs = (tw.TensorSpec((5 + n % 7, 6, n + 1, n), order=order) for n in range(17, 57))
    steps = [step for x in specs for step in tw.plan(OPERATIONS[name](x))._routine.steps]
    assert len({(step.emit, step.skeleton) for step in steps}) <= 6


def test_only_rows_shorter_than_a_vector_have_their_length_compiled_in(cpu):
    """Several of them share a vector, by shuffles whose pattern is a constant."""
    lanes = cpu.target.lanes(ROW.dtype)
    specs = (tw.TensorSpec((2, 6, 9, n)) for n in range(lanes, lanes + 40))
    plans = [tw.plan(OPERATIONS["add a row"](x), cpu) for x in specs]
    assert len({plan._routine.steps[0].skeleton for plan in plans}) <= 2
