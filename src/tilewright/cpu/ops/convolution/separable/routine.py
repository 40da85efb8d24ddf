"""Runs a convolution in passes if its weights allow, and else in the usual way."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tilewright.cpu.ops.convolution.separable.factors import factorize, may_factorize
from tilewright.cpu.ops.convolution.separable.passes import Passes
from tilewright.cpu.threading.program import Program
from tilewright.language.llvm import lock
from tilewright.lazy import lazy
from tilewright.operations.intake import Array
from tilewright.operations.post_ops import operands
from tilewright.runtime.routine import Prepared, Routine
from tilewright.runtime.steps import Constant, Step, Tensor

_MOST_REMEMBERED, _MOST_REMEMBERED_BYTES = 8, 4 << 20


class _Way(NamedTuple):
    """How to run for some weights: a program and its table, or else the usual way."""

    program: Program | None = None
    table: Array | None = None


class PassesIfSeparable(Routine):
    """Each way is compiled only once some weights need it."""

    def __init__(self, passes: Passes, usual: Routine, gains: Callable[[Passes], bool]) -> None:
        self._passes, self._usual, self._gains = passes, usual, gains
        self._programs: dict[tuple[bool, bool], Program | None] = {}
        self._recent: tuple[tuple[bytes, _Way], ...] = ()
        self.prepares = tuple(dict.fromkeys(["w", *usual.prepares]))
        # Passes read a post-op's array just before they store in its place.
        self.in_place = tuple(n for n in usual.in_place if n in operands(passes.operation.post_ops))

    @property
    def scratch_bytes(self) -> int:
        programs = (self._program(replace(self._passes, is_box=each)) for each in (False, True))
        return max(routine.scratch_bytes for routine in (self._usual, *filter(None, programs)))

    def prepare(self, name: str, prepared: Prepared) -> None:
        takes_passes = name == "w" and self._way(prepared._snapshot).program
        if name in self._usual.prepares and not takes_passes:
            self._loaded_usual.prepare(name, prepared)

    def run(self, *arrays: Any) -> None:
        source, w, *others = arrays
        program, table = self._way(_plain(w))
        if program:
            program.run(_plain(source), table, *map(_plain, others))
        else:
            w = w if "w" in self._usual.prepares else _plain(w)
            self._loaded_usual.run(source, w, *others)

    def as_steps(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], in_place: Collection[int] = ()
    ) -> Iterable[Step]:
        """Weights that cannot change decide now, so the layer keeps its place in a native call."""
        source, w, *others = inputs
        if not isinstance(w, Constant) or [x for x in inputs if x.is_prepared] != [w]:
            return super().as_steps(inputs, outputs, in_place)
        program, table = self._way(w.value._snapshot)
        if program:
            return program.as_steps([source, Constant(table), *others], outputs, in_place)
        w = w if "w" in self._usual.prepares else Constant(w.value._snapshot)
        return self._loaded_usual.as_steps([source, w, *others], outputs, in_place)

    @lazy
    def _loaded_usual(self) -> Routine:
        self._usual.load()
        return self._usual

    def _way(self, w: Array) -> _Way:
        filters = self._passes.operation.geometry.weights_layout.view(w)
        if not may_factorize(filters, self._passes.axes[0]):
            return _Way()
        key = w.tobytes()  # comparing bytes is many times quicker than hashing them
        for known, way in self._recent:
            if known == key:
                return way
        way, most = self._choose(filters), min(_MOST_REMEMBERED, _MOST_REMEMBERED_BYTES // len(key))
        self._recent = ((key, way), *self._recent)[: max(most, 1)]
        return way

    def _choose(self, filters: Array) -> _Way:
        filters = filters.astype(self._passes.operation.compute_type)
        passes = replace(self._passes, is_shared=bool((filters == filters[:1]).all()))
        filters = filters[:1] if passes.is_shared else filters
        weights, box = filters.reshape(len(filters), -1), replace(passes, is_box=True)
        is_box = (weights == weights[:, :1]).all() and np.isfinite(weights).all()
        if is_box and (program := self._program(box)):
            return _Way(program, box.table([weights[:, :1]]))
        if (program := self._program(passes)) and (factors := factorize(filters, passes.axes)):
            return _Way(program, passes.table(factors))
        return _Way()

    def _program(self, passes: Passes) -> Program | None:
        """The program for one kind of weights, if it gains."""
        with lock:
            if (key := (passes.is_box, passes.is_shared)) not in self._programs:
                self._programs[key] = passes.program() if self._gains(passes) else None
            return self._programs[key]


def _plain(array: Array | Prepared) -> Array:
    return array._snapshot if isinstance(array, Prepared) else array
