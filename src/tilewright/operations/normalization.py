"""What all normalizations share, and batch normalization with its gradient."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.errors import ArgumentError, ShapeError
from tilewright.operations.elements import FLOAT64
from tilewright.operations.intake import Array
from tilewright.operations.operation import each_out, result_spec
from tilewright.operations.parameters import flag, real
from tilewright.operations.post_ops import PostOps
from tilewright.operations.promotion import (
    Element,
    chosen_result,
    first_input,
    forward_input,
    parameter,
    usual_result,
    widest_type,
)
from tilewright.operations.quantization import Quantize
from tilewright.operations.reduction import Reduction, as_axis
from tilewright.operations.specs import Shape, TensorSpec, describe


class Normalized(NamedTuple):
    y: Array
    mean: Array
    variance: Array


class NormalizationGradients(NamedTuple):
    dx: Array
    dscale: Array
    dshift: Array


class Norm(Reduction):
    """The base of batch, layer and group normalization and their gradients."""

    epsilon: float

    def _gradient_inputs(self, dy: Any, x: Any) -> tuple[TensorSpec, TensorSpec, Element]:
        """The specs of dy and x, and the type of dx. It sets the compute type."""
        dy, self.compute_type = first_input(f"{self.name}: dy", dy)
        element = usual_result(dy, self.compute_type)
        x, self.compute_type = forward_input(f"{self.name}: x", x, self.compute_type)
        if dy.shape != x.shape:
            raise ShapeError(f"{self.name}: dy has shape {dy.shape}, but x has {x.shape}")
        return dy, x, element

    def _shared_arguments(
        self,
        x: TensorSpec,
        axis: Any,
        epsilon: Any,
        small: Mapping[str, tuple[Any, Sequence[Shape]]],
    ) -> dict[str, Any]:
        """Epsilon and the small arrays, each given with the shapes that it may have, checked."""
        self.epsilon = real(f"{self.name}: epsilon", epsilon)
        if not 0 <= self.epsilon < math.inf:
            raise ArgumentError(
                f"{self.name}: epsilon must be finite and not negative, got {self.epsilon}"
            )
        specs: dict[str, TensorSpec | None] = dict.fromkeys(small)
        for name, (value, shapes) in small.items():
            if value is None:
                continue
            spec = describe(label := f"{self.name}: {name}", value)
            specs[name] = parameter(label, spec, widest_type(self.compute_type, [spec]))
            if spec.shape not in shapes:
                raise ShapeError(
                    f"{label} has shape {spec.shape}, but must have {shapes[0]} to go with axis "
                    f"{axis} of x {x.shape}. If the channels are elsewhere, set axis."
                )
        self._exact = tuple(name for name, spec in specs.items() if spec and spec.dtype == FLOAT64)
        return {**specs, "epsilon": self.epsilon}


class Normalization(Norm):
    """The base of batch normalization and its gradient, which reduce every axis but `axis`."""

    axis: int
    training: bool  # whether the statistics are those of the batch

    def _over_batch(self, x: TensorSpec, axis: Any, epsilon: Any, **vectors: Any) -> dict[str, Any]:
        """Set up the axes, and return the arguments that both directions have."""
        self.x_shape, self.axis = x.shape, as_axis(self.name, axis, x.shape)
        self.axes = tuple(other for other in range(x.ndim) if other != self.axis)
        small = {name: (value, [(x.shape[self.axis],)]) for name, value in vectors.items()}
        return {"x": x, **self._shared_arguments(x, self.axis, epsilon, small), "axis": self.axis}

    def _results(
        self, names: tuple[str, ...], like: TensorSpec, element: Element, outs: tuple[Any, ...]
    ) -> dict[str, TensorSpec]:
        """The specs of the results: one with the shape of x, then two per-channel vectors.

        The vectors are never 16-bit floats, in which a variance soon overflows.
        """
        results = {names[0]: result_spec(self.name, like.shape, element, like, outs[0])}
        for name, out in zip(names[1:], outs[1:], strict=True):
            shape = (like.shape[self.axis],)
            results[name] = result_spec(self.name, shape, self.compute_type, like, out)
        return results

    def _best_order(self, name: str, rank: int) -> Shape:
        is_data = rank == len(self.x_shape)
        return (*self.axes, self.axis) if is_data else super()._best_order(name, rank)


class BatchNorm(Normalization):
    """y = (x - mean) / sqrt(variance + epsilon) * scale + shift, for each channel."""

    name = "batch_norm"
    _arrays = ("x", "scale", "shift", "mean", "variance")
    _named_results = Normalized

    def __init__(
        self,
        x: Any,
        *,
        scale: Any = None,
        shift: Any = None,
        mean: Any = None,
        variance: Any = None,
        epsilon: float = 1e-5,
        axis: int = 1,
        post_ops: PostOps = (),
        quantize: Quantize = None,
        rounding: str | None = None,
        out: Any = None,
    ) -> None:
        x, self.compute_type = first_input(f"{self.name}: x", x)
        if (mean is None) != (variance is None):
            raise ArgumentError(
                f"{self.name}: got {'variance' if mean is None else 'mean'} alone; give both "
                "mean and variance, or neither to use those of the batch"
            )
        self.training = mean is None
        arguments = self._over_batch(
            x, axis, epsilon, scale=scale, shift=shift, mean=mean, variance=variance
        )
        outs = each_out(self.name, out, 3)
        element = chosen_result(self.name, usual_result(x, self.compute_type), quantize, outs[0])
        outputs = self._results(("y", "used_mean", "used_variance"), x, element, outs)
        self._define(outputs, **arguments, rounding=rounding, post_ops=post_ops)


class BatchNormBackward(Normalization):
    """The gradients of `BatchNorm`, post-ops included, for x, the scale and the shift."""

    name = "batch_norm_backward"
    _arrays = ("dy", "x", "mean", "variance", "scale", "shift")
    _named_results = NormalizationGradients

    def __init__(
        self,
        dy: Any,
        x: Any,
        *,
        mean: Any,
        variance: Any,
        training: bool,
        scale: Any = None,
        shift: Any = None,
        epsilon: float = 1e-5,
        axis: int = 1,
        post_ops: PostOps = (),
        out: Any = None,
    ) -> None:
        dy, x, element = self._gradient_inputs(dy, x)
        if mean is None or variance is None:
            raise ArgumentError(
                f"{self.name}: mean and variance must be those that batch_norm returned, not None"
            )
        self.training = flag(f"{self.name}: training", training)
        arguments = self._over_batch(
            x, axis, epsilon, mean=mean, variance=variance, scale=scale, shift=shift
        )
        outs = each_out(self.name, out, 3)
        outputs = self._results(NormalizationGradients._fields, dy, element, outs)
        self._define(outputs, dy=dy, **arguments, training=self.training, post_ops=post_ops)
