"""Einstein summation, written in transposes, reshapes, sums and matrix products."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.errors import ArgumentError, DTypeError, ShapeError
from tilewright.graph.layers.arithmetic import Arithmetic, Cast, typed_like
from tilewright.graph.layers.base import Apply, Composite
from tilewright.graph.layers.matmul import MatMul
from tilewright.graph.layers.reduction import Reduce
from tilewright.graph.layers.views import Reshape, Slice, Transpose
from tilewright.operations.elements import is_half
from tilewright.operations.parameters import show

_MOST_OPERANDS = 64
_TERM = r"[a-zA-Z]*+(\.\.\.)?[a-zA-Z]*+"
_EQUATION = re.compile(rf"{_TERM}(,{_TERM})*(->{_TERM})?")


class _Operand(NamedTuple):
    tensor: Any
    labels: str  # a character for each axis


class Einsum(Composite):
    """`numpy.einsum` of its inputs."""

    equation: str = ""

    def expand(self, apply: Apply, *inputs: Any) -> Any:
        terms, result = _parsed(self.equation, [x.ndim for x in inputs])
        if len(types := {x.dtype.name for x in inputs}) > 1:
            raise DTypeError(f"the inputs differ in type: {', '.join(sorted(types))}")
        operands = list(map(_Operand, inputs, terms))
        plan = _Contraction(apply, _sizes(operands))
        operands = [plan.without_repeats(operand) for operand in operands]
        uses = Counter(result + _labels_of(operands))
        is_one_step = len(inputs) == 1 or (len(inputs) == 2 and 1 not in uses.values())
        if is_half(inputs[0].dtype) and not is_one_step:  # so that only the result is rounded
            operands = [_Operand(apply(Cast("float32"), x), labels) for x, labels in operands]
        total, *rest = (plan.summed(x, [c for c in x.labels if uses[c] == 1]) for x in operands)
        while rest:
            # The next factor is the one that leaves the smallest product.
            needs = [result + _labels_of(rest[:i] + rest[i + 1 :]) for i in range(len(rest))]
            counts = [
                plan.count({*total.labels, *other.labels} & {*needed})
                for other, needed in zip(rest, needs, strict=True)
            ]
            best = min(range(len(rest)), key=counts.__getitem__)
            total = plan.product(total, rest.pop(best), needs[best])
        return typed_like(apply, plan.arranged(total, *result), inputs[0])


@dataclass(frozen=True)
class _Contraction:
    """The steps of an Einstein summation whose labels have these sizes."""

    apply: Apply
    sizes: dict[str, int]

    def count(self, labels: Any) -> int:
        return math.prod(self.sizes[label] for label in sorted(labels))

    def arranged(self, x: _Operand, *groups: str) -> Any:
        """The tensor with an axis for each group of labels. An empty group has size 1."""
        axes = [x.labels.index(label) for label in "".join(groups)]
        tensor = x.tensor if axes == sorted(axes) else self.apply(Transpose(axes), x.tensor)
        return self.apply(Reshape([self.count(group) for group in groups]), tensor)

    def without_repeats(self, x: _Operand) -> _Operand:
        """The operand less the axes that broadcast, and with a diagonal for a repeated label."""
        pairs = zip(x.labels, x.tensor.shape, strict=True)
        labels = "".join(label for label, size in pairs if size == self.sizes[label])
        tensor = self.apply(Reshape([self.sizes[label] for label in labels]), x.tensor)
        while repeated := next((label for label in labels if labels.count(label) > 1), None):
            pair, size = [labels.index(repeated), labels.rindex(repeated)], self.sizes[repeated]
            others = [axis for axis in range(len(labels)) if axis not in pair]
            flat = Reshape([*(tensor.shape[axis] for axis in others), size * size])
            tensor = self.apply(flat, self.apply(Transpose(others + pair), tensor))
            tensor = self.apply(Slice([0], [size * size], [-1], [size + 1]), tensor)
            labels = "".join(labels[axis] for axis in others) + repeated
        return _Operand(tensor, labels)

    def summed(self, x: _Operand, labels: Sequence[str]) -> _Operand:
        if not labels:
            return x
        total = self.apply(Reduce("sum", [x.labels.index(label) for label in labels]), x.tensor)
        return _Operand(total, _without(x.labels, labels))

    def product(self, a: _Operand, b: _Operand, needed: str) -> _Operand:
        """a times b, summed over the labels that they share and that are not needed later."""
        rows, columns = _without(a.labels, b.labels), _without(b.labels, a.labels)
        depth = _without(a.labels, rows + needed)
        batch = _without(a.labels, rows + depth)
        y = self.apply(
            MatMul() if depth else Arithmetic("multiply"),
            self.arranged(a, *batch, rows, depth),
            self.arranged(b, *batch, depth, columns),
        )
        labels = batch + rows + columns
        return _Operand(self.apply(Reshape([self.sizes[label] for label in labels]), y), labels)


def _parsed(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The labels of each input and of the result, with new ones for the axes of an ellipsis."""
    if not 1 <= len(ranks) <= _MOST_OPERANDS:
        raise ArgumentError(f"it takes 1 to {_MOST_OPERANDS} inputs, got {len(ranks)}")
    if not _EQUATION.fullmatch(text := str(equation).replace(" ", "")):
        raise ArgumentError(f"{show(equation)} is no equation such as 'ij,...jk->...ik'")
    left, arrow, right = text.partition("->")
    if len(terms := left.split(",")) != len(ranks):
        raise ArgumentError(f"its equation has {len(terms)} terms for {len(ranks)} inputs")
    spare = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    unnamed = "".join(chr(0x100 + axis) for axis in range(max(spare)))
    for term, count, rank in zip(terms, spare, ranks, strict=True):
        if count < 0 or (count and "..." not in term):
            raise ShapeError(f"the term {show(term)} does not fit an input of {rank} axes")
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    result = right.replace("...", unnamed)
    if len({*result} & {*left, *unnamed}) != len(result):
        raise ArgumentError(f"the result {show(right)} repeats a label, or has one of no input")
    pairs = zip(terms, spare, strict=True)
    return [term.replace("...", unnamed[len(unnamed) - count :]) for term, count in pairs], result


def _sizes(operands: Sequence[_Operand]) -> dict[str, int]:
    """The size of each label. Between inputs, a size of 1 broadcasts."""
    sizes: dict[str, int] = {}
    for tensor, labels in operands:
        for label, size in zip(labels, tensor.shape, strict=True):
            known = sizes.setdefault(label, size)
            fits = known == size or 1 in (known, size)
            if not fits or size != tensor.shape[labels.index(label)]:
                name = label if label.isascii() else "..."
                shapes = " and ".join(str(operand.tensor.shape) for operand in operands)
                raise ShapeError(f"shapes {shapes} disagree on the size of {name!r}")
            if known != size and known == 1:
                sizes[label] = size
    return sizes


def _labels_of(operands: Sequence[_Operand]) -> str:
    return "".join(operand.labels for operand in operands)


def _without(labels: str, others: Sequence[str]) -> str:
    return "".join(label for label in labels if label not in others)
