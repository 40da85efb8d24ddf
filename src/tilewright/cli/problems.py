"""One-line problems: a function's name, then its parameters, with a shape for each array."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import tilewright as tw
from tilewright.cli.options import SHAPE, as_sizes
from tilewright.errors import ArgumentError, Error
from tilewright.graph.layers.arithmetic import step
from tilewright.operations.operation import Operation
from tilewright.operations.parameters import show
from tilewright.operations.post_ops import WITH_OPERAND, PostOp
from tilewright.operations.specs import Shape, TensorSpec

_PUBLIC = [getattr(tw, name) for name in tw.__all__]
OPERATIONS: Mapping[str, type[Operation]] = {
    kind.name: kind
    for kind in _PUBLIC
    if isinstance(kind, type) and issubclass(kind, Operation) and kind is not Operation
}
_NOT_DATA = ("w", "scale", "shift", "mask", "log_sum")  # which `order` leaves alone
_OWN_TYPES = {"indices": "int64", "log_sum": "float32"}  # the operation widens floats as needed
_WORDS = {"true": True, "false": False, "none": None}


def is_problem(words: Sequence[str]) -> bool:
    """Whether the words are a problem, perhaps quoted as one word, and not a model's path."""
    return len(words) > 1 or next(iter(words[0].split()), None) in (None, *OPERATIONS)


def parse_problem(words: Sequence[str]) -> Operation:
    name, *settings = _tidied(" ".join(words)).split() or [""]
    if name not in OPERATIONS:
        raise ArgumentError(
            f"give one model, or a problem that starts with one of {', '.join(OPERATIONS)}; "
            f"got {show(name)}"
        )
    kind, texts = OPERATIONS[name], _by_key(name, settings)
    dtype, order = texts.pop("dtype", "float32"), _value(texts.pop("order", "C"))
    post_ops = texts.pop("post_ops", None)
    arguments: dict[str, Any] = {}
    for key, text in texts.items():
        if key in kind._arrays and text.lower() != "none":
            shape = _shape(name, key, text)
            is_data = key not in _NOT_DATA and len(shape) > 1
            element = _OWN_TYPES.get(key, dtype)
            arguments[key] = TensorSpec(shape, element, order if is_data else "C")
        else:
            arguments[key] = _shape(name, key, text) if key.endswith("_shape") else _value(text)
    operation = _built(kind, arguments)
    if post_ops is None:
        return operation
    result = next(iter(operation.outputs.values()))
    if "results" in operation._arguments:  # the post-ops are the forward call's
        result = operation.inputs["dy"]
    steps = [_post_op(text, result) for text in post_ops.split(",")]
    return _built(kind, {**arguments, "post_ops": steps})


def _tidied(line: str) -> str:
    """A problem in its normal spelling, from `stride = 2, 1` or multiplication signs too."""
    line = re.sub(r"(?<=\d)[X\N{MULTIPLICATION SIGN}](?=\d)", "x", " ".join(line.split()))
    return re.sub(r" ?([=,]) ?", r"\1", line)


def _by_key(name: str, settings: Sequence[str]) -> dict[str, str]:
    texts: dict[str, str] = {}
    for setting in settings:
        key, _, text = setting.partition("=")
        if not key or not text:
            raise ArgumentError(f"{name}: {show(setting)} must be NAME=VALUE, such as stride=2")
        if key in texts:
            raise ArgumentError(f"{name}: {show(key)} is given twice")
        texts[key] = text
    return texts


def _built(kind: type[Operation], arguments: Mapping[str, Any]) -> Operation:
    try:
        return kind(**arguments)
    except Error:
        raise
    except TypeError as error:  # Python's own words for a missing or unknown parameter
        reason = re.sub(r"^\S+ (got an )?|required (positional|keyword-only) ", "", str(error))
        raise ArgumentError(f"{kind.name}: {reason}") from None


def _shape(name: str, key: str, text: str) -> Shape:
    if not SHAPE.fullmatch(text):
        raise ArgumentError(f"{name}: {key} must be a shape such as 1x64x56x56, got {show(text)}")
    return as_sizes(text)


def _value(text: str) -> Any:
    if "," in text or ":" in text:
        return [_pair_or_scalar(item) for item in text.split(",")]
    return as_sizes(text) if "x" in text and SHAPE.fullmatch(text) else _scalar(text)


def _pair_or_scalar(text: str) -> Any:
    return [_scalar(part) for part in text.split(":")] if ":" in text else _scalar(text)


def _scalar(text: str) -> Any:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return _WORDS.get(text.lower(), text)


def _post_op(text: str, result: TensorSpec) -> PostOp:
    name, *given = text.split(":")
    kind, numbers = step(name, *map(_scalar, given))
    return PostOp(kind, numbers, result if kind in WITH_OPERAND else None)
