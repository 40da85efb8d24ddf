"""The ways into the parts that `import tilewright` leaves unloaded until they are first used."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, Any

from tilewright import hooks
from tilewright.language.collector import collector_paused
from tilewright.planning.lookup import EngineLike

if TYPE_CHECKING:
    from tilewright.graph.model import Model


def load_model(source: Any, engine: EngineLike = None, algorithm: str | None = None) -> Model:
    """Load an ONNX or TFLite model, or one that `Model.save` wrote. No code in it is run.

    `source` is a path, the bytes of a file, or an `onnx.ModelProto`. A damaged model raises
    `FormatError`. One that needs other operators raises `UnsupportedError`, and lists them all.

    `algorithm` is as in `tw.conv`, for the model's convolutions and matrix products. A layer that
    it cannot serve runs as with "auto". By default it is the one that was saved, or else "auto".
    """
    with collector_paused():
        from tilewright.graph.loading import load

        return load(source, engine, algorithm)


def set_hooks() -> None:
    hooks.gpu_at, hooks.import_dask = _gpu_at, _dask
    hooks.interface_importers = {"armnn": _armnn, "mkldnn": _mkldnn, "mps": _mps}


def _gpu_at(address: int) -> int:
    from tilewright.cuda.driver import gpu_at

    return gpu_at(address)


def _dask() -> ModuleType:
    from tilewright.interop import dask

    return dask


def _armnn() -> None:
    import tilewright.compat.armnn  # noqa: F401


def _mkldnn() -> None:
    import tilewright.compat.mkldnn  # noqa: F401


def _mps() -> None:
    import tilewright.compat.mps  # noqa: F401
