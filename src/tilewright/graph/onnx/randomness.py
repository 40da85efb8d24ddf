"""Converters for the operators that draw random numbers."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from tilewright.graph.importing import Late
from tilewright.graph.layers.arithmetic import Arithmetic, CastLike
from tilewright.graph.layers.base import Layer
from tilewright.graph.layers.indexing import ShapeOf
from tilewright.graph.layers.randomness import Bernoulli, Multinomial, RandomNormal, RandomUniform
from tilewright.graph.layers.views import Expand
from tilewright.graph.onnx.call import Call, Converter
from tilewright.graph.onnx.tensors import element_type

_NORMAL, _UNIFORM = {"mean": "mean", "scale": "scale"}, {"low": "low", "high": "high"}


def _sample(kind: type[Layer], attributes: Mapping[str, str], call: Call, **fields: Any) -> Any:
    if "dtype" in call.unread:
        fields["dtype"] = element_type(call.attribute("dtype")).name
    fields |= call.fields(seed="seed", **attributes)
    return call.emit(kind, call[0], stream=call.scope.position, **fields)


def _of_shape(kind: type[Layer], attributes: Mapping[str, str], call: Call) -> Any:
    like = call.emit(Expand, call.constant(np.float32(0)), shape=call.attribute("shape"))
    return _sample(kind, attributes, call.on([like]))


def _dropout(call: Call) -> Any:
    def spread(value: str) -> Any:
        return call.emit(Expand, value, shape=Late(call.emit(ShapeOf, x)))

    def apply(kind: str, *inputs: str) -> Any:
        return call.emit(Arithmetic, *inputs, kind=kind)

    x, ratio, training = call[0], call.optional(1), call.optional(2)
    if not training or 0 in (call.graph._scalar(training), call.graph._scalar(ratio or "")):
        call.ignore("ratio", "seed")
        kept = call.constant(np.True_)
        return x, spread(kept if call.opset >= 10 else call.emit(CastLike, kept, x))
    ratio = ratio or call.constant(np.float32(0.5))
    one = call.emit(CastLike, call.constant(np.float32(1)), ratio)
    share = apply("where", training, apply("subtract", one, ratio), one)
    kept = _sample(Bernoulli, {}, call.on([spread(share)]), dtype="bool")
    scaled = apply("divide", x, call.emit(CastLike, share, x))
    return apply("multiply", scaled, call.emit(CastLike, kept, x)), kept


OPERATORS: Mapping[str, Converter] = {
    "RandomNormal": partial(_of_shape, RandomNormal, _NORMAL),
    "RandomNormalLike": partial(_sample, RandomNormal, _NORMAL),
    "RandomUniform": partial(_of_shape, RandomUniform, _UNIFORM),
    "RandomUniformLike": partial(_sample, RandomUniform, _UNIFORM),
    # The standard's body for this one gives 1 with the probability of 0.
    "Bernoulli": partial(_sample, Bernoulli, {}),
    "Multinomial": partial(_sample, Multinomial, {"samples": "sample_size"}),
    "Dropout": _dropout,
}
