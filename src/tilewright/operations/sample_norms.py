"""Layer and group normalization, whose statistics are each sample's own, and their gradients."""

from __future__ import annotations

from typing import Any

from tilewright.errors import ArgumentError, ShapeError
from tilewright.operations.normalization import Norm, NormalizationGradients, Normalized
from tilewright.operations.operation import Results, each_out, result_spec
from tilewright.operations.parameters import flag, integer
from tilewright.operations.post_ops import PostOps
from tilewright.operations.promotion import Element, chosen_result, first_input, usual_result
from tilewright.operations.quantization import Quantize
from tilewright.operations.reduction import Axes, as_axes, as_axis
from tilewright.operations.specs import Shape, TensorSpec

PER_CHANNEL = ("scale", "shift", "dscale", "dshift")
STATISTICS = ("mean", "variance")


class SampleNorm(Norm):
    """The base of layer and group normalization and their gradients.

    Both reduce some axes of x, and have a scale and a shift that vary along some. For a group norm,
    `x_shape` and all axes count the channels as two axes: the groups, and the channels of a group.
    """

    channel_axes: Shape  # those along which the scale and the shift vary
    center: bool = True  # whether the mean is taken away
    _channels_shape: Shape  # the shape of the scale and the shift
    _split_axis: int | None = None  # the axis of the arrays that counts as two

    def _over_layers(self, x: TensorSpec, axis: Axes, center: bool) -> dict[str, Any]:
        """Set up a layer norm's axes, and return the arguments that describe them."""
        self.x_shape = x.shape
        self.axes = self.channel_axes = as_axes(self.name, axis, x.shape)
        self._channels_shape = tuple(x.shape[axis] for axis in self.axes)
        self.center = flag(f"{self.name}: center", center)
        return {"axis": self.axes, "center": self.center}

    def _over_groups(self, x: TensorSpec, groups: int, axis: int) -> dict[str, Any]:
        """Set up a group norm's axes, and return the arguments that describe them."""
        axis = self._split_axis = as_axis(self.name, axis, x.shape)
        groups, channels = integer(f"{self.name}: groups", groups, least=1), x.shape[axis]
        if channels % groups:
            raise ShapeError(
                f"{self.name}: the {channels} channels along axis {axis} of x {x.shape} do not "
                f"divide into {groups} groups. If the channels are elsewhere, set axis."
            )
        self.x_shape = (*x.shape[:axis], groups, channels // groups, *x.shape[axis + 1 :])
        self.axes = tuple(other for other in range(1, x.ndim + 1) if other != axis)
        self.channel_axes, self._channels_shape = (axis, axis + 1), (channels,)
        return {"groups": groups, "axis": axis}

    def _forward(self, x: TensorSpec, quantize: Quantize, out: Any, /, **arguments: Any) -> None:
        outs = each_out(self.name, out, 3)
        element = chosen_result(self.name, usual_result(x, self.compute_type), quantize, outs[0])
        outputs = {"y": result_spec(self.name, x.shape, element, x, outs[0])}
        for name, given in zip(STATISTICS, outs[1:], strict=True):
            outputs[name] = self._statistic_spec(x, given)
        self._define(outputs, x=x, **self._checked(x, arguments))

    def _backward(
        self, dy: TensorSpec, x: TensorSpec, element: Element, out: Any, /, **arguments: Any
    ) -> None:
        if not self.center:
            arguments["mean"] = None
        if arguments["variance"] is None or (self.center and arguments["mean"] is None):
            raise ArgumentError(
                f"{self.name}: mean and variance must be those that the forward call returned, "
                "not None"
            )
        outs, outputs = self._asked_for(arguments["results"], out), {}
        for name, given in outs.items():
            if name == "dx":
                outputs[name] = result_spec(self.name, dy.shape, element, dy, given)
            else:
                shape = self._channels_shape
                outputs[name] = result_spec(self.name, shape, self.compute_type, None, given)
        arguments["results"] = tuple(outputs)
        self._define(outputs, dy, dy=dy, x=x, **self._checked(x, arguments))

    def _checked(self, x: TensorSpec, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments, with epsilon and the small arrays in their normal form."""
        axis = arguments["axis"]
        statistics = [self._reduced_shape(keepdims=False)]
        statistics += [self._reduced_shape(keepdims=True)] * (self._split_axis is None)
        shapes = dict.fromkeys(STATISTICS, statistics)
        shapes |= {name: [self._channels_shape] for name in PER_CHANNEL}
        vectors = {name: (arguments[name], shapes[name]) for name in shapes if name in arguments}
        return arguments | self._shared_arguments(x, axis, arguments["epsilon"], vectors)

    def _statistic_spec(self, x: TensorSpec, out: Any) -> TensorSpec:
        """The spec of the mean or the variance. In a 16-bit float, a variance soon overflows."""
        like = x if self._split_axis is None else TensorSpec(self.x_shape, x.dtype)
        return self._reduced_spec(like, False, Element(self.compute_type), out)

    def _along(self, name: str, spec: TensorSpec) -> Shape:
        if name in STATISTICS:
            return super()._along(name, spec)
        rank, split = len(self.x_shape) - (self._split_axis is not None), self._split_axis
        axes = self.channel_axes if name in PER_CHANNEL else range(rank - spec.ndim, rank)
        own = dict(zip(axes, spec.steps, strict=False))
        strides = [own.get(axis, 0) for axis in range(rank)]
        if split is not None:
            strides.insert(split, strides[split] * self.x_shape[split + 1])
        return tuple(strides)


class LayerNorm(SampleNorm):
    """y = (x - mean) / sqrt(variance + epsilon) * scale + shift, with statistics along `axis`."""

    name = "layer_norm"
    _arrays = ("x", "scale", "shift")
    _named_results = Normalized

    def __init__(
        self,
        x: Any,
        *,
        scale: Any = None,
        shift: Any = None,
        axis: Axes = -1,
        epsilon: float = 1e-5,
        center: bool = True,
        post_ops: PostOps = (),
        quantize: Quantize = None,
        rounding: str | None = None,
        out: Any = None,
    ) -> None:
        x, self.compute_type = first_input(f"{self.name}: x", x)
        arguments = self._over_layers(x, axis, center) | {"scale": scale, "shift": shift}
        self._forward(
            x, quantize, out, **arguments, epsilon=epsilon, post_ops=post_ops, rounding=rounding
        )


class LayerNormBackward(SampleNorm):
    """The gradients of `LayerNorm`, post-ops included, for x, the scale and the shift."""

    name = "layer_norm_backward"
    _arrays = ("dy", "x", "mean", "variance", "scale", "shift")
    _named_results = NormalizationGradients

    def __init__(
        self,
        dy: Any,
        x: Any,
        *,
        mean: Any,
        variance: Any,
        scale: Any = None,
        shift: Any = None,
        axis: Axes = -1,
        epsilon: float = 1e-5,
        center: bool = True,
        post_ops: PostOps = (),
        results: Results = NormalizationGradients._fields,
        out: Any = None,
    ) -> None:
        dy, x, element = self._gradient_inputs(dy, x)
        arguments = self._over_layers(x, axis, center)
        arguments |= {"mean": mean, "variance": variance, "scale": scale, "shift": shift}
        self._backward(
            dy, x, element, out, **arguments, epsilon=epsilon, post_ops=post_ops, results=results
        )


class GroupNorm(SampleNorm):
    """`LayerNorm`'s formula, with statistics for each group of channels of each sample."""

    name = "group_norm"
    _arrays = ("x", "scale", "shift")
    _named_results = Normalized

    def __init__(
        self,
        x: Any,
        groups: int,
        *,
        scale: Any = None,
        shift: Any = None,
        axis: int = 1,
        epsilon: float = 1e-5,
        post_ops: PostOps = (),
        quantize: Quantize = None,
        rounding: str | None = None,
        out: Any = None,
    ) -> None:
        x, self.compute_type = first_input(f"{self.name}: x", x)
        arguments = self._over_groups(x, groups, axis) | {"scale": scale, "shift": shift}
        self._forward(
            x, quantize, out, **arguments, epsilon=epsilon, post_ops=post_ops, rounding=rounding
        )


class GroupNormBackward(SampleNorm):
    """The gradients of `GroupNorm`, post-ops included, for x, the scale and the shift."""

    name = "group_norm_backward"
    _arrays = ("dy", "x", "mean", "variance", "scale", "shift")
    _named_results = NormalizationGradients

    def __init__(
        self,
        dy: Any,
        x: Any,
        groups: int,
        *,
        mean: Any,
        variance: Any,
        scale: Any = None,
        shift: Any = None,
        axis: int = 1,
        epsilon: float = 1e-5,
        post_ops: PostOps = (),
        results: Results = NormalizationGradients._fields,
        out: Any = None,
    ) -> None:
        dy, x, element = self._gradient_inputs(dy, x)
        arguments = self._over_groups(x, groups, axis)
        arguments |= {"mean": mean, "variance": variance, "scale": scale, "shift": shift}
        self._backward(
            dy, x, element, out, **arguments, epsilon=epsilon, post_ops=post_ops, results=results
        )
