"""The FFT candidate, against the reference."""

import os
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tests.support.checks import any_values, assert_matches_reference, normal, relative_error
from tests.support.convolutions import small_blocks, window_axes
from tests.support.problems import three_directions
from tests.support.processes import run_script
from tests.support.threads import same_at_any_thread_count
from tilewright import post, reference
from tilewright.cpu.ops.convolution.fft import threads
from tilewright.cpu.ops.convolution.fft.patches import Patches
from tilewright.operations.windows import PADDING_MODES

Spec = tw.TensorSpec
ERRORS = {"float32": 2e-6, "float64": 1e-14}
SPATIAL = {"layout": "spatial", "padding": "same"}


def check(operation, rng, values=normal):
    plan = tw.plan(operation)
    assert plan.algorithm == "fft"
    arrays = [values(rng, spec) for spec in operation.inputs.values()]
    assert_matches_reference(plan, *arrays, error=ERRORS[operation.compute_type.name])


@pytest.mark.slow
@settings(max_examples=60)
@given(
    space=st.lists(window_axes(), min_size=1, max_size=3),
    counts=st.tuples(*[st.integers(1, 3)] * 4),
    order=st.sampled_from(["C", "F", "channels_last"]),
    mode=st.sampled_from(PADDING_MODES),
    stack_bytes=st.sampled_from([1, 1 << 12, 1 << 16]),
)
def test_random_problems_match_the_reference(space, counts, order, mode, stack_bytes):
    (batch, groups, inputs, outputs), rng = counts, np.random.default_rng(0)
    sizes, taps, stride, dilation, padding = zip(*space, strict=True)
    x = Spec((batch, groups * inputs, *sizes), "float64", order)
    w = Spec((groups * outputs, inputs, *taps), "float64")
    window = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    with small_blocks(stack_bytes):
        for operation in three_directions(x, w, algorithm="fft", padding_mode=mode, **window):
            if mode == "zeros" or "dx" not in operation.outputs:  # its fold would compile kernels
                check(operation, rng)


@pytest.mark.parametrize("mode", PADDING_MODES)
@pytest.mark.parametrize(
    ("x", "w", "padding"),
    [((100,), (9,), 4), ((23, 31), (5, 8), "same"), ((3, 1, 9), (4, 3, 2), [(7, 9), 2, (-1, 20)])],
)
def test_every_padding_mode_matches_the_reference(x, w, padding, mode, rng):
    window = {"layout": "spatial", "padding": padding, "padding_mode": mode, "algorithm": "fft"}
    with small_blocks():
        for operation in three_directions(Spec(x), Spec(w), **window):
            check(operation, rng)


def test_the_bias_the_post_ops_and_the_bias_gradient_follow(rng):
    x, w, window = Spec((2, 9, 11, 4)), Spec((3, 3, 4, 4)), {"layout": "nhwc", "padding": 1}
    window |= {"algorithm": "fft", "padding_mode": "reflect"}
    post_ops = [post.add(x), "relu"]

    check(tw.Conv(x, w, Spec((4,)), post_ops=post_ops, **window), rng)
    check(tw.ConvTranspose(x, w, Spec((4,)), post_ops=post_ops, **window), rng)
    check(tw.ConvBackwardWeights(x, x, w.shape, with_bias=True, **window), rng)


def test_a_result_may_add_to_itself(rng):
    x, w, y = (rng.standard_normal(shape) for shape in [(40, 40), (11, 11), (40, 40)])
    expected = y + tw.conv(x, w, algorithm="reference", **SPATIAL)

    tw.conv(x, w, post_ops=post.add(y), out=y, algorithm="fft", **SPATIAL)

    assert relative_error(y, expected) < 1e-14


@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16", "int32", "float16"])
def test_other_types_are_converted_a_block_at_a_time(dtype, rng):
    x = Spec((30, 50), dtype, strides=(-53, 1))
    operation = tw.Conv(x, Spec((7, 7)), algorithm="fft", **SPATIAL)

    assert tw.plan(operation).name == "fft"
    check(operation, rng, any_values)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_signed_integers_keep_their_sign_through_a_padded_copy(dtype, order, rng):
    x, w = tw.TensorSpec((3, 1, 9, 11), dtype, order), tw.TensorSpec((1, 1, 5, 5))
    plans = tw.plans(tw.Conv(x, w, padding=2, padding_mode="edge", algorithm="fft"))

    assert any("pad, conv" in str(plan) for plan in plans)
    for plan in plans:
        assert_matches_reference(plan, any_values(rng, x), normal(rng, w), error=1e-5)


def test_halves_are_rounded_only_after_the_post_ops(rng):
    x, w = Spec((30, 50), "float16"), Spec((7, 7))

    check(tw.Conv(x, w, Spec(()), post_ops="sigmoid", algorithm="fft", **SPATIAL), rng)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_the_planner_takes_it_for_large_windows_only(dtype):
    def choices(taps):
        operations = three_directions(Spec((1500, 1500), dtype), Spec((taps, taps)), **SPATIAL)
        return {tw.plan(operation).algorithm for operation in operations}

    assert choices(101) == {"fft"}
    assert "fft" not in choices(3) | choices(11)


@pytest.mark.parametrize("spoiler", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("direction", range(3))
def test_what_is_not_finite_spreads_no_further_than_in_the_definition(direction, spoiler, rng):
    x, w = Spec((60, 60)), Spec((9, 9))
    operation = three_directions(x, w, layout="spatial", algorithm="fft")[direction]
    arrays = [rng.random(spec.shape, np.float32) / 4 for spec in operation.inputs.values()]
    arrays[direction == 2][0, :2] = spoiler  # the last is finite, but its transform overflows
    (expected,) = reference.evaluate(operation, *arrays)

    result = tw.plan(operation).compile()(*arrays)

    assert np.isfinite(expected).mean() > 0.9
    np.testing.assert_allclose(result, expected, rtol=1e-4)


def direct_products(call):
    """How many products the FFT hands to a direct kernel during a call, and what that returns."""
    with mock.patch.object(
        Patches, "correlate", autospec=True, side_effect=Patches.correlate
    ) as sums:
        result = call()
    return sum(own.products(patch) for (own, *_, patch), _ in sums.call_args_list), result


@pytest.mark.parametrize("kind", ["normal", "whole", "NaN", "star", "silence"])
def test_these_need_hardly_any_direct_sums(kind, rng):
    x, w = rng.standard_normal((400, 400), np.float32), rng.random((61, 61), np.float32)
    if kind == "whole":
        x, w = np.rint(1000 * x), np.rint(9 * w)
    elif kind == "star":
        x = np.full_like(x, 1e-3)
    x[200:, :] *= kind != "silence"
    x[100, 100] = {"NaN": np.nan, "star": 1e7}.get(kind, 0)

    products, y = direct_products(lambda: tw.conv(x, w, algorithm="fft", **SPATIAL))

    assert products < 0.1 * x.size * w.size
    np.testing.assert_allclose(
        y, tw.conv(x, w, algorithm="direct", **SPATIAL), 1e-4, 2e-4 * (kind != "star")
    )


@pytest.mark.parametrize(("fill", "is_retried"), [(-1e30, False), (-1e7, True)])
def test_no_transform_is_made_that_a_fill_value_would_ruin(fill, is_retried, rng):
    x, w = rng.standard_normal((500, 500), np.float32), rng.standard_normal((91, 91), np.float32)
    x[60::240, 60::240], x[300, 0] = fill, np.nan

    with (
        mock.patch.object(np.fft, "irfftn", wraps=np.fft.irfftn) as wide,
        mock.patch.object(np.fft, "irfft", wraps=np.fft.irfft) as narrow,
    ):
        y = tw.conv(x, w, layout="spatial", algorithm="fft")

    assert narrow.called == wide.called == is_retried
    np.testing.assert_allclose(y, tw.conv(x, w, layout="spatial", algorithm="direct"), 1e-4, 2e-3)


def test_an_infinity_costs_about_the_windows_that_read_it(rng):
    x, w = rng.random((600, 600), np.float32), rng.standard_normal((61, 61), np.float32)
    x[300, 300] = np.inf

    products, y = direct_products(lambda: tw.conv(x, w, algorithm="fft", **SPATIAL))

    assert 0 < products < 4 * w.size**2
    np.testing.assert_array_equal(y[270:331, 270:331], np.flip(w) * np.inf)
    assert np.isfinite(y).sum() == y.size - w.size


def test_the_bits_do_not_depend_on_the_threads(rng):
    with small_blocks():
        for operation in three_directions(Spec((90, 90)), Spec((9, 9)), algorithm="fft", **SPATIAL):
            arrays = [normal(rng, spec) for spec in operation.inputs.values()]
            same_at_any_thread_count(lambda o=operation, a=arrays: [tw.plan(o).compile()(*a)])


def test_scratch_does_not_grow_with_the_image():
    for operation in three_directions(Spec((10**5, 10**5)), Spec((63, 63)), **SPATIAL):
        plan = tw.plan(operation)
        assert plan.name == "fft"
        assert plan.scratch_bytes < tw.get_threads() * (64 << 20)


def test_blocks_that_would_not_fit_are_refused():
    x, w = Spec((10**5, 10**5)), Spec((3, 3))

    with pytest.raises(tw.UnsupportedError, match=r"its blocks would take [\d,]+ bytes, over"):
        tw.plan(tw.Conv(x, w, dilation=20_000, layout="spatial", algorithm="fft"))


def test_a_failure_on_any_thread_reaches_the_caller():
    def work(tasks):
        if 3 in tasks:
            raise MemoryError

    with pytest.raises(MemoryError):
        threads.share(range(100), work)


def test_it_runs_in_a_forked_child_and_while_the_interpreter_exits():
    script = """
        import atexit, os, numpy as np, tilewright as tw
        tw.set_threads(2)

        def report():
            y = tw.conv(np.ones((700, 700)), np.ones((9, 9)), layout="spatial", algorithm="fft")
            print(round(y.mean()), flush=True)

        report()
        if hasattr(os, "fork"):
            if not os.fork():
                report()
                os._exit(0)
            os.wait()
        atexit.register(report)
    """

    assert run_script(script).stdout.split() == ["81"] * (2 + hasattr(os, "fork"))
