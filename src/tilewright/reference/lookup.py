"""A function of bytes, given as a table."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tilewright.operations.intake import Array
from tilewright.operations.lookup import Lookup


def forward(operation: Lookup, inputs: Mapping[str, Array]) -> list[Array]:
    return [np.asarray(inputs["table"][inputs["x"].astype(np.int64) % 256])]
