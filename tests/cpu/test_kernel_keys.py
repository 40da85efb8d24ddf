"""Batch and image sizes arrive at run time, so many of them share a few kernels."""

from functools import partial

import pytest

import tilewright as tw
from tests.support.convolutions import DIRECTIONS, HOST, layer, plans_named
from tilewright.cpu.composite import ComposedRoutine
from tilewright.cpu.engine import CpuEngine
from tilewright.cpu.machine.processor import Caches, Machine
from tilewright.cpu.ops.convolution.separable.passes import Passes
from tilewright.language.target import TARGETS

ROW = tw.TensorSpec((6,))
OPERATIONS = {
    "batch norm": lambda x: tw.BatchNorm(x, mean=ROW, variance=ROW),
    "its gradient": lambda x: tw.BatchNormBackward(x, x, mean=ROW, variance=ROW, training=True),
    "moments": lambda x: tw.Moments(x, (2, 3)),
    "argmax": lambda x: tw.Reduce(x, "argmax", 3),
    "add a row": lambda x: tw.Elementwise(x, [tw.post.add(tw.TensorSpec(x.shape[3:]))]),
    "reorder": lambda x: tw.Elementwise(x, out=tw.TensorSpec(x.shape, order=(0, 3, 1, 2))),
    "pad": lambda x: tw.Pad(x, 1, mode="reflect"),
}
POOLINGS = {
    "max": {"kind": "max", "size": 3, "stride": 2, "padding": 1},
    "average": {"kind": "average", "size": 2},
    "global max": {"kind": "max"},
    "global average": {"kind": "average"},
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


def with_gradient(forward, backward, x, **options):
    _, mean, variance = (operation := forward(x, **options)).outputs.values()
    return operation, backward(x, x, mean=mean, variance=variance, **options)


def attention_pair(x, **options):
    y, log_sum = (forward := tw.Attention(x, x, x, **options)).outputs.values()
    return forward, tw.AttentionBackward(y, x, x, x, y=y, log_sum=log_sum, **options)


def resize_pair(x, size, **options):
    forward = tw.Resize(x, size, **options)
    return forward, tw.ResizeBackward(forward.outputs["y"], x.shape, **options)


def transposed_pair(x):
    forward = tw.ConvTranspose(x, w := tw.TensorSpec((x.shape[1], 16, 2, 2)), stride=2)
    return forward, tw.ConvTransposeBackward(forward.outputs["y"], x, w, stride=2)


def tokens(n):
    return tw.TensorSpec((1 + n % 3, 4, n, 64))


def rows(n):
    return tw.TensorSpec((5 + n % 7, n + 1, n))


def images(n, order="C"):
    return tw.TensorSpec((1 + n % 3, 32, n + 1, n), order=order)


GROUP_NORM = partial(with_gradient, tw.GroupNorm, tw.GroupNormBackward, groups=8)
# Each gives an operation and its gradient for a size. Beside it is the most kernels of the two.
PAIRS = {
    "softmax": (lambda n: (tw.Softmax(rows(n)), tw.SoftmaxBackward(rows(n), rows(n))), 8),
    "softmax of channels": (
        lambda n: (tw.Softmax(x := images(n), 1), tw.SoftmaxBackward(x, x, 1)),
        6,
    ),
    "layer norm": (
        lambda n: with_gradient(
            tw.LayerNorm, tw.LayerNormBackward, rows(n), scale=tw.TensorSpec((n,))
        ),
        14,
    ),
    "group norm": (lambda n: GROUP_NORM(images(n)), 28),
    "group norm, channels last": (lambda n: GROUP_NORM(images(n, "channels_last")), 26),
    "attention": (lambda n: attention_pair(tokens(n)), 12),
    "causal attention": (lambda n: attention_pair(tokens(n), causal=True), 12),
    "masked attention": (lambda n: attention_pair(tokens(n), mask=tw.TensorSpec((n,), bool)), 12),
    "doubling": (lambda n: resize_pair(images(n), (2 * n + 2, 2 * n)), 15),
    "resizing to one size": (lambda n: resize_pair(images(n), 224, antialias=True), 23),
    "resizing, channels last": (lambda n: resize_pair(images(n, "channels_last"), 224), 18),
    "transposed convolution": (lambda n: transposed_pair(images(n, "channels_last")), 8),
}


def kernels_of(routine):
    if isinstance(routine, ComposedRoutine):
        return {key for _, part in routine._parts for key in kernels_of(part)}
    return {(step.emit, step.skeleton) for step in routine.steps}


@pytest.mark.parametrize("name", PAIRS)
def test_other_operations_and_their_gradients_have_a_bounded_set_of_kernels(name):
    describe, most = PAIRS[name]
    engine = CpuEngine(TARGETS["avx2"], Caches(l1=32 << 10, l2=1 << 20, l3=8 << 20))

    def kernels(sizes):
        plans = (tw.plan(operation, engine) for n in sizes for operation in describe(n))
        return {key for plan in plans for key in kernels_of(plan._routine)}

    known = kernels([*SIDES, *range(60, 1500, 83)])
    assert len(known) <= most
    assert len(kernels(range(1500, 4000, 283)) - known) <= 2


SIDES = [*range(17, 57), *range(57, 1500, 97)]
# By the name of a plan: a layer's channels, filters, taps and groups, and the most kernels.
CONVOLUTIONS = {
    "direct": (32, 32, 3, 1, 3),
    "pointwise": (32, 32, 1, 1, 4),
    "winograd F(4,3)": (32, 32, 3, 1, 4),
    "depthwise": (32, 32, 3, 32, 10),
    "planar": (3, 4, 3, 1, 5),
}


@pytest.mark.parametrize("order", ["channels_first", "channels_last"])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_of_any_size_share_a_few_kernels(name, direction, order):
    """What does vary is a choice among a few: the tile, prefetching, and whether sums are split."""
    (channels, filters, taps, groups, most), keys = CONVOLUTIONS[name], set()
    w = (filters, channels // groups, taps, taps)
    for n in SIDES:
        case = layer((1 + n % 7, channels, n + 1, n), w, groups=groups, padding=taps // 2)
        program = plans_named(case.operation(direction, order), HOST, name)[0]._routine
        keys |= {(step.emit, step.skeleton) for step in (*program.packing_steps, *program.steps)}
    assert len(keys) <= most


@pytest.mark.parametrize("direction", DIRECTIONS[:2])
def test_separable_passes_over_any_size_share_a_few_kernels(direction):
    machine, keys = Machine(HOST.target, Caches(), threads=2), set()
    for n in SIDES:
        operation = layer((1 + n % 3, 1, n + 1, n), (1, 1, 9, 9), padding=4).operation(direction)
        keys |= {step.skeleton for step in Passes(operation, machine).program().steps}
    assert len(keys) <= 2  # with a batch, and without


@pytest.mark.parametrize("isa", ["avx2", pytest.param("avx512", marks=pytest.mark.slow)])
@pytest.mark.parametrize("order", ["C", "channels_last"])
@pytest.mark.parametrize("is_backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("name", POOLINGS)
def test_pooling_has_a_bounded_set_of_kernels(name, is_backward, order, isa):
    """What does vary: the vectors in a short row, a few tiles for long ones, and the stores."""
    engine = CpuEngine(TARGETS[isa], Caches(l1=32 << 10, l2=128 << 10, l3=1 << 20))

    def kernels(widths):
        keys = set()
        for n in widths:
            x = tw.TensorSpec((1 + n % 3, 32, n + 1, n), order=order)
            operation = tw.Pool(x, **POOLINGS[name])
            if is_backward:
                operation = tw.PoolBackward(operation.outputs["y"], x, **POOLINGS[name])
            keys |= {step.skeleton for step in tw.plan(operation, engine)._routine.steps}
        return keys

    assert len(kernels(range(2, 42))) <= 10
    known = kernels(range(2, 40 * engine.target.lanes(ROW.dtype)))
    assert len(known) <= (25 if order == "C" else 4)
    assert kernels([*range(1000, 1010), 1920, 2047, 4096, 10_001]) <= known


@pytest.mark.parametrize("order", ["C", "channels_last"])
@pytest.mark.parametrize("factor", [2, 0.6])
def test_resizing_has_a_bounded_set_of_kernels(factor, order):
    """What does vary: the vectors in a short row, the shape of a step, and prefetching."""

    def kernels(widths):
        specs = (tw.TensorSpec((1 + n % 3, 32, n + 1, n), order=order) for n in widths)
        operations = (tw.Resize(x, [int(n * factor) for n in x.shape[2:]]) for x in specs)
        return {tw.plan(operation, HOST)._routine.steps[0].skeleton for operation in operations}

    known = kernels(range(40, 700, 11))
    assert len(known) <= 20
    assert len(kernels(range(1000, 4000, 311)) - known) <= 1


@pytest.mark.parametrize("is_transposed", [False, True], ids=["a@b", "a@b.T"])
def test_products_of_any_height_have_a_bounded_set_of_kernels(is_transposed):
    """What does vary: how the factors are read, and the tile, whose lanes may be a's few rows."""
    b = tw.TensorSpec((384, 1536), order=(1, 0) if is_transposed else (0, 1))

    def kernels(heights):
        plans = (tw.plan(tw.Matmul(tw.TensorSpec((rows, 384)), b), HOST) for rows in heights)
        return {step.skeleton for plan in plans for step in plan._routine.steps}

    known = kernels(range(1, 600))
    assert len(known) <= (48 if is_transposed else 16)
    assert len(kernels(range(600, 20_000, 97)) - known) <= 2
