"""Primitives that keep their weights packed from one run to the next."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.compat.mkldnn.primitives import primitive
from tilewright.compat.mkldnn.translation import Placed
from tilewright.operations.intake import Array
from tilewright.runtime.primitive import Primitive
from tilewright.runtime.routine import Prepared

_WEIGHTS = 1  # their position among the main operation's inputs


class ReadsWeights(primitive):
    """Weights that only primitives can write are packed once, when a second run finds them."""

    _seen: int | None = None  # the version of the weights in the last run
    _packed: Prepared | None = None

    def _run(self) -> None:
        version, seen, self._seen = self._memories["weights"]._version, self._seen, None
        name = self._main._input_names[_WEIGHTS]
        if version is None or version != seen or name not in self._main._routine.prepares:
            if self._packed:
                self._packed, self._bound = None, {}
        elif self._packed is None:  # from where the last run read them, after any reorder
            weights = self._translation.main.inputs[_WEIGHTS].view(self._own | self._bound)
            self._packed, self._bound = self._main.prepare(name, weights), {}
        super()._run()
        self._seen = version

    def _needed(self) -> list[tuple[Primitive, Placed]]:
        spared = self._translation.copies_of["weights"] if self._packed else ()
        return [(compiled, step) for compiled, step in self._compiled if step not in spared]

    def _inputs(self, placed: Placed, buffers: Mapping[str, Array]) -> list[Array | Prepared]:
        inputs = super()._inputs(placed, buffers)
        if self._packed and placed is self._translation.main:
            inputs[_WEIGHTS] = self._packed
        return inputs
