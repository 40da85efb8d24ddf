"""Element types by name, and engines with dot-product instructions."""

from dataclasses import replace

import numpy as np

import tilewright as tw
from tests.support.outside import require_module
from tilewright.cpu.engine import CpuEngine

HALVES = ["float16", "bfloat16"]
SMALL_INTEGERS = ["bool", "uint8", "int8", "uint16", "int16"]
QUANTIZED = {"quint8": (0.03, 101), "qint8": (0.02, -7), "qint16": (1e-4, 0)}
INTEGERS = tuple(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("u", ""))


def dtype_named(name):
    """bfloat16 needs a package, without which the test is skipped."""
    return np.dtype(require_module("ml_dtypes").bfloat16 if name == "bfloat16" else name)


def spec_named(name, shape, **memory):
    """A spec of a plain type, or of one of `QUANTIZED`."""
    if name not in QUANTIZED:
        return tw.TensorSpec(shape, dtype_named(name), **memory)
    return tw.Quantized(tw.TensorSpec(shape, name[1:], **memory), *QUANTIZED[name])


def imitating(engine, *features):
    """An engine whose kernels are laid out for these features, and run without them."""
    return CpuEngine(replace(engine.target, imitated=features))


def with_features(engine, *features):
    """For the emulated `neon` engine, which has "dotprod", "i8mm" and "bf16"."""
    listed = ",".join([engine.target.features, *(f"+{feature}" for feature in features)])
    return CpuEngine(replace(engine.target, features=listed))
