"""Subclasses of PyTorch's layers that run on the operators, and the switch between the two.

They need no new parameters, so a layer is switched by changing its class. That keeps its identity,
and with it its parameters, buffers and hooks. Pickled models name these classes and this module.
"""

from __future__ import annotations

import math
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tilewright.errors import ArgumentError
from tilewright.interop.torch._bridge import is_forward_mode
from tilewright.interop.torch._convolution import as_algorithm, run_layer
from tilewright.interop.torch._normalization import batch_norm
from tilewright.interop.torch._pooling import pool
from tilewright.operations.parameters import each_axis, is_sequence

Model = TypeVar("Model", bound=nn.Module)

_PADDING_MODES = {"zeros": "zeros", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def convert(model: Model, *, algorithm: str = "auto") -> Model:
    """Switch a model's convolution, pooling and batch-norm layers over, in place, and return it.

    Parameters, buffers, hooks and the `state_dict` stay as they are. Only PyTorch's own classes
    are switched, and no subclass of them. A switched layer leaves to PyTorch any call that is not
    on float32 or float64 CPU tensors.

    Each convolution, and each of its gradients, uses `algorithm` if that can serve it, and else
    "auto". To change it, convert the model or a part of it again.
    """
    algorithm = as_algorithm("convert", algorithm)
    for layer in _switch("convert", model, _OURS).modules():
        if isinstance(layer, _Conv):
            layer._tilewright_algorithm = algorithm
    return model


def revert(model: Model) -> Model:
    """Undo `convert`, in place, and return the model. `torch.fx` and scripting need this."""
    for layer in _switch("revert", model, {ours: stock for stock, ours in _OURS.items()}).modules():
        vars(layer).pop("_tilewright_algorithm", None)
    return model


def _switch(name: str, model: Model, classes: dict[type, type]) -> Model:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"{name} takes a torch.nn.Module, got a {type(model).__name__}")
    for layer in model.modules():
        if type(layer) in classes:
            layer.__class__ = classes[type(layer)]
    return model


class _Layer(nn.Module):
    _rank: int  # the number of spatial axes

    def forward(self, input: Tensor, *others: Any, **keywords: Any) -> Any:
        if others or keywords or not (_is_ordinary(input) and self._serves(input)):
            return super().forward(input, *others, **keywords)
        if input.ndim != self._rank + 1:
            return self._run(input)
        results = self._run(input.unsqueeze(0))
        return results[0] if isinstance(results, Tensor) else (results[0][0], results[1][0])

    def _serves(self, x: Tensor) -> bool:
        """Whether our operator takes x. If not, PyTorch gives its own result or error."""
        return x.ndim - self._rank in (1, 2)

    def _run(self, x: Tensor) -> Any:
        raise NotImplementedError

    def _get_name(self) -> str:
        return f"tilewright.{type(self).__name__}"


def _is_ordinary(x: Any) -> bool:
    """Whether x is a dense CPU tensor, outside the modes that the operators have no rules for."""
    return (
        isinstance(x, Tensor)
        and (torch.compiler.is_dynamo_compiling() or not _is_intercepted(x))
        and x.device.type == "cpu"
        and x.dtype in (torch.float32, torch.float64)
        and x.layout == torch.strided
        and not x.is_nested
        and x.numel() > 0
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
        and not is_forward_mode()
    )


def _is_intercepted(x: Tensor) -> bool:
    """Whether an exporter or a tensor subclass sees the call. Neither knows our operators."""
    return bool(torch.jit.is_tracing() or type(x).__torch_dispatch__ != Tensor.__torch_dispatch__)


def _go_with(x: Tensor, *tensors: Tensor | None) -> bool:
    return all(t is None or (t.dtype == x.dtype and t.device == x.device) for t in tensors)


class _Conv(_Layer):
    _tilewright_algorithm = "auto"

    def extra_repr(self) -> str:
        algorithm = self._tilewright_algorithm
        stock: str = super().extra_repr()
        return stock if algorithm == "auto" else f"{stock}, {algorithm=}"

    def _serves(self, x: Tensor) -> bool:
        return super()._serves(x) and _go_with(x, self.weight, self.bias)

    def _run(self, x: Tensor) -> Tensor:
        return run_layer(self, x, _PADDING_MODES[self.padding_mode], self._tilewright_algorithm)


class _BatchNorm(_Layer):
    def forward(self, input: Tensor) -> Tensor:
        if not (_is_ordinary(input) and self._serves(input)):
            return super(_Layer, self).forward(input)
        return self._run(input)

    def _serves(self, x: Tensor) -> bool:
        self._check_input_dim(x)
        vectors = (self.weight, self.bias, self.running_mean, self.running_var)
        has_spread = x.numel() > x.shape[1] or not self._measures()
        return has_spread and _go_with(x, *vectors)

    def _measures(self) -> bool:
        return bool(self.training or self.running_mean is None)

    def _run(self, x: Tensor) -> Tensor:
        vectors = {"scale": self.weight, "shift": self.bias}
        if not self._measures():
            vectors |= {"mean": self.running_mean, "variance": self.running_var}
        y, mean, variance = batch_norm(x, **vectors, epsilon=self.eps)
        if self.training and self.track_running_stats and self.running_mean is not None:
            self._track(mean, variance, x.numel() // x.shape[1])
        return y

    def _track(self, mean: Tensor, variance: Tensor, count: int) -> None:
        weight = self.momentum or 0.0
        if self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                weight = 1 / self.num_batches_tracked.to(mean.dtype)
        self.running_mean.lerp_(mean, weight)
        self.running_var.lerp_(variance * count / (count - 1), weight)


class _Pool(_Layer):
    def _run(self, x: Tensor) -> Any:
        # Of PyTorch's pools of volumes, only one keeps channels last, and models count on `view`.
        keeps_order = self._rank < 3 or isinstance(self, _MaxPool)
        return self._pool(x if keeps_order else x.contiguous())

    def _pool(self, x: Tensor) -> Any:
        raise NotImplementedError

    def _slide(self, x: Tensor, kind: str, **options: Any) -> Any:
        size, stride = _for_all_axes(self.kernel_size), _for_all_axes(self.stride or None)
        options |= {"padding": _for_all_axes(getattr(self, "padding", 0)), "ceil": self.ceil_mode}
        return pool(x, kind, size, stride=stride, **options)


def _for_all_axes(value: Any) -> Any:
    """A parameter with a sequence of one unwrapped, since PyTorch applies that to every axis."""
    return value[0] if is_sequence(value) and len(value) == 1 else value


class _MaxPool(_Pool):
    def _pool(self, x: Tensor) -> Any:
        dilation = _for_all_axes(self.dilation)
        return self._slide(x, "max", dilation=dilation, return_indices=self.return_indices)


class _AvgPool(_Pool):
    def _pool(self, x: Tensor) -> Any:
        if (divisor := getattr(self, "divisor_override", None)) is None:
            return self._slide(
                x, "average", divisor="padded" if self.count_include_pad else "valid"
            )
        area = math.prod(each_axis("kernel_size", _for_all_axes(self.kernel_size), self._rank))
        return self._slide(x, "average", divisor="kernel") * (area / divisor)


class _LPPool(_Pool):
    def _serves(self, x: Tensor) -> bool:
        return self.norm_type == 2 and super()._serves(x)

    def _pool(self, x: Tensor) -> Any:
        return self._slide(x, "l2")


class _AdaptiveMaxPool(_Pool):
    def _pool(self, x: Tensor) -> Any:
        return pool(x, "max", output_size=self.output_size, return_indices=self.return_indices)


class _AdaptiveAvgPool(_Pool):
    def _pool(self, x: Tensor) -> Any:
        return pool(x, "average", output_size=self.output_size)


def _subclass(family: str, layer: type[_Layer], rank: int) -> tuple[type, type]:
    """Our subclass of a layer. It keeps the name, by which some initialisation code finds it."""
    stock = getattr(nn, f"{family}{rank}d")
    ours = type(stock.__name__, (layer, stock), {"_rank": rank, "__module__": __name__})
    globals()[ours.__name__] = ours  # where pickle looks for it
    return stock, ours


_FAMILIES = {
    "Conv": _Conv,
    "ConvTranspose": _Conv,
    "BatchNorm": _BatchNorm,
    "MaxPool": _MaxPool,
    "AvgPool": _AvgPool,
    "LPPool": _LPPool,
    "AdaptiveMaxPool": _AdaptiveMaxPool,
    "AdaptiveAvgPool": _AdaptiveAvgPool,
}
_OURS = dict(_subclass(*family, rank) for family in _FAMILIES.items() for rank in (1, 2, 3))
