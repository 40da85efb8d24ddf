"""Convolutions whose padding repeats the data: an explicit pad beside a convolution without one."""

from __future__ import annotations

import math

from tilewright.cpu.composite import Part, compose
from tilewright.cpu.context import Answers, Context
from tilewright.cpu.finishing import bare, finishing_parts
from tilewright.operations.convolution import Conv, ConvBackwardWeights, Convolution, ConvTranspose
from tilewright.operations.pad import Pad, PadBackward
from tilewright.operations.quantization import Quantized
from tilewright.operations.specs import TensorSpec
from tilewright.operations.windows import Pads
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

    if isinstance(operation, Conv | ConvBackwardWeights):
        pad, padded = _pad(operation.inputs["x"], widths, geometry.padding_mode)
        inner = operation._replace(x=padded, padding=0, padding_mode="zeros")
        main = Part(inner, {"x": "padded"})
        return compose(operation, context, [Part(pad, {"y": "padded"}), main], main)
    if operation.sums or operation._converted.keys() & operation.outputs.keys():
        reason = "the result would be rounded before the padding is folded back"
        return [Declined(f"{geometry.padding_mode} padding", reason)]
    parts = _adjoint_parts(operation, shape, widths)
    return compose(operation, context, parts, parts[0])


def _pad(x: TensorSpec, widths: Pads, mode: str) -> tuple[Pad, TensorSpec]:
    """The operation and its result. Small integers pass for quantised, so that they stay small."""
    if x.quantization or x.dtype.kind not in "biu" or x.dtype.itemsize > 2:
        pad = Pad(x, widths, mode=mode)
        return pad, pad.outputs["y"]
    pad = Pad(Quantized(x._changed(dtype=f"u{x.dtype.itemsize}"), 1), widths, mode=mode)
    return pad, pad.outputs["y"]._changed(dtype=x.dtype, quantization=None)


def _adjoint_parts(operation: Convolution, shape: list[int], widths: Pads) -> list[Part]:
    """The bias and the post-ops must wait until the padding is folded back."""
    ((name, result),) = operation.outputs.items()
    padded = TensorSpec(shape, result.dtype, result.order)
    changes = {"output_padding": 0} if isinstance(operation, ConvTranspose) else {"x_shape": shape}
    inner = bare(operation, out=padded, padding=0, padding_mode="zeros", **changes)
    fold = PadBackward(padded, widths, mode=operation.geometry.padding_mode, out=result)
    parts = [Part(inner, {name: "padded"}), Part(fold, {"dy": "padded", "dx": name})]
    return parts + finishing_parts(operation)
