"""ONNX's Protocol Buffers classes, without the rest of the onnx package.

Importing all of that takes longer than loading a ResNet, and most models need none of it.
"""

from __future__ import annotations

import importlib
import sys
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING


def _generated_module() -> ModuleType:
    package = None if "onnx" in sys.modules else find_spec("onnx")
    if package and package.origin:
        path = Path(package.origin).with_name("onnx_ml_pb2.py")
        spec = spec_from_file_location(f"{__name__}.generated", path)
        if path.is_file() and spec and spec.loader:
            spec.loader.exec_module(module := module_from_spec(spec))
            return module
    return importlib.import_module("onnx")


if TYPE_CHECKING:
    import onnx as proto
else:
    proto = _generated_module()

__all__ = ["proto"]
