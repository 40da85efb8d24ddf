"""One ncnn convolution at its best in float32: packed input and output, and its own algorithm."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.harness import Array
from benchmarks.peers import versions

_LOW_PRECISION = ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_packed", "bf16_storage")
_FLOAT32_TAG = bytes(4)
_KEEP_PACKED = 1


class Convolution:
    """Of a (C, H, W) image. The input is packed beforehand, as an earlier layer would leave it."""

    def __init__(
        self,
        x: Array,
        w: Array,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
    ) -> None:
        ncnn: Any = importlib.import_module("ncnn")
        self._net = net = ncnn.Net()
        net.opt.num_threads, net.opt.use_vulkan_compute = versions.threads(), False
        # With the network's own pool, every result would be copied on its way out.
        self._pools, self._new_mat = (ncnn.PoolAllocator(), ncnn.PoolAllocator()), ncnn.Mat
        net.opt.blob_allocator, net.opt.workspace_allocator = self._pools
        for option in _LOW_PRECISION:
            setattr(net.opt, f"use_{option}", False)
        fields = {0: len(w), 6: w.size}
        for key, (down, across) in {1: w.shape[2:], 2: dilation, 3: stride, 4: padding}.items():
            fields |= {key: across, key + 10: down}
        parameters = " ".join(f"{key}={value}" for key, value in fields.items())
        # The shape hint (width, height, channels) lets ncnn choose its Winograd tile.
        hint = "-23330=4,3,{},{},{}".format(*x.shape[::-1])
        layers = [f"Input x 0 1 x {hint}", "ReLU pack 1 1 x packed 0=1.0 " + hint]
        layers.append(f"Convolution y 1 1 packed y {parameters}")
        with TemporaryDirectory() as folder:
            (weights := Path(folder, "weights")).write_bytes(_FLOAT32_TAG + w.tobytes())
            text = "\n".join(["7767517", "3 3", *layers, ""])
            if net.load_param_mem(text) or net.load_model(str(weights)):
                raise RuntimeError("ncnn did not load the layer")
        image = np.ascontiguousarray(x)
        self._packed = self._extract("x", ncnn.Mat(image).clone(), "packed")

    def __call__(self) -> Any:
        return self._extract("packed", self._packed, "y")

    def __del__(self) -> None:
        self._packed = None  # its memory goes back to a pool, which must still be there

    def read(self, result: Any) -> Array:
        """What a call returned, as a (C, H, W) array."""
        return np.array(self._extract("y", result, "y", 0))

    def _extract(self, source: str, data: Any, target: str, form: int = _KEEP_PACKED) -> Any:
        extractor = self._net.create_extractor()
        extractor.input(source, data)
        if status := extractor.extract(target, result := self._new_mat(), form):
            raise RuntimeError(f"ncnn returned status {status}")
        return result
