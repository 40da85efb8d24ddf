"""Post-ops, copies and padding."""

from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import any_values, assert_matches_reference, normal, small_integers
from tests.support.pooling import assert_kernels_match, pick, random_inputs, random_spec
from tests.support.types import dtype_named, spec_named
from tilewright.cuda import program
from tilewright.cuda.routine import Kernels
from tilewright.operations.lookup import Lookup
from tilewright.operations.post_ops import KINDS, WITH_OPERAND, PostOp
from tilewright.operations.windows import PADDING_MODES


def check(gpu, operation, *arrays, error=0.0):
    assert_matches_reference(gpu.plans(operation)[0], *arrays, error=error)


def _affine(k, x, y, *, scale=1.0, shift=0.0):
    y[k.thread] = x[k.thread] * scale + shift


def test_a_step_passes_its_keywords_to_the_kernel(gpu):
    def lay_out(launches):
        x, y = (launches.view(name)[0] for name in "xy")
        launches.step(_affine, 1, 32, x, y=y, shift=5.0, scale=2.0)

    x, y = np.arange(32.0), np.full(32, np.nan)
    Kernels(gpu.engine.device, tw.Elementwise(x), lay_out).run(x, y)
    np.testing.assert_array_equal(y, 2 * x + 5)


@pytest.mark.parametrize("kind", KINDS)
def test_every_post_op_and_its_gradient(gpu, rng, kind):
    x, dy, other = rng.uniform(0.1, 3, (3, 301)).astype(np.float32)
    numbers = [2.0 + i if n is None else n for i, n in enumerate(KINDS[kind].values())]
    operands = [other] * (kind in WITH_OPERAND)
    step = PostOp(kind, tuple(numbers), *operands)
    check(gpu, tw.Elementwise(x, step), x, *operands, error=1e-6)
    check(gpu, tw.ElementwiseBackward(dy, x, step), dy, x, *operands, error=1e-6)


@pytest.mark.parametrize("size", [1, 255, 257, 1020, 1024, 1028])
def test_the_edges_of_a_block(gpu, rng, size):
    x = normal(rng, tw.TensorSpec((size,)))
    check(gpu, tw.Elementwise(x, "relu"), x)


@pytest.mark.parametrize("number", range(8))
def test_views_and_broadcast_operands(gpu, rng, number):
    shape = (3, 4, 8)
    x, y = (random_spec(rng, shape, "float32", pick(rng, "C", "F")) for _ in range(2))
    operand = random_spec(rng, pick(rng, (), (8,), (4, 1), shape), "float16", "C")
    operation = tw.Elementwise(x, tw.post.add(operand), out=y)
    check(gpu, operation, small_integers(rng, x), small_integers(rng, operand))


@pytest.mark.parametrize("shape", [(2, 8, 3, 11), (1, 32, 8, 8), (3, 65, 31, 1)])
def test_a_change_of_order_goes_through_shared_memory(gpu, rng, shape):
    x, y = tw.TensorSpec(shape), tw.TensorSpec(shape, order="channels_last")
    for operation in tw.Elementwise(x, "abs", out=y), tw.Elementwise(y, "abs", out=x):
        (step,) = gpu.engine.plans(operation)[0]._routine.planned.steps
        assert step.emit.__name__ == "transpose"
        check(gpu, operation, normal(rng, x))


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float64", "bool", "int8", "qint16"])
def test_conversions(gpu, rng, name):
    widening = tw.Elementwise(spec_named(name, (48,)), dtype="float32")
    check(gpu, widening, any_values(rng, widening.inputs["x"]))
    x = normal(rng, tw.TensorSpec((48,)))
    if "float" in name:
        check(gpu, tw.Elementwise(x, dtype=dtype_named(name)), x)
    elif name == "int8":
        for rounding in "half_even", "armnn", "down":
            check(gpu, tw.Elementwise(x, quantize=(0.01, 3, name), rounding=rounding), x)


def test_several_scales_are_refused(gpu):
    x = tw.Quantized(tw.TensorSpec((2, 3), "int8"), [1, 2], axis=0)
    with pytest.raises(tw.UnsupportedError, match="x has more than one scale"):
        gpu.plans(tw.Elementwise(x))


@pytest.mark.parametrize("mode", PADDING_MODES)
def test_padding_and_its_gradient(gpu, rng, mode):
    for _ in range(12):
        shape = (pick(rng, 1, 2, 5), pick(rng, 3, 7), 8)
        widths = [(pick(rng, 1, 2, 13), pick(rng, 0, 3, 16, -1)), (pick(rng, 1, -2, 9), 1), (0, 0)]
        x = tw.TensorSpec(shape)
        forward = tw.Pad(x, widths, mode=mode, value=2.5 * (mode == "zeros"))
        dy = forward.outputs["y"]
        check(gpu, forward, normal(rng, x))
        check(gpu, tw.PadBackward(dy, widths, mode=mode), small_integers(rng, dy))


def test_indices_of_64_bits_give_the_same_results(gpu, rng):
    x, w = tw.TensorSpec((2, 8, 9, 40), order="channels_last"), tw.TensorSpec((8, 8, 3, 3))
    with mock.patch.object(program, "NARROW_REACH", 0):
        for operation in (
            tw.Conv(x, w, padding=1, padding_mode="reflect"),
            tw.Reduce(x, "argmin"),
            tw.Elementwise(x, out=tw.TensorSpec(x.shape)),
        ):
            assert gpu.engine.plans(operation)[0]._routine.planned.index_type == np.int64
            check(gpu, operation, *(small_integers(rng, s) for s in operation.inputs.values()))
        operation = tw.PoolBackward(tw.TensorSpec((2, 8, 4, 19)), x, "max", 3, stride=2)
        assert_kernels_match(operation, gpu, random_inputs(rng, operation))


def test_large_arrays_and_far_windows_get_indices_of_64_bits(gpu, rng):
    def index_type(operation):
        return gpu.engine.plans(operation)[0]._routine.planned.index_type

    assert index_type(tw.Elementwise(tw.TensorSpec((1 << 29,)))) == np.int32
    assert index_type(tw.Elementwise(tw.TensorSpec((1 << 31,)))) == np.int64
    assert index_type(tw.Elementwise(tw.TensorSpec((9,), strides=(1 << 28,)))) == np.int64
    far = tw.Pool(tw.TensorSpec((1, 1, 9)), "average", 2, stride=1 << 29, windows=17)
    assert_kernels_match(far, gpu, random_inputs(rng, far))
    with pytest.raises(tw.UnsupportedError, match="over CUDA's limits"):
        index_type(tw.Elementwise(tw.TensorSpec(((1 << 40) + 1,))))


@pytest.mark.parametrize("shape", [(3, 64), (5, 7)])
def test_each_byte_takes_its_entry_of_a_table(gpu, rng, shape):
    x, table = rng.integers(-128, 128, shape, np.int8), rng.permutation(256).astype(np.uint8)
    assert_matches_reference(*gpu.plans(Lookup(x, table)), x, table)
