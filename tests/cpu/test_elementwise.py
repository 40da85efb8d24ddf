import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tests.support.checks import assert_matches_reference, kernel_plans, normal, small_integers
from tests.support.layouts import specs
from tests.support.threads import same_at_any_thread_count
from tilewright import post
from tilewright.cpu.engine import CpuEngine
from tilewright.cpu.machine.processor import Caches

Spec = tw.TensorSpec


def check(operation, cpu, rng):
    (plan,) = kernel_plans(operation, cpu)
    assert_matches_reference(plan, *(small_integers(rng, s) for s in operation.inputs.values()))


def skeleton(operation):
    engine = CpuEngine(caches=Caches(l3=1 << 40))  # results that outgrow it take a second kernel
    (step,) = tw.plan(operation, engine)._routine.steps
    return step.skeleton


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_length_of_tail(dtype, cpu, rng):
    for size in [*range(1, 36), 16383, 16384, 16385, 40000]:
        x = Spec((size,), dtype)
        check(tw.Elementwise(x, [post.add(x, 2), "relu"]), cpu, rng)
        check(tw.ElementwiseBackward(x, x, ["square", post.add(x), post.relu(0.5)]), cpu, rng)


@pytest.mark.parametrize("channels", [2, 3, 5, 8, 15, 16, 17, 70])
def test_reorders_in_both_directions(channels, cpu, rng):
    for space in [(1, 7), (33, 67)]:
        first, last = (Spec((2, channels, *space), order=o) for o in ("C", "channels_last"))
        for source, target in [(first, last), (last, first)]:
            (plan,) = kernel_plans(tw.Elementwise(source, out=target), cpu)
            assert_matches_reference(plan, normal(rng, source))


@pytest.mark.parametrize(
    ("order", "dtype"), [("C", "float32"), ("C", "float16"), ("channels_last", "float32")]
)
def test_results_that_outgrow_the_caches_at_every_alignment(order, dtype, cpu, rng):
    engine = CpuEngine(cpu.target, Caches(l3=1000))
    for shape in [(2, 32, 4, 12), (1, 19, 3, 7)]:
        x = Spec(shape, dtype, order)
        check(tw.Elementwise(x, "relu", out=Spec(shape, dtype)), engine, rng)
        values = np.ascontiguousarray(normal(rng, x).transpose(x.order))
        values = values.transpose(np.argsort(x.order))
        for start in range(16):
            room = np.full(x.size + 16, np.nan, dtype)
            y = room[start : start + x.size].reshape(shape)

            tw.elementwise(values, "relu", out=y, engine=engine)

            np.testing.assert_array_equal(y, values.clip(0))
            assert np.isnan(room).sum() == 16


@pytest.mark.parametrize("columns", [2, 3, 7])
def test_short_rows_with_every_kind_of_operand(columns, any_cpu, rng):
    for rows in [9, 16, 9001]:
        x = Spec((rows, columns))
        operands = [Spec((columns,)), Spec((rows, 1)), Spec(()), Spec(x.shape, order="F")]
        mirrored = Spec(x.shape, strides=(columns, -1))
        gapped = Spec(x.shape, strides=(columns + 9, 1))
        check(tw.Elementwise(mirrored, [post.add(spec) for spec in operands]), any_cpu, rng)
        check(tw.ElementwiseBackward(gapped, x, post.prelu(operands[0]), out=gapped), any_cpu, rng)


@settings(max_examples=30)
@given(data=st.data(), shape=st.lists(st.sampled_from([1, 2, 3, 9, 17, 40]), max_size=4))
def test_any_rank_strides_and_broadcast(data, shape, any_cpu):
    dtype = data.draw(st.sampled_from(["float32", "float64"]))
    shape = shape if np.prod(shape) < 30000 else shape[1:]
    dy, x, out = (data.draw(specs(shape, dtype)) for _ in range(3))
    thin = [data.draw(st.sampled_from([1, size])) for size in shape]
    steps = [post.multiply(data.draw(specs(thin, dtype))), post.clip(-4, 4)]
    if data.draw(st.booleans()):
        check(tw.Elementwise(x, steps, out=out), any_cpu, np.random.default_rng(0))
    else:
        check(tw.ElementwiseBackward(dy, x, steps, out=out), any_cpu, np.random.default_rng(0))


def test_several_inputs_in_other_orders_over_many_boxes(cpu, rng):
    a, b, c = (Spec((37, 45, 50), order=order) for order in [(0, 1, 2), (2, 1, 0), (2, 0, 1)])
    check(tw.ElementwiseBackward(b, c, [post.add(b), "abs"], out=a), cpu, rng)


def test_any_input_may_be_the_result_without_a_temporary(rng):
    x, other = rng.standard_normal((2, 300, 300))
    expected = np.maximum(x + other, 0)
    assert set(tw.plan(tw.Elementwise(x, post.add(other)))._routine.in_place) == {
        "x",
        "post_ops[0]",
    }

    for position in range(2):
        arrays = [x.copy(), other.copy()]
        tw.elementwise(arrays[0], [post.add(arrays[1]), "relu"], out=arrays[position])
        np.testing.assert_array_equal(arrays[position], expected)


def test_a_result_that_overlaps_its_input_otherwise_is_still_right(rng):
    x = rng.standard_normal((200, 200))
    expected = x.T + x[0]

    tw.elementwise(x.T, post.add(x[0]), out=x)

    np.testing.assert_array_equal(x, expected)


def test_batch_and_image_size_need_no_new_kernel():
    def reorder(batch, size):
        shape = (batch, 32, size, size + 1)
        steps = [post.add(Spec((32, 1, 1))), post.elu(size)]
        return tw.Elementwise(Spec(shape), steps, out=Spec(shape, order="channels_last"))

    assert skeleton(reorder(2, 14)) == skeleton(reorder(9, 225))


def test_bits_do_not_depend_on_threads(rng):
    x = rng.standard_normal(200_001, "float32")
    same_at_any_thread_count(lambda: [tw.elementwise(x, "gelu")])


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("strides", [(3, -1), (-3, 1), (-3, -1), (4, 1), (4, -1)])
def test_pixels_that_are_reversed_or_have_gaps(strides, dtype, cpu, rng):
    x = Spec((2, 23, 3), dtype, strides=(200, *strides))
    (plan,) = kernel_plans(tw.Elementwise(x, out=Spec(x.shape)), cpu)
    assert_matches_reference(plan, rng.integers(0, 256, x.shape).astype(dtype))
