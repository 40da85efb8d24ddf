import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tilewright as tw
from tests.support.checks import assert_matches_reference, kernel_plans, normal, small_integers
from tests.support.layouts import specs
from tests.support.threads import same_at_any_thread_count
from tilewright.cpu.engine import CpuEngine
from tilewright.operations.windows import PADDING_MODES

Spec = tw.TensorSpec


def check_both_ways(x, widths, mode, cpu, rng, y=None):
    forward = tw.Pad(x, widths, mode=mode, value=2.5 * (mode == "zeros"), out=y)
    y = forward.outputs["y"]
    (plan,) = kernel_plans(forward, cpu)
    assert_matches_reference(plan, normal(rng, x))
    (plan,) = kernel_plans(tw.PadBackward(y, widths, mode=mode, out=x), cpu)
    assert_matches_reference(plan, small_integers(rng, y))


@pytest.mark.parametrize("mode", PADDING_MODES)
def test_signals_with_widths_from_cropping_to_many_periods(mode, cpu, rng):
    for size in [2, 3, 17, 9000]:
        for widths in [(0, 0), (1, 2), (-1, 3), (40, -1), (-size - 2, 5), (5, -size), (9500, 19)]:
            check_both_ways(Spec((size,)), [widths], mode, cpu, rng)


@pytest.mark.slow
@pytest.mark.parametrize("mode", PADDING_MODES)
@pytest.mark.parametrize("order", ["C", "channels_last"])
def test_images_of_many_boxes(mode, order, cpu, rng):
    for shape in [(2, 3, 70, 90), (3, 40, 7, 7), (2, 17, 1, 2), (2, 1100, 3, 2)]:
        x = Spec(shape, order=order)
        check_both_ways(x, [0, 0, (1, 2), (3, 1)], mode, cpu, rng)
        check_both_ways(x, [0, 0, (4, -1), (-1, 9)], mode, cpu, rng)


@settings(max_examples=12)
@given(
    data=st.data(),
    shape=st.lists(st.sampled_from([1, 2, 3, 9, 20]), max_size=4),
    mode=st.sampled_from(PADDING_MODES),
    dtype=st.sampled_from(["float32", "float64"]),
)
def test_any_rank_strides_and_widths(data, shape, mode, dtype, any_cpu):
    pairs = st.tuples(st.integers(-2, 7), st.integers(-2, 7)) | st.just((0, 0))
    widths = [data.draw(pairs) for _ in shape]
    padded = [size + sum(pair) for size, pair in zip(shape, widths, strict=True)]
    assume(min(padded, default=1) > 0)
    x, y = data.draw(specs(shape, dtype)), data.draw(specs(padded, dtype))

    check_both_ways(x, widths, mode, any_cpu, np.random.default_rng(0), y)


@pytest.mark.parametrize("mode", PADDING_MODES)
def test_huge_widths_that_cancel_cost_nothing(mode, cpu, rng):
    check_both_ways(Spec((5,)), [(2**47, -(2**47))], mode, cpu, rng)
    check_both_ways(Spec((5,)), [(-(2**47), 2**47 + 3)], mode, cpu, rng)


@pytest.mark.parametrize("mode", ["edge", "wrap", "reflect"])
@pytest.mark.parametrize(
    ("shape", "widths"), [((400_002,), [200_000]), ((602, 603, 3), [300, 300, 0])]
)
def test_the_error_of_the_gradient_does_not_grow_with_the_widths(shape, widths, mode):
    dy = np.full(shape, 0.1, np.float32)
    (plan,) = kernel_plans(tw.PadBackward(dy, widths, mode=mode), CpuEngine())

    assert_matches_reference(plan, dy, error=6e-8)


def test_bits_of_the_gradient_do_not_depend_on_threads(rng):
    dy = rng.standard_normal((300, 400), "float32")

    same_at_any_thread_count(lambda: [tw.pad_backward(dy, 100, mode="reflect")])


@pytest.mark.parametrize("channels", [1, 3, 19])
def test_long_sums_at_the_edges_of_many_boxes(channels, cpu, rng):
    widths = [(60, 90), (70, 200), (0, 0)]
    operation = tw.PadBackward(tw.TensorSpec((300, 400, channels)), widths, mode="edge")
    (plan,) = kernel_plans(operation, cpu)

    assert_matches_reference(plan, small_integers(rng, operation.inputs["dy"]))
    assert_matches_reference(plan, np.full((300, 400, channels), 0.1, np.float32), error=6e-8)
