"""A convolution of few pixels as a matrix product, on a copy of each window (im2col).

That copy is then smaller than the weights, which the product reads in place and others must pack.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from operator import attrgetter

from tilewright.cpu.composite import compose
from tilewright.cpu.context import Context
from tilewright.cpu.ops.matmul.pointwise import ADVANTAGE, MOST_PIXELS, as_product
from tilewright.operations.convolution import Conv
from tilewright.operations.elementwise import Elementwise
from tilewright.operations.pad import Pad
from tilewright.operations.specs import TensorSpec
from tilewright.runtime.parts import Part
from tilewright.runtime.plan import Proposal


def propose(operation: Conv, context: Context) -> Iterator[Proposal]:
    geometry, w = operation.geometry, operation.inputs["w"]
    if not (_is_plain(operation) and _is_bound_by_weights(operation, context)):
        return
    sizes, steps = (geometry.weights_layout.logical(row, 1) for row in (w.shape, w.steps))
    depth = sorted(range(1, len(sizes)), key=lambda axis: -steps[axis])  # as the weights lie
    filters = TensorSpec([sizes[axis] for axis in depth], w.dtype)
    if filters != filters._changed(strides=[steps[axis] for axis in depth]):
        return  # they are no matrix
    parts, a = _gathering(operation, depth)
    b = TensorSpec((filters.size, sizes[0]), w.dtype, strides=(1, steps[0]))
    main = Part(as_product(operation, a, b, "direct"), {"a": "windows", "b": "w"})
    answers = compose(operation, context, [*parts, main], main)
    best = min(
        (x for x in answers if isinstance(x, Proposal) and x.algorithm == "direct"),
        key=attrgetter("cost"),
    )
    yield replace(best, name="matmul of windows", cost=best.cost * ADVANTAGE)


def _is_plain(operation: Conv) -> bool:
    """Whether it has one group and real windows, which stay near the data."""
    geometry, slides = operation.geometry, operation.geometry.slides
    is_near = all(max(s.stride, s.dilation, s.before, s.after) <= s.size + s.taps for s in slides)
    return (
        (geometry.groups, geometry.padding_mode) == (1, "zeros")
        and operation.algorithm in ("auto", "direct")
        and not operation._converted
        and any(slide.taps > 1 for slide in slides)
        and is_near
    )


def _is_bound_by_weights(operation: Conv, context: Context) -> bool:
    """Whether packing would take the weights out of the second cache and back, for few pixels."""
    geometry, size = operation.geometry, operation.inputs["w"].nbytes
    if "w" in context.constant or size < context.machine.caches.l2 / 2:
        return False
    pixels = geometry.batch * prod(slide.outputs for slide in geometry.slides)
    return pixels <= min(MOST_PIXELS, geometry.out_channels)


def _gathering(operation: Conv, depth: list[int]) -> tuple[list[Part], TensorSpec]:
    """The parts that copy the windows, and their matrix. `depth` orders the weights' axes."""
    geometry, x, parts = operation.geometry, operation.inputs["x"], []
    slides, layout = geometry.slides, geometry.layout
    if any(slide.before or slide.after > 0 for slide in slides):
        parts.append(Part(pad := Pad(x, geometry.widths), {"y": "padded"}))
        x = pad.outputs["y"]
    image, channel, *space = layout.logical(x.steps, 0)
    pixels = [(geometry.batch, image)]
    pixels += [(s.outputs, s.stride * step) for s, step in zip(slides, space, strict=True)]
    taps = [(geometry.in_channels, channel)]
    taps += [(s.taps, s.dilation * step) for s, step in zip(slides, space, strict=True)]
    shape, strides = zip(*pixels, *(taps[axis - 1] for axis in depth), strict=True)
    rank = len(pixels)
    # The copy runs along the channels if the weights have them last, and else along the rows.
    order = range(len(shape)) if depth[-1] == 1 else [*range(rank, len(shape)), *range(rank)]
    copy = TensorSpec(shape, x.dtype, order)
    gather = Elementwise(TensorSpec(shape, x.dtype, strides=strides), out=copy)
    parts.append(Part(gather, {"x": "padded" if parts else "x", "y": "windows"}))
    step = 1 if depth[-1] == 1 else prod(shape[:rank])
    matrix = (*shape[:rank], prod(shape[rank:]))
    return parts, TensorSpec(matrix, x.dtype, strides=(*copy.steps[:rank], step))
