"""Primitives that keep their weights packed from one run to the next."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.compat.mkldnn.primitives import primitive
from tilewright.compat.mkldnn.translation import Placed
from tilewright.operations.intake import Array
from tilewright.runtime.engine import DeviceEngine
from tilewright.runtime.primitive import Primitive
from tilewright.runtime.routine import Prepared

_WEIGHTS = 1  # their position among the main operation's inputs


class ReadsWeights(primitive):
    """Weights that only primitives can write are not staged or packed again until they change."""

    _seen: int | None = None  # the version of the weights in the last run
    _are_kept = False
    _packed: Prepared | None = None

    def _run(self) -> None:
        version, seen, self._seen = self._memories["weights"]._version, self._seen, None
        are_kept = version is not None and version == seen
        if are_kept != self._are_kept:
            self._packed = self._pack() if are_kept else None
            self._are_kept, self._bound = are_kept, {}
        super()._run()
        self._seen = version

    def _pack(self) -> Prepared | None:
        """The weights from where the last run read them, if the kernel packs them at all."""
        name, is_lodged = self._main._input_names[_WEIGHTS], isinstance(self._engine, DeviceEngine)
        if is_lodged or name not in self._main._routine.prepares:
            return None
        place = self._translation.main.inputs[_WEIGHTS]
        packed: Prepared = self._main.prepare(name, place.view(self._own | self._bound))
        return packed

    def _needed(self) -> list[tuple[Primitive, Placed]]:
        spared = self._translation.copies_of["weights"] if self._are_kept else ()
        return [(compiled, step) for compiled, step in self._compiled if step not in spared]

    def _inputs(self, placed: Placed, buffers: Mapping[str, Array]) -> list[Array | Prepared]:
        inputs = super()._inputs(placed, buffers)
        if self._packed and placed is self._translation.main:
            inputs[_WEIGHTS] = self._packed
        return inputs
