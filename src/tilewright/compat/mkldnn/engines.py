"""Engines."""

from __future__ import annotations

from typing import Any, TypeAlias

from tilewright.compat._engines import is_present, working_engine
from tilewright.compat._members import member
from tilewright.compat.mkldnn.copying import Copyable
from tilewright.compat.mkldnn.enums import engine_kind, unscope
from tilewright.compat.mkldnn.errors import as_mkldnn_errors
from tilewright.errors import ArgumentError, UnsupportedError
from tilewright.operations.parameters import integer, show
from tilewright.planning.lookup import EngineLike
from tilewright.runtime.engine import Engine

_ENGINES = {engine_kind.any: "cpu", engine_kind.cpu: "cpu", engine_kind.gpu: "cuda"}


class engine(Copyable):
    """`engine(engine.cpu, 0)` is Tilewright's "cpu", and `engine(engine.gpu, 0)` its "cuda"."""

    kind: TypeAlias = engine_kind

    def __init__(self, kind: engine_kind | str | Engine = "cpu", index: int = 0) -> None:
        if integer("index", index):
            raise ArgumentError(f"there is one engine of each kind, with index 0; got {index}")
        if not isinstance(kind, Engine):
            kind = _name_of(kind)
            if not is_present(kind):
                raise UnsupportedError(f"this machine cannot run the engine {kind!r}")
        self._engine = working_engine(kind)

    @staticmethod
    @as_mkldnn_errors("engine.get_count")
    def get_count(kind: engine_kind | str) -> int:
        return int(is_present(_name_of(kind)))

    @staticmethod
    @as_mkldnn_errors("engine.query")
    def query(pd: Any) -> engine:
        """The engine of any primitive descriptor."""
        if not hasattr(pd, "get_engine"):
            raise ArgumentError(f"it takes a primitive descriptor, got {show(pd)}")
        found: engine = pd.get_engine()
        return found

    def __eq__(self, other: object) -> bool:
        return isinstance(other, engine) and self._engine is other._engine

    def __hash__(self) -> int:
        return hash(self._engine)

    def __reduce__(self) -> tuple[type[engine], tuple[str]]:
        return engine, (self._engine.name,)

    def __repr__(self) -> str:
        return f"engine({self._engine.name!r})"


unscope(engine, engine_kind)


def engine_for(given: EngineLike) -> engine:
    """The MKL-DNN engine for the Tilewright engine that `loads` was given."""
    return engine(given or "cpu")


def _name_of(kind: Any) -> str:
    is_own_name = isinstance(kind, str) and kind.partition(":")[0] in _ENGINES.values()
    return str(kind) if is_own_name else _ENGINES[member(engine_kind, "kind", kind)]
