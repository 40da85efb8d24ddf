"""TFLite models beside LiteRT with XNNPACK."""

from pathlib import Path

from benchmarks.harness.prepared import Prepared
from benchmarks.tflite import sides
from benchmarks.tflite.catalogue import MODELS

# A step of difference in one layer spreads through those after it.
_TOLERANCES = {"float32": 1e-4, "int8": 0.1, "uint8": 0.1}


def _networks(folder: Path) -> list[sides.Network]:
    return [
        sides.Network(group=dtype, name=name, folder=folder, tolerance=_TOLERANCES[dtype])
        for dtype, names in MODELS.items()
        for name in names
    ]


SUITE = Prepared(
    title="TFLite models of floats and of bytes at batch 1, from NumPy's array to new results",
    cases=_networks,
    write=sides.write,
    sides=(sides.TILEWRIGHT, sides.LITERT),
)
