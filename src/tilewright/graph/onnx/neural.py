"""Converters for convolutions, matrix products, pooling, normalization and recurrence."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.errors import FormatError, UnsupportedError
from tilewright.graph.importing import Late
from tilewright.graph.layers.arithmetic import Activation, CastLike
from tilewright.graph.layers.base import Layer, Step
from tilewright.graph.layers.convolution import SAME_LOWER, Conv, ConvTranspose
from tilewright.graph.layers.einsum import Einsum
from tilewright.graph.layers.matmul import Determinant, Gemm, MatMul
from tilewright.graph.layers.multihead import OPTIONAL_INPUTS, MultiHeadAttention
from tilewright.graph.layers.normalization import (
    AnyRankBatchNorm,
    BatchNorm,
    GroupNorm,
    LayerNorm,
    LocalResponseNorm,
    LpNorm,
)
from tilewright.graph.layers.placing import ColumnsToImage, Hardmax
from tilewright.graph.layers.pooling import FlatIndices, LpPool, MaxUnpool, Pool
from tilewright.graph.layers.recurrent import Recurrent
from tilewright.graph.layers.reduction import Softmax
from tilewright.graph.layers.views import MatrixTranspose, Transpose
from tilewright.graph.onnx.arithmetic import scaled
from tilewright.graph.onnx.call import Call, Converter

_AUTOMATIC_PADS = {"NOTSET": None, "": None, "VALID": 0, "SAME_UPPER": "same"}
# The kind of each activation of a recurrent layer, with the defaults of its alpha and beta.
_GATE_ACTIVATIONS: Mapping[str, tuple[str, tuple[float, ...]]] = {
    **{name: (name, ()) for name in ("sigmoid", "tanh", "relu", "softsign", "softplus")},
    "leakyrelu": ("leaky_relu", (0.01,)),
    "thresholdedrelu": ("thresholded_relu", (1.0,)),
    "elu": ("elu", (1.0,)),
    "affine": ("linear", (1.0, 0.0)),
    "hardsigmoid": ("hard_sigmoid", (0.2, 0.5)),
    "scaledtanh": ("scaled_tanh", (1.0, 1.0)),
}


def _pairs(pads: Sequence[int]) -> list[tuple[int, int]]:
    """A (before, after) pair for each axis. ONNX lists all the starts, then all the ends."""
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def _window(call: Call) -> dict[str, Any]:
    automatic = call.word("auto_pad", {**_AUTOMATIC_PADS, "SAME_LOWER": SAME_LOWER})
    pads = call.attribute("pads", [])
    explicit = _pairs(pads) if any(pads) else 0
    strides, dilations = call.attribute("strides", []), call.attribute("dilations", [])
    return {
        "stride": 1 if set(strides) <= {1} else strides,
        "dilation": 1 if set(dilations) <= {1} else dilations,
        "padding": explicit if automatic is None else automatic,
    }


def _conv(call: Call) -> Any:
    call.ignore("kernel_shape")
    return call.emit(Conv, *call.given, groups=call.attribute("group", 1), **_window(call))


def _conv_transpose(call: Call) -> Any:
    call.ignore("kernel_shape")
    fields = _window(call) | {"output_padding": call.attribute("output_padding", 0)}
    if size := call.attribute("output_shape", None):
        fields |= {"output_size": size}
        fields["padding"] = "same" if fields["padding"] == "same" else SAME_LOWER
    return call.emit(ConvTranspose, *call.given, groups=call.attribute("group", 1), **fields)


def _columns_to_image(call: Call) -> Any:
    fields = call.fields(stride="strides", dilation="dilations")
    fields |= {"size": Late(call[1]), "block": Late(call[2])}
    return call.emit(ColumnsToImage, call[0], padding=_pairs(call.attribute("pads", [])), **fields)


def _gemm(call: Call) -> Any:
    a = call.emit(MatrixTranspose, call[0]) if call.flag("transA") else call[0]
    b = call.emit(MatrixTranspose, call[1]) if call.flag("transB") else call[1]
    alpha, beta, c = call.attribute("alpha", 1), call.attribute("beta", 1), call.optional(2)
    return call.emit(Gemm, a, b, *([c] if c and beta else []), alpha=alpha, beta=beta)


def _pooling(call: Call) -> dict[str, Any]:
    is_explicit = "auto_pad" not in call.unread or call.unread["auto_pad"].s in (b"", b"NOTSET")
    ceil = call.flag("ceil_mode") and is_explicit
    return {"size": call.attribute("kernel_shape"), "ceil": ceil, **_window(call)}


def _max_pool(call: Call) -> Any:
    fields = {"kind": "max", "convention": "onnx", **_pooling(call)}
    column_major = call.flag("storage_order")
    if call.results == 1:
        return call.emit(Pool, call[0], **fields)
    y, indices = call.emit(Pool, call[0], results=2, return_indices=True, **fields)
    return y, call.emit(FlatIndices, indices, call[0], column_major=column_major)


def _average_pool(call: Call) -> Any:
    divisor = "padded" if call.flag("count_include_pad") else None
    return call.emit(Pool, call[0], kind="average", divisor=divisor, **_pooling(call))


def _max_unpool(call: Call) -> Any:
    size, stride = call.attribute("kernel_shape"), call.attribute("strides", 1)
    fields = {"size": size, "stride": stride, "padding": _pairs(call.attribute("pads", []))}
    return call.emit(MaxUnpool, call[0], call[1], shape=call.late(2), **fields)


def _batch_norm(call: Call) -> Any:
    call.require("spatial", 1)
    epsilon, momentum = call.attribute("epsilon", 1e-5), call.attribute("momentum", 0.9)
    x, scale, shift, *running = (call[position] for position in range(5))
    # Only `BatchNorm` itself folds into a convolution, so it serves wherever x can be no vector.
    data, scales = (call.graph.specs.get(name) for name in (x, scale))
    has_channels = data.ndim > 1 if data else scales is not None and scales.size > 1
    kind = BatchNorm if has_channels else AnyRankBatchNorm
    if not call.flag("training_mode"):
        if call.results > 1:
            raise UnsupportedError("the training outputs of opsets before 14")
        return call.emit(kind, x, scale, shift, *running, epsilon=epsilon)
    y, *current = call.emit(kind, x, scale, shift, results=3, epsilon=epsilon)
    return y, *(
        call.emit(Activation, scaled(call, old, momentum), new, kind="add", numbers=(1 - momentum,))
        for old, new in zip(running, current, strict=True)
    )


def _group_norm(call: Call, groups: int | None) -> Any:
    call.ignore("stash_type")
    return call.emit(GroupNorm, *call.given, groups=groups, epsilon=call.attribute("epsilon", 1e-5))


def _layer_norm(call: Call) -> Any:
    call.ignore("stash_type")
    fields = {"axis": call.attribute("axis", -1), "epsilon": call.attribute("epsilon", 1e-5)}
    return call.emit(LayerNorm, *call.given, results=call.results, **fields)


def _local_response_norm(call: Call) -> Any:
    given = call.fields(alpha="alpha", beta="beta", bias="bias")
    return call.emit(LocalResponseNorm, call[0], size=call.attribute("size"), **given)


def _lp_normalization(call: Call) -> Any:
    if (p := call.attribute("p", 2)) not in (1, 2):
        raise UnsupportedError(f"p={p}")
    return call.emit(LpNorm, call[0], kind=f"l{p}", axis=call.attribute("axis", -1))


def _softmax(kind: type[Layer], call: Call, **fields: Any) -> Any:
    is_old = call.opset < 13
    axis = call.attribute("axis", 1 if is_old else -1)
    return call.emit(kind, call[0], axis=axis, trailing=is_old, **fields)


def _attention(call: Call) -> Any:
    if call.attribute("softcap", 0) or call.results > 3:  # the kernel never holds all the scores
        return call.body()
    call.ignore("softmax_precision", "qk_matmul_output_mode")
    before, after = (call.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    if min(before, after) < -1:
        raise FormatError(f"a window's sizes must be -1 or more, got {before} and {after}")
    after = 0 if call.flag("is_causal") else after
    return call.emit(
        MultiHeadAttention,
        *(call[0], call[1], call[2], *call.given[3:]),
        results=3,
        given=[name for i, name in enumerate(OPTIONAL_INPUTS, start=3) if call.optional(i)],
        before=None if before < 0 else before,
        after=None if after < 0 else after,
        pads_mask=call.opset >= 24,
        **call.fields(heads="q_num_heads", key_heads="kv_num_heads", scale="scale"),
    )


def _gate_activations(call: Call) -> Iterator[Step]:
    """Each activation takes the next alpha and the next beta, if it has a use for them."""
    supplies = [iter(call.attribute(f"activation_{name}", [])) for name in ("alpha", "beta")]
    for name in map(str, call.attribute("activations", [])):
        if name.lower() not in _GATE_ACTIVATIONS:
            raise UnsupportedError(f"activation {name!r}")
        kind, defaults = _GATE_ACTIVATIONS[name.lower()]
        yield kind, tuple(map(next, supplies, defaults))


def recurrent(cell: str, call: Call, **fields: Any) -> Any:
    call.ignore("hidden_size")
    is_batch_first = call.flag("layout")

    def arranged(tensor: str, *axes: int) -> Any:
        return call.emit(Transpose, tensor, axes=axes) if is_batch_first else tensor

    zero = call.emit(CastLike, call.constant(np.zeros((1, 1, 1), np.float32)), call[1])
    biases = call.optional(3) or call.emit(CastLike, call.constant(np.float32(0)), call[1])
    lengths = call.optional(4) or call.constant(np.int32(np.iinfo(np.int32).max))
    states = (arranged(call.optional(position) or zero, 1, 0, 2) for position in (5, 6))
    sequence, *last = call.emit(
        Recurrent,
        *(arranged(call[0], 1, 0, 2), call[1], call[2], biases, lengths, *states),
        *filter(None, [call.optional(7)]),
        results=3,
        cell=cell,
        direction=call.attribute("direction", "forward"),
        linear_before_reset=call.flag("linear_before_reset"),
        activations=tuple(_gate_activations(call)),
        clip=call.attribute("clip", None),
        input_forget=call.flag("input_forget"),
        **fields,
    )
    return arranged(sequence, 2, 0, 1, 3), *(arranged(state, 1, 0, 2) for state in last)


OPERATORS: Mapping[str, Converter] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _gemm,
    "MatMul": lambda call: call.emit(MatMul, call[0], call[1]),
    "Einsum": lambda call: call.emit(Einsum, *call.given, equation=call.attribute("equation")),
    "Det": lambda call: call.emit(Determinant, call[0]),
    "Col2Im": _columns_to_image,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "LpPool": lambda call: call.emit(LpPool, call[0], p=call.attribute("p", 2), **_pooling(call)),
    "GlobalMaxPool": lambda call: call.emit(Pool, call[0], kind="max", convention="onnx"),
    "GlobalAveragePool": lambda call: call.emit(Pool, call[0], kind="average"),
    "GlobalLpPool": lambda call: call.emit(LpPool, call[0], p=call.attribute("p", 2)),
    "MaxUnpool": _max_unpool,
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": lambda call: _group_norm(call, None),
    "GroupNormalization": lambda call: _group_norm(call, call.attribute("num_groups")),
    "LayerNormalization": _layer_norm,
    "LRN": _local_response_norm,
    "LpNormalization": _lp_normalization,
    "Softmax": partial(_softmax, Softmax),
    "LogSoftmax": partial(_softmax, Softmax, log=True),
    "Hardmax": partial(_softmax, Hardmax),
    "Attention": _attention,
    **{cell.upper(): partial(recurrent, cell) for cell in ("rnn", "gru", "lstm")},
}
