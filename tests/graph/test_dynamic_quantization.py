"""Scales and zero points that are computed in the run: the kernel, and the products after it."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import assert_matches_reference, kernel_plans, normal, run_guarded
from tests.support.graphs import DEFINITIONS, interpret
from tilewright.graph import Graph, Model, layers
from tilewright.graph.layers.quantization import DynamicQuantize
from tilewright.operations import dynamic_quantization

ONE = np.float64(1)


def plan_for(spec, engine):
    (plan,) = kernel_plans(dynamic_quantization.DynamicQuantize(spec), engine)
    return plan


@pytest.mark.parametrize(
    "spec",
    [
        tw.TensorSpec(()),
        tw.TensorSpec((3, 43)),
        tw.TensorSpec((70_001,)),  # several tasks share the range
        pytest.param(tw.TensorSpec((2, 5, 6, 7), order="channels_last"), marks=pytest.mark.slow),
        pytest.param(tw.TensorSpec((9, 17), strides=(-40, 2)), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_kernel_gives_the_bits_of_the_definition(spec, cpu, rng):
    plan, x = plan_for(spec, cpu), normal(rng, spec) if spec.ndim else np.float32(-2)
    for data in (x, abs(x) + 1, -abs(x) - 1, 0 * x, x * 1e-45, x * 1e37, np.rint(x * 255) / 2):
        assert_matches_reference(plan, np.asarray(data, np.float32))


def test_halves_go_to_the_even_step_and_zeros_get_a_scale_of_one(cpu):
    plan = plan_for(tw.TensorSpec((5,)), cpu)

    halves, zeros = (run_guarded(plan, np.float32(x)) for x in ([-3, 0.5, 1.5, 2.5, 252], [0] * 5))

    assert [result.tolist() for result in halves] == [[0, 3, 5, 5, 255], 1, 3]
    assert [result.tolist() for result in zeros] == [[0] * 5, 1, 0]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_reaches_the_scale(value, cpu, rng):
    plan = plan_for(spec := tw.TensorSpec((70_001,)), cpu)
    for place in (0, 40_000, -1):
        x = normal(rng, spec)
        x[place] = value
        assert_matches_reference(plan, x)
        assert not np.isfinite(run_guarded(plan, x)[1])


def test_only_float32_is_quantised():
    with pytest.raises(tw.DTypeError, match="float32, got float64"):
        dynamic_quantization.DynamicQuantize(np.ones(3))


def integer_product(graph, layer, q, zero_point, w, w_zero_point):
    """As MatMulInteger and ConvInteger are read."""
    pairs = (q, zero_point), (w, w_zero_point)
    y = graph.add(layer, *(graph.add(layers.Dequantize(), x, ONE, zero) for x, zero in pairs))
    return graph.add(layers.Quantize(), y, ONE, np.int32(0))


def quantised_layer(layer, x_shape, w, w_scale, w_zero_point, is_real=False):
    """As ONNX Runtime's quantiser writes it, or else as a product of real numbers."""
    graph = Graph()
    q, scale, zero_point = graph.add_several(
        DynamicQuantize(), graph.input("x", x_shape), results=3
    )
    if is_real:
        x = graph.add(layers.Dequantize(), q, scale, zero_point)
        lying = w_scale[..., None] if w_scale.ndim > 1 else w_scale
        y = graph.add(layer, x, graph.add(layers.Dequantize(), w, lying, w_zero_point))
    else:
        sums = integer_product(graph, layer, q, zero_point, w, w_zero_point)
        scales = graph.add(layers.Arithmetic("multiply"), scale, w_scale)
        y = graph.add(layers.Arithmetic("multiply"), graph.add(layers.Cast(), sums), scales)
    y = graph.add(layers.Arithmetic("add"), np.float32(0.25), y)
    graph.output(graph.add(layers.Activation("relu"), y), "y")
    return graph


def random_layer(rng):
    dtype, columns = rng.choice(["int8", "uint8"]), int(rng.choice([2, 18, 66]))
    if rng.random() < 0.5:
        depth, along = int(rng.choice([1, 7, 64])), (columns,)
        layer, x_shape, w_shape = (
            layers.MatMul(),
            (2, 7, depth)[rng.integers(3) :],
            (depth, columns),
        )
    else:
        groups, along = int(rng.choice([1, 2, columns])), (columns, 1, 1)
        padding = (0, 1, "same", "same_lower", ((0, 2), (1, 0)))[rng.integers(5)]
        layer = layers.Conv(padding=padding, stride=int(rng.integers(1, 3)), groups=groups)
        x_shape, w_shape = (2, 2 * groups, 6, 5), (columns, 2, 3, 2)
    along = along if rng.random() < 0.6 else ()
    w, zero = (rng.integers(0, 256, shape).astype(dtype) for shape in (w_shape, along))
    zero = zero[..., None] if zero.ndim > 1 else zero
    scale = np.asarray(rng.uniform(0.001, 0.01, along), np.float32)
    return quantised_layer(
        layer, x_shape, w, scale, zero * (rng.random() < 0.5), rng.random() < 0.3
    )


@pytest.mark.parametrize(
    ("engine", "count"),
    [(DEFINITIONS, 40), pytest.param("cpu", 40, marks=pytest.mark.slow), ("cpu", 2)],
)
def test_random_layers_are_one_product_of_bytes(engine, count, rng):
    for _ in range(count):
        graph = random_layer(rng)
        x = normal(rng, graph.specs["x"]) + np.float32(rng.normal())
        model = Model(graph, engine)

        y = model.run(x)["y"]

        np.testing.assert_allclose(y, interpret(graph, {"x": x})["y"], rtol=1e-5, atol=1e-5)
        steps = model.profile(x, 1).layers
        assert "NumPy" not in {step.runs_on for step in steps}
        assert sum(step.layer == "DynamicQuantize()" for step in steps) == 1
        assert "multiply+multiply+add+relu" in steps[-1].layer
        assert steps[-1].layer.endswith("from quantised")


@pytest.mark.parametrize(
    ("dtype", "depth", "zero_points", "plan"),
    [
        ("uint8", 3000, 251, "dot products"),
        ("int8", 3000, -128, "dot products"),
        ("uint8", 30_000, 250, "products"),  # the bias might overflow, so it is summed in float64
        ("uint8", 3000, [[3], [0]], "products"),
    ],
)
def test_sums_are_exact_past_the_reach_of_float32(dtype, depth, zero_points, plan, rng):
    x = (np.iinfo(dtype).max - rng.integers(0, 9, (2, depth))).astype(dtype)
    inputs = {"x": x, "zero": np.array(zero_points, dtype)}
    graph, w = Graph(), rng.integers(200, 256, (depth, 3), np.uint8)
    tensors = (graph.input(name, array.shape, dtype) for name, array in inputs.items())
    graph.output(integer_product(graph, layers.MatMul(), *tensors, w, np.uint8(1)), "y")
    model = Model(graph)

    y = model.run(inputs)["y"]

    expected = (np.int64(x) - zero_points) @ (np.int64(w) - 1)
    np.testing.assert_array_equal(y, np.int32(expected), strict=True)
    assert plan in str(model)


def test_an_empty_batch_gives_an_empty_result():
    weights = np.ones((4, 3), "int8"), np.ones(3, "float32"), np.int8(0)
    model = Model(quantised_layer(layers.MatMul(), ("batch", 4), *weights))

    assert model.run(np.ones((0, 4), "float32"))["y"].shape == (0, 3)


def test_a_saved_copy_keeps_its_weights_as_bytes(rng, tmp_path):
    weights = rng.integers(-99, 99, (64, 18), "int8"), np.ones(18, "float32"), np.int8(0)
    model, x = Model(quantised_layer(layers.MatMul(), (7, 64), *weights)), rng.random((7, 64), "f4")
    model.save(tmp_path / "model.twm")

    copy = tw.load_model(tmp_path / "model.twm")

    np.testing.assert_equal(copy.run(x), model.run(x))
    assert [array.dtype for array in copy.graph().constants.values() if array.ndim == 2] == [
        np.int8
    ]
