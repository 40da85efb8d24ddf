"""Convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.graph.layers.base import Fusable, Specs
from tilewright.operations import convolution
from tilewright.operations.convolution.geometry import ALGORITHMS
from tilewright.operations.layouts import Layout, data_layout, weights_layout
from tilewright.operations.operation import Operation
from tilewright.operations.parameters import choice
from tilewright.operations.specs import Shape, TensorSpec
from tilewright.operations.windows import Padding, PerAxis

# Like "same", but with the odd cell at the start.
SAME_LOWER = "same_lower"


class Convolution(Fusable, kw_only=True):
    stride: PerAxis = 1
    padding: Padding = 0
    dilation: PerAxis = 1
    groups: int = 1
    layout: str = "channels_first"
    weights_layout: str | None = None
    algorithm: str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        choice("algorithm", self.algorithm, ALGORITHMS)

    def infer(self, *inputs: TensorSpec) -> Specs:
        operation = self.operation(*inputs)
        (y,) = operation.outputs.values()
        return [TensorSpec(y.shape, y.dtype, operation._best_order("y", y.ndim))]

    def layouts(self, w_shape: Shape) -> tuple[Layout, Layout]:
        """The layouts of the data and of the weights, which have as many axes."""
        data = data_layout("w", self.layout, w_shape)
        return data, weights_layout("w", self.weights_layout, data)

    def _window(self, padding: Padding) -> dict[str, Any]:
        names = ("stride", "dilation", "groups", "layout", "weights_layout", "algorithm")
        return {"padding": padding, **{name: getattr(self, name) for name in names}}


class Conv(Convolution, kw_only=True):
    """`tw.conv` of x, w and perhaps a bias. `padding` may also be "same_lower".

    With `algorithm="auto"`, it follows the model's algorithm.
    """

    padding_mode: str = "zeros"

    def operation_with(self, x: Any, w: Any, bias: Any = None, **options: Any) -> Operation:
        padding = self.padding
        if padding == SAME_LOWER:
            slides = convolution.Conv(x, w, **self._window("same")).geometry.slides
            padding = [(slide.after, slide.before) for slide in slides]
        options |= self._window(padding)
        return convolution.Conv(x, w, bias, padding_mode=self.padding_mode, **options)


class ConvTranspose(Convolution, kw_only=True):
    """`tw.conv_transpose` of x, w and perhaps a bias.

    With "same" or "same_lower", the result has `output_size`, by default the size times the stride.
    With `algorithm="auto"`, it follows the model's algorithm.
    """

    output_padding: PerAxis = 0
    output_size: Sequence[int] | None = None

    def operation_with(self, x: Any, w: Any, bias: Any = None, **options: Any) -> Operation:
        padding, options["output_padding"] = self.padding, self.output_padding
        if padding in ("same", SAME_LOWER):
            whole = convolution.ConvTranspose(
                x, w, output_padding=self.output_padding, **self._window(0)
            ).geometry.slides
            sizes = self.output_size or [slide.outputs * slide.stride for slide in whole]
            padding = [
                self._share(slide.size - size)
                for slide, size in zip(whole, sizes[-len(whole) :], strict=True)
            ]
        return convolution.ConvTranspose(x, w, bias, **options, **self._window(padding))

    def _share(self, excess: int) -> tuple[int, int]:
        """What to crop from each end. A result that is too short grows at its end alone."""
        before = max(0, excess - excess // 2 if self.padding == SAME_LOWER else excess // 2)
        return before, excess - before
