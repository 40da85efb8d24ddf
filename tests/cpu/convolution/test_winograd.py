"""Winograd's tiles and pairs: every plan within the error bound, whatever the values."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
from tests.support.checks import normal, relative_error
from tests.support.convolutions import DIRECTIONS, HOST, check_plans, cramped, laid_out, layer
from tests.support.layouts import specs
from tests.support.problems import three_directions
from tilewright import reference
from tilewright.cpu.engine import CpuEngine

BOUND = 5e-6
SQUARE, POINTWISE = (
    layer((2, 37, 9, 11), (35, 37, 3, 3), padding=1),
    layer((3, 263, 5, 7), (70, 263, 1, 1)),
)
KINDS = [
    layer((1, 5, 13, 12), (6, 5, 5, 5), padding=((2, 1), (-1, 3))),
    layer((2, 5, 6, 17), (6, 5, 1, 7), padding=(0, 3)),
    layer((1, 6, 14, 15), (6, 3, 3, 3), groups=2, dilation=(2, 3), padding=2),
    layer((1, 5, 15, 14), (6, 5, 3, 3), stride=2, padding=1),
    layer((1, 5, 5, 6, 7), (6, 5, 3, 3, 3), padding=1),
    layer((2, 5, 40), (6, 5, 5)),
]


def pairing(engine=HOST):
    return CpuEngine(engine.target, engine._given_caches, has_spare_adders=True)


def paired_plan(operation):
    return next(plan for plan in pairing().plans(operation) if plan.name.endswith("paired"))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_every_instruction_set(direction, cpu, rng):
    check_plans(SQUARE.operation(direction), pairing(cpu), rng, "winograd F(4,3)", error=BOUND)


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
    check_plans(operation, pairing(), rng, "winograd F(4,3)", error=1e-13)


@pytest.mark.parametrize("order", ["channels_first", "channels_last"])
@pytest.mark.parametrize("case", [SQUARE, POINTWISE], ids=str)
def test_bias_and_post_ops(case, order, rng):
    skip = laid_out(case.operation().outputs["y"].shape, order)
    more = {"bias": tw.TensorSpec(case.w[:1]), "post_ops": [tw.post.add(skip), "relu"]}
    names = "winograd F(2,3)", "winograd pointwise"
    check_plans(
        case.operation(order=order, **more), pairing(cramped(HOST)), rng, *names, error=BOUND
    )


@pytest.mark.parametrize(
    "case",
    [
        POINTWISE,
        layer((2, 50, 7, 6), (34, 25, 1, 1), groups=2, stride=2, padding=((-1, 0), (0, 0))),
    ],
    ids=str,
)
def test_pointwise_pairs_on_every_instruction_set(case, any_cpu, rng):
    check_plans(case.operation(), pairing(any_cpu), rng, "winograd", error=1e-6)


@given(data=st.data(), direction=st.integers(0, 2), seed=st.integers(0, 99))
def test_any_size_and_padding(data, direction, seed):
    def pair(low, high):
        return data.draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    x, w = data.draw(specs((2, 6, *pair(6, 14)), steps=(1,))), tw.TensorSpec((5, 6, 3, 3))
    operation = three_directions(x, w, padding=(pair(0, 3), pair(-1, 2)))[direction]
    check_plans(operation, HOST, np.random.default_rng(seed), "winograd F(4,3)", error=BOUND)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("where", [0, 1])
@pytest.mark.parametrize(
    "operation",
    [*(SQUARE.operation(direction) for direction in DIRECTIONS), POINTWISE.operation()],
    ids=[*DIRECTIONS, "pointwise"],
)
def test_values_that_are_not_finite_spread_as_in_the_definition(operation, where, bad, rng):
    arrays = [normal(rng, spec) for spec in operation.inputs.values()]
    arrays[where][0, 1, arrays[where].shape[2] // 2, arrays[where].shape[3] // 2] = bad
    [wanted] = reference.evaluate(operation, *arrays)
    for plan in pairing().plans(operation):
        if plan.name.startswith(("winograd F(4,3)", "winograd pointwise")):
            np.testing.assert_allclose(
                plan.compile()(*arrays), wanted, atol=1e-3, err_msg=plan.name
            )


@pytest.mark.parametrize("direction", ["forward", "backward_data"])
def test_denormal_weights_keep_their_digits(direction, rng):
    operation = SQUARE.operation(direction)
    data, w = (normal(rng, spec) for spec in operation.inputs.values())
    data, w = data * np.float32(1e10), w * np.float32(1e-40)
    [wanted] = reference.evaluate(operation, data, w)
    plans = [p for p in pairing().plans(operation) if p.name.startswith("winograd F(4,3)")]
    assert plans
    for primitive in (plan.compile() for plan in plans):
        for weights in (w, primitive.prepare("w", w)):
            assert relative_error(primitive(data, weights), wanted) < BOUND


def decades(rng, shape, most):
    return (10.0 ** rng.uniform(-most, most, shape)).astype(np.float32)


@pytest.mark.parametrize("case", [SQUARE, POINTWISE], ids=str)
class TestPairsKeepTheirAccuracy:
    def check(self, case, x, w, each=None):
        """Within the bound as a whole, or else at each position along the axis `each`."""
        operation = case.operation()
        y, [wanted] = paired_plan(operation).compile()(x, w), reference.evaluate(operation, x, w)
        parts = (
            [(y, wanted)]
            if each is None
            else zip(*np.moveaxis([y, wanted], each + 1, 1), strict=True)
        )
        assert max(relative_error(*part) for part in parts) < BOUND
        return y

    def draw(self, case, rng):
        return (rng.standard_normal(shape, np.float32) for shape in (case.x, case.w))

    @pytest.mark.parametrize(
        ("data", "weights"), [(1e-30, 1e3), (1e15, 1e-20), (1e25, 1), (1, 1e30)]
    )
    def test_at_any_scale(self, case, data, weights, rng):
        x, w = self.draw(case, rng)
        self.check(case, x * np.float32(data), w * np.float32(weights))

    def test_with_inputs_in_different_units(self, case, rng):
        (x, w), units = self.draw(case, rng), decades(rng, (case.x[1], 1, 1), 5)
        self.check(case, x * units, w / units)

    def test_for_each_output_however_small_its_weights(self, case, rng):
        x, w = self.draw(case, rng)
        self.check(case, x, w * decades(rng, (len(w), 1, 1, 1), 8), each=1)

    def test_for_each_image_however_faint(self, case, rng):
        x, w = self.draw(case, rng)
        self.check(case, x * decades(rng, (len(x), 1, 1, 1), 12), w, each=0)

    def test_on_data_of_one_sign(self, case, rng):
        x, w = self.draw(case, rng)
        self.check(case, x + 50, w)

    def test_and_zeros_stay_zeros(self, case, rng):
        x, w = self.draw(case, rng)
        x[0], w[3], w[:, 5] = 0, 0, 0
        y = self.check(case, x, w)
        assert not y[0].any()
        assert not y[:, 3].any()
