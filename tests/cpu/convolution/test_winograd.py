"""Winograd's tiles: every plan within the error bound, whatever the values."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
from tests.support.checks import assert_matches_reference, normal, relative_error
from tests.support.contract import Contract
from tests.support.convolutions import (
    DIRECTIONS,
    HOST,
    check_plans,
    cramped,
    laid_out,
    layer,
    plans_named,
)
from tests.support.layouts import specs
from tests.support.problems import three_directions
from tilewright import reference

BOUND = 5e-6
SQUARE = layer((2, 37, 9, 11), (35, 37, 3, 3), padding=1)
KINDS = [
    layer((1, 5, 13, 12), (6, 5, 5, 5), padding=((2, 1), (-1, 3))),
    layer((2, 5, 6, 17), (6, 5, 1, 7), padding=(0, 3)),
    layer((1, 6, 14, 15), (6, 3, 3, 3), groups=2, dilation=(2, 3), padding=2),
    layer((1, 5, 15, 14), (6, 5, 3, 3), stride=2, padding=1),
    layer((1, 5, 5, 6, 7), (6, 5, 3, 3, 3), padding=1),
    layer((2, 5, 40), (6, 5, 5)),
]


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_every_instruction_set(direction, cpu, rng):
    check_plans(SQUARE.operation(direction), cpu, rng, "winograd F(4,3)", error=BOUND)


@pytest.mark.slow
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_every_tile_in_channels_first_memory(direction, rng):
    operation = layer((2, 19, 9, 11), (35, 19, 3, 3), padding=1).operation(
        direction, "channels_first"
    )
    check_plans(operation, cramped(HOST), rng, "winograd", error=BOUND)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", KINDS, ids=str)
def test_other_windows_strides_and_ranks(case, direction, rng):
    operation = case.operation(direction, algorithm="winograd")
    check_plans(operation, HOST, rng, HOST.plans(operation)[0].name, error=BOUND)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_float64(direction, rng):
    operation = SQUARE.operation(direction, dtype="float64")
    check_plans(operation, HOST, rng, "winograd F(4,3)", error=1e-13)


@pytest.mark.parametrize("order", ["channels_first", "channels_last"])
def test_bias_and_post_ops(order, rng):
    case = SQUARE
    skip = laid_out(case.operation().outputs["y"].shape, order)
    more = {"bias": tw.TensorSpec(case.w[:1]), "post_ops": [tw.post.add(skip), "relu"]}
    check_plans(
        case.operation(order=order, **more), cramped(HOST), rng, "winograd F(2,3)", error=BOUND
    )


@pytest.mark.slow
@given(data=st.data(), direction=st.integers(0, 2), seed=st.integers(0, 99))
def test_any_size_and_padding(data, direction, seed):
    def pair(low, high):
        return data.draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    x, w = data.draw(specs((2, 6, *pair(6, 14)), steps=(1,))), tw.TensorSpec((5, 6, 3, 3))
    operation = three_directions(x, w, padding=(pair(0, 3), pair(-1, 2)))[direction]
    check_plans(operation, HOST, np.random.default_rng(seed), "winograd F(4,3)", error=BOUND)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("where", [0, 1])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_values_that_are_not_finite_spread_as_in_the_definition(direction, where, bad, rng):
    operation = SQUARE.operation(direction)
    arrays = [normal(rng, spec) for spec in operation.inputs.values()]
    arrays[where][0, 1, arrays[where].shape[2] // 2, arrays[where].shape[3] // 2] = bad
    [wanted] = reference.evaluate(operation, *arrays)
    for plan in HOST.plans(operation):
        if plan.name.startswith("winograd F(4,3)"):
            np.testing.assert_allclose(
                plan.compile()(*arrays), wanted, atol=1e-3, err_msg=plan.name
            )


@pytest.mark.parametrize("direction", ["forward", "backward_data"])
def test_denormal_weights_keep_their_digits(direction, rng):
    operation = SQUARE.operation(direction)
    data, w = (normal(rng, spec) for spec in operation.inputs.values())
    data, w = data * np.float32(1e10), w * np.float32(1e-40)
    [wanted] = reference.evaluate(operation, data, w)
    plans = [p for p in HOST.plans(operation) if p.name.startswith("winograd F(4,3)")]
    assert plans
    for primitive in (plan.compile() for plan in plans):
        for weights in (w, primitive.prepare("w", w)):
            assert relative_error(primitive(data, weights), wanted) < BOUND


def decades(rng, shape, most):
    return (10.0 ** rng.uniform(-most, most, shape)).astype(np.float32)


def redone(operation, *arrays):
    """Where F(4,3) gives the very bits of the direct kernel, over all the channels of a result."""
    fast, direct = (
        plans_named(operation, HOST, name)[0].compile()(*arrays)
        for name in ("winograd F(4,3)", "direct")
    )
    return ((fast == direct) | np.isnan(direct)).all(axis=1)


class TestTheGuardPassesOrdinaryData:
    """Where it did not, the results would be right but slow."""

    def check(self, x, w):
        operation = SQUARE.operation()
        assert redone(operation, x, w).mean() < 0.01
        Contract(operation, [x, w]).check(tw.conv(x, w, padding=1, algorithm="winograd"), operation)

    def draw(self, rng):
        return (rng.standard_normal(shape, np.float32) for shape in (SQUARE.x, SQUARE.w))

    @pytest.mark.parametrize(("data", "weights"), [(1e-12, 1e3), (1e15, 1e-20), (1e-8, 1e-15)])
    def test_at_any_usual_scale(self, data, weights, rng):
        x, w = self.draw(rng)
        self.check(x * np.float32(data), w * np.float32(weights))

    def test_with_inputs_in_different_units(self, rng):
        (x, w), units = self.draw(rng), decades(rng, (SQUARE.x[1], 1, 1), 5)
        self.check(x * units, w / units)

    def test_with_filters_and_images_of_any_size(self, rng):
        x, w = self.draw(rng)
        self.check(
            x * decades(rng, (len(x), 1, 1, 1), 10), w * decades(rng, (len(w), 1, 1, 1), 8) / 1e4
        )

    def test_when_it_is_rectified_or_of_one_sign(self, rng):
        x, w = self.draw(rng)
        self.check(np.maximum(x, 0), w)
        self.check(x + 50, w)

    def test_beside_dead_filters_and_inputs(self, rng):
        x, w = self.draw(rng)
        x[:, 5], w[3], w[:, 5] = 1e6, 0, 0
        self.check(x, w)


@pytest.mark.parametrize("spoiler", [np.nan, np.inf, -3.4e30, 1e6])
def test_one_bad_pixel_costs_only_the_tiles_that_read_it(spoiler, rng):
    operation = layer((1, 16, 24, 24), (16, 16, 3, 3), padding=1).operation()
    x, w = (normal(rng, spec) for spec in operation.inputs.values())
    x[0, :, 9, 10] = spoiler

    places = redone(operation, x, w)[0]

    assert places[8:12, 8:12].any()
    assert places.sum() == places[8:12, 8:12].sum()


def test_one_bad_channel_costs_only_its_own_weights(rng):
    operation = SQUARE.operation("backward_weights")
    dy, x = (normal(rng, spec) for spec in operation.inputs.values())
    primitive = plans_named(operation, HOST, "winograd F(4,3)")[0].compile()
    clean, others = primitive(dy, x), np.arange(x.shape[1]) != 7
    x[0, 7, 3, 3] = np.nan

    dw = primitive(dy, x)

    np.testing.assert_array_equal(dw[:, others], clean[:, others])
    assert np.isnan(dw[:, 7]).all()
    assert (
        clean != tw.conv_backward_weights(dy, x, dw.shape, padding=1, algorithm="direct")
    ).mean() > 0.5


@pytest.mark.parametrize("order", ["channels_first", "channels_last"])
def test_what_is_redone_gets_its_bias_and_post_ops_once(order, rng):
    skip = laid_out(SQUARE.operation().outputs["y"].shape, order)
    more = {"bias": tw.TensorSpec(SQUARE.w[:1]), "post_ops": [tw.post.add(skip), "relu"]}
    operation = SQUARE.operation(order=order, **more)
    arrays = [normal(rng, spec) for spec in operation.inputs.values()]
    arrays[0][..., :5] = 0

    for plan in plans_named(operation, cramped(HOST), "winograd F(2,3)"):
        assert_matches_reference(plan, *arrays, error=BOUND)
