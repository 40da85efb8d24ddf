"""Converters for products, pooling, resizing, norms and the LSTM. Images are channels last."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from tilewright.errors import FormatError, UnsupportedError
from tilewright.graph.importing import Late
from tilewright.graph.layers.arithmetic import Activation, Cast, Clip
from tilewright.graph.layers.convolution import Conv, ConvTranspose
from tilewright.graph.layers.matmul import MatMul
from tilewright.graph.layers.movement import Concat, Pad
from tilewright.graph.layers.normalization import LocalResponseNorm
from tilewright.graph.layers.pooling import Pool
from tilewright.graph.layers.recurrent import Recurrent
from tilewright.graph.layers.reduction import Reduce, Softmax
from tilewright.graph.layers.resize import Resize
from tilewright.graph.layers.views import (
    MatrixTranspose,
    Reshape,
    Slice,
    Squeeze,
    Transpose,
    Unsqueeze,
)
from tilewright.graph.tflite.call import FUSED_ACTIVATIONS, Call, Converter
from tilewright.graph.tflite.tensors import scale_and_zero_point

_LEAST_NORM = 1e-6


def _window(call: Call, axes: str = "hw") -> dict[str, Any]:
    return {
        "stride": [call.option(f"stride_{axis}") for axis in axes],
        "padding": call.word("padding", ("same", "valid")),
        "layout": "channels_last",
    }


def _bias(call: Call, position: int, data: int = 0) -> list[str]:
    """The bias, if there is one. Integers count steps of the sums, whatever scale they declare."""
    if not call.has(position):
        return []
    bias, factors = call.declared(position), (call.declared(data), call.declared(1))
    if bias.dtype.kind == "f" or not all(factor.quantization for factor in factors):
        return [call[position]]
    x_scale, w_scales = (scale_and_zero_point(factor)[0].ravel() for factor in factors)
    scales, steps = x_scale * w_scales, call.stored(position)
    if bias.dtype == np.int32:
        return [call.tensors.dequantized(steps, scales, np.zeros((), np.int32))]
    return [call.compute("multiply", call.emit(Cast, steps, dtype="float32"), scales)]


def _convolve(
    call: Call, w: str, weights_layout: str, depth: int, groups: int = 1, axes: str = "hw"
) -> str:
    """A convolution whose filters each read `depth` channels.

    It has these `groups` only if the file does not declare the channels of its input.
    """
    *_, channels = None, *call.declared(0).open_shape
    y = call.emit(
        Conv,
        call[0],
        w,
        *_bias(call, 2),
        dilation=[call.option(f"dilation_{axis}_factor") for axis in axes],
        groups=channels // depth if channels else groups,
        weights_layout=weights_layout,
        **_window(call, axes),
    )
    return call.activated(y)


def _conv(call: Call) -> str:
    return _convolve(call, call[1], "ohwi", call.declared(1).shape[-1])


def _conv_3d(call: Call) -> str:
    return _convolve(call, call[1], "hwio", call.declared(1).shape[-2], axes="dhw")


def _depthwise_conv(call: Call) -> str:
    groups = call.declared(1).shape[-1] // max(call.option("depth_multiplier"), 1)
    return _convolve(call, call.emit(Transpose, call[1], axes=(1, 2, 0, 3)), "hwio", 1, groups)


def _transpose_conv(call: Call) -> str:
    size = Late(call.emit(Slice, call.stored(0), starts=(1,), ends=(3,)))
    w = call.emit(Transpose, call[1], axes=(3, 1, 2, 0))
    # Under either padding, what exceeds the given size is cropped from both ends.
    window = _window(call) | {"padding": "same", "weights_layout": "ohwi", "output_size": size}
    return call.activated(call.emit(ConvTranspose, call[2], w, *_bias(call, 3, data=2), **window))


def _fully_connected(call: Call) -> str:
    call.word("weights_format", ("default",))
    x, (_, depth) = call[0], call.declared(1).shape
    if not call.option("keep_num_dims"):
        x = call.emit(Reshape, x, shape=(-1, depth))
    y = call.emit(MatMul, x, call.emit(MatrixTranspose, call[1]))
    for bias in _bias(call, 2):
        y = call.compute("add", y, bias)
    return call.activated(y)


def _batch_matmul(call: Call) -> Any:
    a, b = (
        call.emit(MatrixTranspose, call[position]) if call.option(flag) else call[position]
        for position, flag in enumerate(("adj_x", "adj_y"))
    )
    if call.is_real(0) and not (call.results[0].quantization or call.results[0].dtype.kind == "f"):
        raise UnsupportedError("sums of integers as its result")
    return call.emit(MatMul, a, b)


def _pool(kind: str, call: Call, **rules: str) -> str:
    size = [call.option(f"filter_{axis}") for axis in ("height", "width")]
    return call.activated(call.emit(Pool, call[0], kind=kind, size=size, **rules, **_window(call)))


def _resize(mode: str, call: Call) -> Any:
    coordinates = "half_pixel" if call.option("half_pixel_centers") else "asymmetric"
    if call.option("align_corners"):
        if coordinates == "half_pixel":
            raise UnsupportedError("both align_corners and half_pixel_centers")
        coordinates = "align_corners"
    rules = {"coordinates": coordinates, "rounding": None, "convention": "tflite"}
    return call.emit(Resize, call[0], mode=mode, sizes=call.late(1), axes=(1, 2), **rules)


def _softmax(call: Call) -> Any:
    beta = call.option("beta")
    return call.emit(Softmax, call[0] if beta == 1 else call.apply("linear", call[0], beta))


def _l2_normalization(call: Call) -> str:
    norm = call.emit(Reduce, call[0], kind="l2", axis=-1, keepdims=True)
    return call.activated(call.compute("divide", call[0], call.emit(Clip, norm, low=_LEAST_NORM)))


def _local_response_normalization(call: Call) -> Any:
    size, planes = 2 * call.option("radius") + 1, call.emit(Transpose, call[0], axes=(0, 3, 1, 2))
    numbers = {name: call.option(name) for name in ("bias", "beta")}
    y = call.emit(
        LocalResponseNorm, planes, size=size, alpha=call.option("alpha") * size, **numbers
    )
    return call.emit(Transpose, y, axes=(0, 2, 3, 1))


def _lstm(call: Call) -> Any:
    """An LSTM that starts each run from a state of zeros.

    Its inputs 1 to 4 are the weights of x for the gates i, f, c and o, 5 to 8 those of h, 9 to 11
    the peepholes, and 12 to 15 the biases.
    """
    for what, is_used in {
        "a projection": call.has(16),
        "layer norms": call.has(21),
        "coupled gates": not call.has(1),
        "diagonal weights": call.option("diagonal_recurrent_tensors"),
        "integer arithmetic": call.declared(0).quantization,
    }.items():
        if is_used:
            raise UnsupportedError(what)
    if not (call.declared(18).is_variable and call.declared(19).is_variable):
        raise FormatError("its states are not variables")

    def gates(*positions: int) -> Any:
        return call.emit(Unsqueeze, call.emit(Concat, *(call[i] for i in positions)), axes=(0,))

    def by_time(x: str) -> Any:
        return x if call.option("time_major") else call.emit(Transpose, x, axes=(1, 0, 2))

    biases = call.emit(
        Pad, gates(12, 15, 13, 14), widths=((0, 0), (0, 4 * call.declared(12).shape[0]))
    )
    longest, zero = call.constant(np.iinfo(np.int32).max), call.constant(0, np.float32)
    arrays = [gates(1, 4, 2, 3), gates(5, 8, 6, 7), biases, longest, zero, zero]
    arrays += [gates(9, 11, 10)] if call.has(10) else []
    kind, numbers = call.word("fused_activation_function", FUSED_ACTIVATIONS)
    if kind == "clip":
        raise UnsupportedError("a clipped activation")
    activations = (("sigmoid", ()), (kind, numbers), (kind, numbers))
    limit = call.option("cell_clip") if call.option("cell_clip") > 0 else None
    y = call.emit(Recurrent, by_time(call[0]), *arrays, activations=activations, state_clip=limit)
    return by_time(call.emit(Squeeze, y, axes=(1,)))


OPERATORS: Mapping[str, Converter] = {
    "AVERAGE_POOL_2D": partial(_pool, "average"),
    "BATCH_MATMUL": _batch_matmul,
    "CONV_2D": _conv,
    "CONV_3D": _conv_3d,
    "DEPTHWISE_CONV_2D": _depthwise_conv,
    "FULLY_CONNECTED": _fully_connected,
    "L2_NORMALIZATION": _l2_normalization,
    "L2_POOL_2D": partial(_pool, "l2", l2="mean"),
    "LOCAL_RESPONSE_NORMALIZATION": _local_response_normalization,
    "LOG_SOFTMAX": lambda call: call.emit(Softmax, call[0], log=True),
    "MAX_POOL_2D": partial(_pool, "max"),
    "PRELU": lambda call: call.emit(Activation, call[0], call[1], kind="prelu"),
    "RESIZE_BILINEAR": partial(_resize, "linear"),
    "RESIZE_NEAREST_NEIGHBOR": partial(_resize, "nearest"),
    "SOFTMAX": _softmax,
    "TRANSPOSE_CONV": _transpose_conv,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
}
