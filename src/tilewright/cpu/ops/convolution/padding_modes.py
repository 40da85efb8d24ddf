"""Convolutions whose padding repeats the data, as an explicit pad beside plainer convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.cpu.composite import compose
from tilewright.cpu.context import Answers, Context
from tilewright.cpu.ops.convolution.finishing import bare, finishing_parts
from tilewright.operations.convolution import (
    ConvBackwardData,
    Convolution,
    ConvTranspose,
    WindowOptions,
)
from tilewright.operations.elementwise import Elementwise
from tilewright.operations.pad import Pad, PadBackward
from tilewright.operations.post_ops import PostOp, operand_name
from tilewright.operations.quantization import Quantized
from tilewright.operations.specs import TensorSpec
from tilewright.operations.windows import Pads
from tilewright.runtime.parts import Part
from tilewright.runtime.plan import Declined

# A huge stride or dilation can skip nearly all of a huge padding, which is then not worth making.
_MOST_GROWTH = 64
_ALWAYS_AFFORDABLE_ELEMENTS = 1 << 22


def propose(operation: Convolution, context: Context) -> Answers:
    geometry = operation.geometry
    if geometry.padding_mode == "zeros" or "dbias" in operation.outputs:
        return ()
    # Padding past the last window is never read.
    pads = [
        (s.before, (s.outputs - 1) * s.stride + s.span - s.before - s.size) for s in geometry.slides
    ]
    if all(amount <= 0 for pair in pads for amount in pair):
        alone = Part(operation._replace(padding_mode="zeros"), {})
        return compose(operation, context, [alone], alone)

    widths = geometry.layout.physical([(0, 0), (0, 0), *pads])
    shape = [size + sum(pair) for size, pair in zip(geometry.x_shape, widths, strict=True)]
    data = math.prod(geometry.x_shape) + math.prod(geometry.y_shape)
    if math.prod(shape) > max(_MOST_GROWTH * data, _ALWAYS_AFFORDABLE_ELEMENTS):
        reason = f"the padded input, of shape {tuple(shape)}, would dwarf the data"
        return [Declined(f"{geometry.padding_mode} padding", reason)]

    if not operation._is_adjoint:
        pad, padded = _pad(operation.inputs["x"], widths, geometry.padding_mode)
        inner = operation._replace(x=padded, padding=0, padding_mode="zeros")
        main = Part(inner, {"x": "padded"})
        return compose(operation, context, [Part(pad, {"y": "padded"}), main], main)
    if operation.sums or operation._converted.keys() & operation.outputs.keys():
        reason = "the result would be rounded before the padding is folded back"
        return [Declined(f"{geometry.padding_mode} padding", reason)]
    outward = [(max(before, 0), max(after, 0)) for before, after in pads]
    growth = math.prod(1 + sum(p) / s.size for p, s in zip(outward, geometry.slides, strict=True))
    is_large = math.prod(shape) * operation.compute_type.itemsize > context.machine.caches.l3 / 2
    if is_large and growth < 2:
        parts = _adjoint_by_margins(operation, outward)
    else:
        parts = _adjoint_when_padded(operation, shape, widths)
    return compose(operation, context, parts + finishing_parts(operation), parts[0])


def _pad(x: TensorSpec, widths: Pads, mode: str) -> tuple[Pad, TensorSpec]:
    """The pad and its result. Small integers pass for quantised, so that they stay small."""
    if x.quantization or x.dtype.kind not in "biu" or x.dtype.itemsize > 2:
        pad = Pad(x, widths, mode=mode)
        return pad, pad.outputs["y"]
    pad = Pad(Quantized(x._changed(dtype=f"u{x.dtype.itemsize}"), 1), widths, mode=mode)
    return pad, pad.outputs["y"]._changed(dtype=x.dtype, quantization=None)


def _adjoint_when_padded(operation: Convolution, shape: list[int], widths: Pads) -> list[Part]:
    """The parts that compute the whole padded result, and then fold its padding back."""
    ((name, result),) = operation.outputs.items()
    padded = TensorSpec(shape, result.dtype, result.order)
    changes = {"output_padding": 0} if isinstance(operation, ConvTranspose) else {"x_shape": shape}
    inner = bare(operation, out=padded, padding=0, padding_mode="zeros", **changes)
    fold = PadBackward(padded, widths, mode=operation.geometry.padding_mode, out=result)
    return [Part(inner, {name: "padded"}), Part(fold, {"dy": "padded", "dx": name})]


def _adjoint_by_margins(operation: Convolution, pads: Sequence[tuple[int, int]]) -> list[Part]:
    """The parts that compute the result for zero padding, and then add what fell on each margin.

    A margin takes in the corners that it shares with those of later axes.
    """
    parts = [Part(bare(operation, padding_mode="zeros"), {})]
    for axis, (before, after) in enumerate(pads):
        size = operation.geometry.slides[axis].size
        for depth, is_before in (before, True), (after, False):
            if depth:
                own = (depth, -size) if is_before else (-size, depth)
                widths = [*[(0, 0)] * axis, own, *pads[axis + 1 :]]
                parts += _margin_parts(operation, widths, axis, is_before)
    return parts


def _margin_parts(
    operation: Convolution, widths: list[tuple[int, int]], axis: int, is_before: bool
) -> list[Part]:
    """The parts for the margin that is left when the result is padded and cropped by `widths`."""
    geometry, (source, dy) = operation.geometry, next(iter(operation.inputs.items()))
    ((name, result),), layout = operation.outputs.items(), geometry.layout
    pairs = list(zip(geometry.slides, widths, strict=True))
    pads = zip(geometry.plain_padding, widths, strict=True)
    sizes = (s.size + sum(pair) for s, pair in pairs)
    shape = layout.physical([*layout.logical(result.shape, 1)[:2], *sizes])
    margin = TensorSpec(shape, result.dtype, result.order)
    window = {key: operation._arguments[key] for key in WindowOptions.__annotations__}
    window |= {
        "padding": [(own[0] - before, own[1] - after) for own, (before, after) in pads],
        "padding_mode": "zeros",
        "algorithm": "direct" if operation.algorithm == "winograd" else operation.algorithm,
    }
    sums = ConvBackwardData(dy, operation.inputs["w"], shape, out=margin, **window)

    # The margin repeats a strip at one end, and folds back as if that strip were all there is.
    depth = max(widths[axis])
    reach = min(depth + 1, geometry.slides[axis].size)
    widths[axis] = (depth, -reach) if is_before else (-reach, depth)
    fold = PadBackward(
        margin, layout.physical([(0, 0), (0, 0), *widths]), mode=geometry.padding_mode
    )
    index = [slice(None)] * len(layout.axes)
    index[2 + axis] = slice(reach) if is_before != (fold.mode == "wrap") else slice(-reach, None)
    folded = fold.outputs["dx"]
    strip = result._changed(shape=folded.shape, strides=result.steps)
    add = Elementwise(strip, PostOp("add", (1,), folded), out=strip)

    first, second = (f"{what} {axis} {is_before}" for what in ("margin", "folded"))
    in_place = {"x": name, "y": name, operand_name(0): second}
    return [
        Part(sums, {"dy": source, "dx": first}),
        Part(fold, {"dy": first, "dx": second}),
        Part(add, in_place, slices={name: layout.physical(index)}),
    ]
