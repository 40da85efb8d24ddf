"""Matrix products and their gradients, exactly, in every form and at the edges of every block."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
from tests.support.checks import (
    any_values,
    assert_matches_reference,
    kernel_plans,
    normal,
    small_integers,
)
from tests.support.convolutions import HOST
from tests.support.threads import same_at_any_thread_count
from tests.support.types import HALVES, SMALL_INTEGERS, imitating, spec_named
from tilewright import reference
from tilewright.cpu.engine import CpuEngine
from tilewright.cpu.machine.processor import Caches

Spec = tw.TensorSpec


def cramped(engine):
    """With caches so small that small matrices have several chunks and blocks."""
    return CpuEngine(engine.target, Caches(2 << 10, 16 << 10, 64 << 10))


def check(operation, engine, rng, values=small_integers, constant=(), error=0.0, best=False):
    arrays = [values(rng, spec) for spec in operation.inputs.values()]
    plans = [p for p in engine.plans(operation, frozenset(constant)) if p.name != "reference"]
    assert plans
    for plan in plans[: 1 if best else None]:
        assert_matches_reference(plan, *arrays, error=error)


def test_every_form_is_exact_at_the_edges_of_tiles_bands_and_chunks(cpu, rng):
    for rows in (1, 5, 6, 7, 53):
        for depth in (3, 37, 150):
            check(tw.Matmul(Spec((rows, depth)), Spec((depth, 131))), cramped(cpu), rng)


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 12, 13, 128, 129])
def test_each_way_to_read_the_right_side(rows, rng):
    for columns in (7, 1100):  # a narrow tile takes turns with others, and a wide A is staged
        check(tw.Matmul(Spec((rows, 263)), Spec((263, columns))), HOST, rng, best=True)


@pytest.mark.parametrize("columns", [1, 2, 15, 16, 17, 64, 65, 112])
def test_the_best_form_is_exact_at_the_edges_of_vectors_and_panels(columns, cpu, rng):
    for rows in (2, 29):
        operation = tw.Matmul(Spec((rows, 70)), Spec((70, columns)), Spec((columns,)))
        check(operation, cpu, rng, best=True)


@pytest.mark.parametrize("orders", ["CFC", "FCC", "FFF"])
def test_transposed_views_are_read_where_they_lie(orders, rng):
    shapes = (27, 150), (150, 83), (27, 83)
    a, b, y = (Spec(shape, order=order) for shape, order in zip(shapes, orders, strict=True))
    operation = tw.Matmul(a, b, out=y)
    assert list(operation.inputs.values()) == [a, b]
    check(operation, cramped(HOST), rng)


def test_gaps_reversals_and_broadcasts(rng):
    a, b = Spec((3, 9, 21), strides=(-500, 2, 22)), Spec((3, 21, 19), strides=(1, -70, 3))
    check(tw.Matmul(a, b, out=Spec((3, 9, 19), strides=(40, 130, -2))), HOST, rng)
    column, row = small_integers(rng, Spec((9, 1))), small_integers(rng, Spec((1, 19)))
    a, b = np.broadcast_to(column, (2, 9, 21)), np.broadcast_to(row, (2, 21, 19))
    np.testing.assert_array_equal(tw.matmul(a, b), a @ b)


SHAPES = [
    ((40,), (40,)),
    ((40,), (3, 40, 9)),
    ((2, 3, 7, 40), (40,)),
    ((5, 1, 40), (40, 20)),
    ((2, 1, 7, 19), (3, 19, 20)),
    ((7, 19), (2, 3, 19, 20)),
]


@pytest.mark.parametrize(("a", "b"), SHAPES)
def test_vectors_and_batches_forward_prepared_and_backward(a, b, rng):
    forward = tw.Matmul(Spec(a), Spec(b))
    check(forward, HOST, rng, best=True)
    check(forward, HOST, rng, constant=["b"], best=True)
    check(tw.MatmulBackward(forward.outputs["y"], Spec(a), Spec(b)), HOST, rng, best=True)


def test_a_gradient_sums_over_batch_axes_that_do_not_adjoin(rng):
    a, b = Spec((3, 2, 11, 19), order=(1, 2, 0, 3)), Spec((19, 37))
    check(tw.MatmulBackward(Spec((3, 2, 11, 37)), a, b, results="db"), cramped(HOST), rng)


@pytest.mark.parametrize("steps", [["relu"], ["abs", "square", "relu", "abs"]], ids=len)
def test_bias_and_post_ops_follow_the_last_chunk(steps, rng):
    post_ops = [tw.post.add(Spec((2, 13, 1))), *steps]
    operation = tw.Matmul(Spec((2, 13, 90)), Spec((90, 70)), Spec((70,)), post_ops=post_ops)
    check(operation, cramped(HOST), rng)


def test_large_operands_are_read_in_short_bands(rng):
    post_ops = [tw.post.add(Spec((2, 67, 70))), tw.post.multiply(Spec((2, 67, 70), "float16"))]
    check(tw.Matmul(Spec((2, 67, 40)), Spec((40, 70)), post_ops=post_ops), cramped(HOST), rng)


def test_a_residual_may_be_the_result(rng):
    a, b, y = (small_integers(rng, Spec(s)) for s in ((13, 90), (90, 70), (13, 70)))
    for plan in kernel_plans(tw.Matmul(a, b, post_ops=tw.post.add(y)), cramped(HOST)):
        out = y.copy()
        plan.compile()(a, b, out, out=out)
        np.testing.assert_array_equal(out, a @ b + y)


@pytest.mark.parametrize("name", [*HALVES, *SMALL_INTEGERS, "float64", "int64"])
def test_every_plain_type(name, rng):
    a, b = spec_named(name, (15, 37)), spec_named(name, (37, 21))
    check(forward := tw.Matmul(a, b), HOST, rng)
    check(tw.MatmulBackward(forward.outputs["y"], a, b), HOST, rng, best=True)


@pytest.mark.parametrize("depth", [36, 37])
def test_bfloat16_on_dot_products(depth, cpu, rng):
    engine = cramped(imitating(cpu, "avx512bf16"))
    a, b = spec_named("bfloat16", (2, 9, depth)), spec_named("bfloat16", (2, depth, 21))
    (plan,) = (p for p in engine.plans(tw.Matmul(a, b)) if p.name == "dot products")
    assert_matches_reference(plan, small_integers(rng, a), small_integers(rng, b))


@pytest.mark.parametrize(
    ("left", "right", "depth"), [("quint8", "qint8", 36), ("qint8", "quint8", 37)]
)
def test_quantised_bytes_have_exact_sums(left, right, depth, any_cpu, rng):
    a, b = spec_named(left, (2, 9, depth)), spec_named(right, (2, depth, 70))
    step = float(np.float32(a.scale) * np.float32(b.scale))
    check(tw.Matmul(a, b, quantize=(step, 0, "int32")), any_cpu, rng, any_values)


def test_a_scale_for_each_column_a_bias_in_steps_and_a_quantised_result(rng):
    b = tw.Quantized(Spec((40, 33), "int8", "F"), rng.uniform(0.01, 0.03, 33), 0, axis=1)
    a, bias = spec_named("quint8", (9, 40)), Spec((33,), "int32")
    operation = tw.Matmul(a, b, bias, post_ops="relu", quantize=(0.2, 3, "uint8"))
    arrays = any_values(rng, a.q), any_values(rng, b.q), rng.integers(-999, 999, 33, np.int32)
    assert_matches_reference(HOST.plans(operation)[0], *arrays, error=1e-6)


@pytest.mark.parametrize(("left", "right"), [("float32", "quint8"), ("qint16", "quint8")])
def test_a_zero_point_adds_nothing_past_the_end_of_the_depth(left, right, rng):
    a, b = spec_named(left, (3, 37)), spec_named(right, (37, 5), order="F")
    check(tw.Matmul(a, b), HOST, rng, any_values, error=1e-6)


def test_scales_along_the_depth_go_through_float_copies(rng):
    b = tw.Quantized(Spec((40, 33), "int8"), rng.uniform(0.01, 0.03, 40), 0, axis=0)
    check(tw.Matmul(Spec((9, 40)), b), HOST, rng, any_values, error=1e-6, best=True)


@pytest.mark.parametrize(("layout", "weights"), [("nchw", "oihw"), ("nhwc", "hwio")])
def test_a_pointwise_convolution_of_few_pixels_reads_its_weights_in_place(layout, weights, rng):
    def spec(axes, **sizes):
        return Spec([sizes.get(axis, 1) for axis in axes])

    x, w = spec(layout, n=2, c=37, h=3, w=5), spec(weights, o=21, i=37)
    by_row = Spec(spec(layout, c=21, h=3).shape[1:])
    forward = tw.Conv(x, w, Spec((21,)), layout=layout, post_ops=[tw.post.add(by_row), "relu"])
    for operation in (
        forward,
        tw.ConvBackwardData(forward.outputs["y"], w, x.shape, layout=layout),
    ):
        (plan,) = (plan for plan in tw.plans(operation) if plan.name == "matmul")
        assert_matches_reference(plan, *(small_integers(rng, s) for s in operation.inputs.values()))

    row = tw.Conv(spec(layout, c=900), spec(weights, o=900, i=900), layout=layout)
    assert tw.plan(row).name == "matmul" != tw.plan(row, constant="w").name


def test_on_arm(neon, rng):
    check(tw.Matmul(Spec((13, 70)), Spec((70, 37))), cramped(neon), rng)


def test_nan_reaches_only_its_own_row_and_column(rng):
    a, b = normal(rng, Spec((13, 37))), normal(rng, Spec((37, 21)))
    a[12, 36], b[0, 20] = np.nan, np.inf
    for plan in kernel_plans(tw.Matmul(a, b), HOST):
        np.testing.assert_array_equal(np.isfinite(plan.compile()(a, b)), np.isfinite(a @ b))


def test_a_long_sum_of_equal_terms_keeps_the_contract():
    a, b = np.full((2, 1 << 19), 0.1, np.float32), np.full((1 << 19, 3), 0.7, np.float32)
    (expected,) = reference.evaluate(operation := tw.Matmul(a, b), a, b)
    for plan in kernel_plans(operation, HOST):
        np.testing.assert_allclose(plan.compile()(a, b), expected, rtol=1e-4, err_msg=str(plan))


@pytest.mark.parametrize("rows", [1, 300])
def test_bits_do_not_depend_on_the_threads(rows, rng):
    dy, a, b = (normal(rng, Spec(s)) for s in ((rows, 333), (rows, 700), (700, 333)))
    same_at_any_thread_count(lambda: [tw.matmul(a, b), *tw.matmul_backward(dy, a, b)])


def test_a_prepared_right_side_serves_any_number_of_rows(rng):
    b = small_integers(rng, Spec((90, 70)))
    primitives = [tw.plan(tw.Matmul(Spec((n, 90)), b), constant="b").compile() for n in (1, 50)]
    prepared = primitives[0].prepare("b", b)
    for primitive in primitives:
        a = small_integers(rng, primitive.operation.inputs["a"])
        assert "right packed ahead" in str(primitive.plan)
        np.testing.assert_array_equal(primitive(a, prepared), a @ b)


@pytest.mark.parametrize(("rows", "columns"), [(1, 3), (1, 100), (40, 1), (40, 7)])
def test_a_prepared_right_side_gives_the_same_bits_in_any_memory_order(rows, columns, cpu, rng):
    a, b = (rng.standard_normal(shape, np.float32) for shape in ((rows, 301), (301, columns)))
    results = []
    for factor in b, np.asfortranarray(b):
        check(operation := tw.Matmul(a, factor), cpu, rng, constant=["b"])
        primitive = tw.plan(operation, cpu, constant="b").compile()
        results.append(primitive(a, primitive.prepare("b", factor)))
    np.testing.assert_array_equal(*results)


@pytest.mark.slow
@given(data=st.data())
def test_any_shapes_and_orders_agree_with_numpy(data):
    sizes, rng = st.sampled_from([1, 2, 3, 7, 16, 33, 70]), np.random.default_rng(0)
    rows, depth, columns = (data.draw(sizes) for _ in range(3))
    batch = data.draw(st.lists(st.integers(1, 3), max_size=2))

    def array(*matrix):
        own = [data.draw(st.sampled_from([1, size])) for size in batch]
        shape = (*own[data.draw(st.integers(0, len(batch))) :], *matrix)
        order = data.draw(st.permutations(range(len(shape))))
        return small_integers(rng, Spec([shape[i] for i in order])).transpose(np.argsort(order))

    a, b = array(rows, depth), array(depth, columns)
    np.testing.assert_array_equal(y := tw.matmul(a, b), a @ b)
    dy = small_integers(rng, y)
    for gradient, factor in zip(tw.matmul_backward(dy, a, b), (a, b), strict=True):
        assert np.vdot(gradient.astype(float), factor) == np.vdot(dy.astype(float), y)
