"""A pointwise convolution as a matrix product: paired, or on weights that are read in place."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import prod
from operator import attrgetter

from tilewright.cpu.context import Context
from tilewright.cpu.threading.program import Program
from tilewright.operations.convolution import Convolution, Geometry
from tilewright.operations.layouts import Layout
from tilewright.operations.matmul import Matmul
from tilewright.operations.specs import Shape, TensorSpec
from tilewright.operations.windows import Slide
from tilewright.runtime.plan import Declined, Proposal

MOST_PIXELS = 512
ADVANTAGE = 0.9  # the others' estimates leave out that packing pushes data out of the caches


def propose(operation: Convolution, context: Context) -> Iterator[Proposal | Declined]:
    """A program sees only addresses, so the product's runs on the convolution's arrays."""
    geometry, is_prepared = operation.geometry, "w" in context.constant
    if not _is_pointwise(geometry) or geometry.groups > 1 or operation._converted:
        if operation.algorithm == "paired":
            yield Declined("paired products", "needs a plain pointwise layer of floats", "paired")
        return
    from tilewright.cpu.ops.matmul import planner  # which other layers need not wait for

    def answers(algorithm: str) -> Iterator[Proposal | Declined]:
        inner = replace(context, constant=frozenset(["b"] if is_prepared else []))
        for answer in planner.propose(
            as_product(operation, *_factors(operation), algorithm), inner
        ):
            if isinstance(answer, Proposal):
                answer = replace(answer, build=partial(_build, answer, operation))
            yield answer

    is_worth_pairs = operation.algorithm == "auto" and context.machine.target.has_spare_adders
    if is_worth_pairs or operation.algorithm == "paired":
        yield from answers("paired")
    pixels = geometry.batch * prod(slide.size for slide in geometry.slides)
    if not is_prepared and pixels <= MOST_PIXELS:  # else packing costs nothing, or little
        forms = (answer for answer in answers("direct") if isinstance(answer, Proposal))
        best = min(forms, key=attrgetter("cost"))
        yield replace(best, name="matmul", cost=best.cost * ADVANTAGE)


def _build(product: Proposal, operation: Convolution) -> Program:
    program = product.build()
    assert isinstance(program, Program)
    return program.serving(operation)


def _is_pointwise(geometry: Geometry) -> bool:
    return all(s == Slide(s.size, 1, 1, s.dilation, 0, 0, s.size) for s in geometry.slides)


def _factors(operation: Convolution) -> tuple[TensorSpec, TensorSpec]:
    (data, w, *_), geometry = operation.inputs.values(), operation.geometry
    axes = (0, 1) if operation._is_adjoint else (1, 0)
    return _by_pixel(geometry.layout, data), _transposed(w, geometry.weights_layout, axes)


def _by_pixel(layout: Layout, spec: TensorSpec) -> TensorSpec:
    return _transposed(spec, layout, (0, *range(2, 2 + layout.rank), 1))


def as_product(operation: Convolution, a: TensorSpec, b: TensorSpec, algorithm: str) -> Matmul:
    """The product that gives a convolution's result, from factors with a row for each pixel."""
    by_pixel, (result,) = partial(_by_pixel, operation.geometry.layout), operation.outputs.values()
    return Matmul(
        a,
        b,
        operation.inputs.get("bias"),
        post_ops=[
            replace(step, operand=step.operand and by_pixel(step.operand))
            for step in operation.post_ops
        ],
        algorithm=algorithm,
        out=by_pixel(result),
    )


def _transposed(spec: TensorSpec, layout: Layout, axes: Shape) -> TensorSpec:
    """Some logical axes of an array, which may lack its first ones."""
    missing = layout.ndim - spec.ndim
    shape = layout.logical((*[1] * missing, *spec.shape), 1)
    steps = layout.logical((*[0] * missing, *spec.steps), 0)
    return spec._changed(shape=[shape[i] for i in axes], strides=[steps[i] for i in axes])
