"""The elementwise, pad and transfer kernels convert in registers, on every instruction set."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import any_values, assert_matches_reference
from tests.support.guards import guarded
from tests.support.kernels import program_for
from tests.support.types import spec_named
from tilewright.cpu.blocks.transfer import transfer
from tilewright.kernels.epilogue import Epilogue
from tilewright.kernels.grids import Grid
from tilewright.kernels.views import View


def check(engine, operation, rng, error=0.0):
    plan = engine.plans(operation)[0]
    assert plan.name in ("map", "runs")
    arrays = [any_values(rng, spec) for spec in operation.inputs.values()]
    assert_matches_reference(plan, *arrays, error=error)


@pytest.mark.parametrize(
    ("source", "target", "shape", "order"),
    [
        ("float16", "float32", (3, 37), "F"),
        ("float32", "bfloat16", (19, 21), "C"),
        ("quint8", "qint8", (19, 21), "F"),
        ("bool", "float16", (23, 3), "F"),
        ("int32", "float64", (2, 35), "C"),
        ("float64", "qint16", (2, 35), "C"),
    ],
)
def test_a_change_of_type_and_order(source, target, shape, order, any_cpu, rng):
    out = spec_named(target, shape)
    dtype = None if isinstance(out, tw.Quantized) else out.dtype
    operation = tw.Elementwise(spec_named(source, shape, order=order), dtype=dtype, out=out)
    check(any_cpu, operation, rng, error=0 if dtype else 2e-7)


@pytest.mark.parametrize(("shape", "axis"), [((5, 37), 0), ((5, 37), 1), ((23, 3), 1)])
def test_scales_along_an_axis(shape, axis, cpu, rng):
    def scales_and_zero_points():
        return 2.0 ** rng.integers(-3, 3, shape[axis]), rng.integers(-9, 9, shape[axis])

    x = tw.Quantized(tw.TensorSpec(shape, "int8"), *scales_and_zero_points(), axis)
    check(cpu, tw.Elementwise(x, quantize=(*scales_and_zero_points(), "int8", axis)), rng)


def test_each_array_of_a_chain_has_a_type_of_its_own(any_cpu, rng):
    shape = (4, 21)
    steps = [tw.post.add(spec_named("qint8", shape)), tw.post.multiply(spec_named("bool", (4, 1)))]
    check(any_cpu, tw.Elementwise(spec_named("float16", shape), steps), rng, error=2e-7)


@pytest.mark.parametrize(
    ("name", "mode", "value"),
    [
        ("quint8", "zeros", 0),
        ("qint16", "zeros", -np.inf),
        ("float16", "zeros", 0.1),
        ("uint8", "reflect", 0),
    ],
)
def test_padding(name, mode, value, any_cpu, rng):
    x = spec_named(name, (3, 70))
    check(any_cpu, tw.Pad(x, [(1, 0), (5, 3)], mode=mode, value=value), rng)


def move(k, box, source, target):
    transfer(k, box.extent, source, target, Epilogue())


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    ("source", "target"), [("uint8", "float32"), ("float32", "float16"), ("int8", "int16")]
)
def test_a_transfer_converts(source, target, order, cpu, rng):
    specs = tw.TensorSpec((11, 37), source, order), tw.TensorSpec((11, 37), target)
    arrays = guarded(specs[0], any_values(rng, specs[0])), guarded(specs[1])
    program, addresses = program_for(cpu, *arrays)
    views = [View.of(at, s.steps, s.order) for at, s in zip(addresses, specs, strict=True)]
    program.step(move, Grid((11, 37), (11, 37)), *views)
    program.load()
    program.run(*arrays)

    np.testing.assert_array_equal(arrays[1], arrays[0].astype(target))
