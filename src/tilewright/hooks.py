"""What the lower layers need from the higher ones, which they may not import.

`import tilewright` sets every hook, to a function of `_deferred`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

__all__: list[str] = []

# The number of the GPU whose memory holds an address.
gpu_at: Callable[[int], int]
# The module `interop.dask`.
import_dask: Callable[[], Any]
# By the name of each interface in `compat`, a function that imports it.
interface_importers: Mapping[str, Callable[[], None]]
