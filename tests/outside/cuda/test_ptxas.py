"""Every kind of kernel assembles for sm_80 and sm_90, and keeps its values in registers."""

import importlib
import inspect
import pkgutil
from functools import cache
from itertools import product
from unittest import mock

import pytest

import tilewright as tw
import tilewright.cuda
import tilewright.kernels
from benchmarks.convolution.layers import network_layers
from tests.support.gpu.driver import MockDriver
from tests.support.gpu.machines import driven_by
from tests.support.gpu.ptxas import assert_assembles_without_spills
from tests.support.problems import three_directions
from tests.support.types import spec_named
from tilewright.language import compiler
from tilewright.operations.dynamic_quantization import DynamicQuantize
from tilewright.operations.lookup import Lookup
from tilewright.operations.post_ops import KINDS, WITH_OPERAND, PostOp
from tilewright.operations.windows import PADDING_MODES

ORDERS = ("C", "channels_last")


def every_plan(*operations):
    return [plan for operation in operations for plan in tw.plans(operation, "cuda")]


def chosen(*operations):
    return [tw.plan(operation, "cuda") for operation in operations]


def tiles():
    """Each tile in each type. Scalar loads in three dimensions take the most registers."""
    for name in "float32", "float16", "float64":
        x = spec_named(name, (2, 64, 9, 9), order="channels_last")
        w = spec_named(name, (64, 64, 3, 3), order="channels_last")
        yield from every_plan(three_directions(x, w, padding=1)[2 * (name == "float16")])
        x = spec_named(name, (2, 33, 5, 5, 5), order="channels_last")
        yield from every_plan(tw.Conv(x, spec_named(name, (33, 33, 3, 3, 3)), padding=1))
    long = tw.TensorSpec((4096, 4096))  # which is summed in chunks
    yield from chosen(tw.Matmul(long, long))
    x, w = spec_named("bfloat16", (8, 64, 28, 28)), spec_named("bfloat16", (256, 64, 3, 3))
    yield from chosen(*three_directions(x, w, padding=1))
    tw.set_tf32(True)
    try:
        x, w = tw.TensorSpec(x.shape), tw.TensorSpec(w.shape)
        yield from every_plan(tw.Conv(x, w, tw.TensorSpec((256,)), padding=1, post_ops="gelu"))
    finally:
        tw.set_tf32(False)


def networks():
    for layer in network_layers():
        x, w = (tw.TensorSpec(layer.shapes[name], order="channels_last") for name in "xw")
        yield from chosen(*three_directions(x, w, **layer.options))


def pooling():
    for kind, order in product(("max", "average", "l2"), ORDERS):
        x = tw.TensorSpec((8, 64, 57, 57), order=order)
        for window in {"size": 3, "stride": 2, "padding": 1}, {}, {"output_size": 5}:
            forward = tw.Pool(x, kind, **window)
            yield from chosen(forward, tw.PoolBackward(forward.outputs["y"], x, kind, **window))
    x = spec_named("float16", (2, 16, 9, 9, 9), order="channels_last")
    yield from chosen(tw.Pool(x, "max", 3, padding=1, return_indices=True))


def statistics():
    for name, order in product(("float32", "float16", "float64"), ORDERS):
        x, row = spec_named(name, (32, 64, 56, 56), order=order), tw.TensorSpec((64,))
        backward = tw.BatchNormBackward(
            x, x, mean=row, variance=row, training=True, post_ops="silu"
        )
        yield from chosen(tw.BatchNorm(x, scale=row, shift=row), backward)
        yield from chosen(tw.Reduce(x, "mean", 1), tw.ReduceBackward(row, x, "max", (0, 2, 3)))
        yield from chosen(tw.Reduce(x, "min", 1), tw.ReduceBackward(row, x, "mean", (0, 2, 3)))
        yield from chosen(tw.BatchNormBackward(x, x, mean=row, variance=row, training=False))
    yield from chosen(DynamicQuantize(tw.TensorSpec((8, 128, 384))))


def softmax_and_sample_norms():
    for name, order in product(("float32", "float16", "float64"), ORDERS):
        x, row = spec_named(name, (32, 64, 56, 56), order=order), tw.TensorSpec((64,))
        for log in False, True:
            yield from chosen(tw.Softmax(x, 1, log=log), tw.SoftmaxBackward(x, x, 1, log=log))
        norms = (
            (tw.LayerNorm, tw.LayerNormBackward, {"axis": 1, "shift": row, "post_ops": "gelu"}),
            (tw.LayerNorm, tw.LayerNormBackward, {"axis": 1, "center": False}),
            (tw.GroupNorm, tw.GroupNormBackward, {"groups": 8, "shift": row, "post_ops": "silu"}),
        )
        for norm, gradient, options in norms:
            forward = norm(x, scale=row, **options)
            _, mean, variance = forward.outputs.values()
            yield from chosen(
                forward, gradient(x, x, mean=mean, variance=variance, scale=row, **options)
            )


def sweeps():
    x = tw.TensorSpec((8, 64, 56, 56))
    for kind, defaults in KINDS.items():
        step = PostOp(kind, (1.0,) * len(defaults), x if kind in WITH_OPERAND else None)
        yield from chosen(tw.ElementwiseBackward(x, x, [step, "square"]))  # so its value too
    for mode in PADDING_MODES:
        yield from chosen(tw.Pad(x, 1, mode=mode), tw.PadBackward(x, 1, mode=mode))
    yield from chosen(tw.Elementwise(x, out=tw.TensorSpec(x.shape, order="channels_last")))
    yield from chosen(tw.Elementwise(spec_named("quint8", x.shape), quantize=(1, 0, "int8")))


def quantised_products():
    yield from chosen(Lookup(tw.TensorSpec((64, 64), "int8"), tw.TensorSpec((256,), "int8")))
    x = spec_named("quint8", (8, 64, 28, 28), order="channels_last")
    for shape, groups in ((128, 64, 3, 3), 1), ((64, 1, 3, 3), 64), ((3, 64, 3, 3), 1):
        w, bias = spec_named("qint8", shape), tw.TensorSpec(shape[:1], "int32")
        yield from chosen(tw.Conv(x, w, bias, groups=groups, padding=1, quantize=(1, 0, "uint8")))


def attention_and_resize():
    for name in "float32", "float16":
        q, mask = spec_named(name, (4, 8, 512, 64)), tw.TensorSpec((512, 512), bool)
        forward = tw.Attention(q, q, q, mask=mask, causal=True)
        y, log_sum = forward.outputs.values()
        yield from chosen(forward, tw.AttentionBackward(y, q, q, q, y=y, log_sum=log_sum))
    for name, mode in ("float32", "cubic"), ("uint8", "linear"), ("int64", "nearest"):
        yield from chosen(tw.Resize(spec_named(name, (8, 4, 64, 64)), (100, 50), mode=mode))


def huge():
    """Indices of 64 bits."""
    x = tw.TensorSpec((1024, 64, 224, 224), order="channels_last")
    yield from chosen(*three_directions(x, tw.TensorSpec((128, 64, 3, 3)), padding=1))
    yield from chosen(tw.Reduce(x, "argmax"), tw.Pool(x, "average", 3), tw.BatchNorm(x))
    yield from chosen(tw.Softmax(x, 1), tw.LayerNorm(x, axis=1), tw.GroupNorm(x, 8))


FAMILIES = [tiles, networks, pooling, statistics, softmax_and_sample_norms, sweeps, huge]
FAMILIES += [quantised_products, attention_and_resize]


@cache
def kernels_of(family):
    """A step for each distinct kernel, planned for a GPU of 108 multiprocessors."""
    with driven_by(MockDriver(mock.Mock(), multiprocessors=108)):
        programs = [plan._routine.planned for plan in family()]
    return {(s.emit, s.skeleton, p.index_type): s for p in programs for s in p.steps}


@pytest.mark.parametrize("family", FAMILIES)
def test_kernels_assemble_without_spills(family):
    assert kernels_of(family)
    for (emit, skeleton, index_type), step in kernels_of(family).items():
        ptx = compiler.translate(step.trace(index_type), assembly=True)
        assert_assembles_without_spills(ptx, f"{emit.__name__}{skeleton}")


def is_broadcast(kind):
    return hasattr(kind, "parameters") and hasattr(kind, "apply")


def test_the_families_reach_every_kind_of_kernel():
    reached = repr([key for family in FAMILIES for key in kernels_of(family)])
    kinds = [
        f"{module.name}.{name}("
        for package in (tilewright.cuda, tilewright.kernels)
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        for name, kind in vars(importlib.import_module(module.name)).items()
        if inspect.isclass(kind) and kind.__module__ == module.name and issubclass(kind, tuple)
        if hasattr(kind, "compute") or hasattr(kind, "finish") or is_broadcast(kind)
    ]
    assert len(kinds) > 15
    cpu_only = ["tilewright.kernels.layer_norm.TallyingSums("]  # a GPU has no tallies
    assert [kind for kind in kinds if kind not in reached] == cpu_only
    assert all(
        f"function {name}" in reached for name in ("transpose", "multiply", "pass_over_rows")
    )
