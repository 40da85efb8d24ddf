"""ONNX Runtime on the CPU, with the threads that its side was given."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

from benchmarks.peers import versions


def session(path: Path, is_optimized: bool = True) -> Any:
    runtime: Any = importlib.import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = versions.threads()
    if not is_optimized:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
