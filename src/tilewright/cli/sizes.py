"""Errors of a model that leaves its sizes open, but does not take those that it was given."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from tilewright.cli.answers import shape_text
from tilewright.cli.subjects import shapes_text
from tilewright.errors import ArgumentError, Error, ShapeError
from tilewright.graph.model import Model
from tilewright.operations.specs import Shape

_USUAL_STRIDE = 32  # of a network that halves an image five times


@contextmanager
def blaming_sizes(
    model: Model, shapes: Mapping[str, Shape], stored: Collection[str] = ()
) -> Iterator[None]:
    """Makes an error that the open sizes may have caused name them, and the way to change them.

    `--shape` cannot change the inputs in `stored`, which come from files of arrays.
    """
    try:
        yield
    except (ShapeError, ArgumentError) as error:
        is_open = [name for name, declared in model.inputs.items() if not declared.is_fixed]
        if not is_open or shapes.keys() != model.inputs.keys():
            raise
        model._shapes(shapes)  # a shape against the model's declaration has an error of its own
        if not isinstance(error, ShapeError) and _takes(model, shapes):
            raise
        free = [name for name in is_open if name not in stored]
        advice = _advice(model, shapes, free) if free else "Give arrays of another shape"
        raise type(error)(
            f"the model leaves sizes open, but fails on {shapes_text(shapes)}. {advice}. "
            f"The cause: {error}"
        ) from None


def _advice(model: Model, shapes: Mapping[str, Shape], free: Collection[str]) -> str:
    rounded = {name: _rounded(shapes[name], model.inputs[name].shape) for name in free}
    if all(rounded[name] == shapes[name] for name in free) or not _takes(
        model, {**shapes, **rounded}
    ):
        return "Give the sizes that it was made for with --shape"
    labels = {name: f"{name}=" if len(shapes) > 1 else "" for name in free}
    return "Try " + " ".join(f"--shape {labels[n]}{shape_text(rounded[n])}" for n in free)


def _rounded(shape: Shape, declared: tuple[int | str | None, ...] | None) -> Shape:
    """The shape with each open size of an image at the nearest multiple of the usual stride."""
    pairs = zip(shape, declared or [None] * len(shape), strict=True)
    return tuple(
        size
        if isinstance(fixed, int) or size <= 4  # a batch, or the colours
        else max(1, round(size / _USUAL_STRIDE)) * _USUAL_STRIDE
        for size, fixed in pairs
    )


def _takes(model: Model, shapes: Mapping[str, Shape]) -> bool:
    try:
        model.graph(shapes)
    except Error:
        return False
    return True
