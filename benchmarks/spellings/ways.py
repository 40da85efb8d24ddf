"""The ways to spell a problem: its layout, padding mode, types and added axes."""

from __future__ import annotations

import math
import zlib
from dataclasses import asdict, dataclass, replace

import numpy as np

from benchmarks.spellings.problems import Problem

# Each layout's `layout=` argument. The first three describe the same memory.
LAYOUTS = {
    "spatial": "spatial",
    "channels_last": "channels_last",
    "channels_first": "channels_first",
    "stored_first": "channels_first",
    "fortran": "spatial",
    "reversed": "spatial",
}
# The type of the input, and that of the result.
TYPES = {
    "float32": ("float32", "float32"),
    "float16": ("float16", "float16"),
    "uint8_to_float32": ("uint8", "float32"),
    "uint16_to_float32": ("uint16", "float32"),
    "uint8": ("uint8", "uint8"),
    "uint16": ("uint16", "uint16"),
    "quantize": ("uint8", "uint8"),
}
_MODES = ("zeros", "edge", "reflect", "symmetric", "wrap")
_MIXTURES = 2


@dataclass(frozen=True, kw_only=True)
class Spelling:
    """One way to ask for a problem."""

    layout: str = "spatial"
    mode: str = "default"  # "zeros" for a convolution, and "ignore" for a pool
    types: str = "float32"
    added_axis: str = "none"

    @property
    def name(self) -> str:
        """What differs from the base, such as "fortran+wrap"."""
        base = asdict(Spelling())
        return "+".join(word for key, word in asdict(self).items() if word != base[key]) or "base"

    def padding_mode(self, problem: Problem) -> str:
        if self.mode == "default":
            return "ignore" if problem.is_pool else "zeros"
        return self.mode


@dataclass(frozen=True)
class Traffic:
    """The bytes that a call reads and writes, if it touches each once."""

    read: int
    written: int

    @property
    def traffic(self) -> tuple[int, int]:
        """The same in float32 elements, as the yardstick counts."""
        return self.read // 4, self.written // 4


def traffic(problem: Problem, spelling: Spelling) -> Traffic:
    source, result = (np.dtype(name).itemsize for name in TYPES[spelling.types])
    x, y = math.prod(problem.x_shape), math.prod(problem.y_shape)
    if problem.direction == "forward":
        return Traffic(x * source, y * result)
    return Traffic((y + x * (problem.group in ("max", "min"))) * source, x * result)


def spellings(problem: Problem) -> list[Spelling]:
    """The base, each spelling that differs from it in one thing, and some random mixtures."""
    choices = _choices(problem)
    found = [Spelling()]
    found += [Spelling(**{key: word}) for key, words in choices.items() for word in words[1:]]
    rng, count = np.random.default_rng(zlib.crc32(problem.label.encode())), len(found) + _MIXTURES
    while len(found) < count:
        mixture = Spelling(**{key: str(rng.choice(words)) for key, words in choices.items()})
        # Beside a batch and channels there are at most three axes, and "between" needs two.
        if LAYOUTS[mixture.layout] != "spatial" and len(problem.size) != 2:
            mixture = replace(mixture, added_axis="none")
        if mixture not in found:
            found.append(mixture)
    return found


def named(problem: Problem, name: str) -> Spelling:
    """The spelling of that `name`, which may be a mixture that the suite does not draw."""
    keys = {word: key for key, words in _choices(problem).items() for word in words}
    words = [word for word in name.split("+") if word != "base"]
    if unknown := [word for word in words if word not in keys]:
        raise ValueError(f"{problem.label} has no spelling {unknown[0]!r}: try {', '.join(keys)}")
    return Spelling(**{keys[word]: word for word in words})


def _choices(problem: Problem) -> dict[str, list[str]]:
    """The values that each field of a spelling can take for a problem, the base's first."""
    has_channels, has_two_axes = problem.channels > 1, sum(n > 1 for n in problem.x_shape) > 1
    types = ["float32", "float16"]
    if problem.direction == "forward":
        types += ["uint8", "quantize"]
        keeps_integers = problem.group in ("max", "min")
        types += ["uint16"] if keeps_integers else ["uint8_to_float32", "uint16_to_float32"]
    layouts = ["spatial", "channels_last", "channels_first"]
    return {
        "layout": layouts
        + ["fortran"] * has_two_axes
        + ["stored_first", "reversed"] * has_channels,
        "mode": ["default", *(_MODES if problem.is_pool else _MODES[1:])],
        "types": types,
        "added_axis": ["none", "axis_in_front", "axis_behind"] + ["axis_between"] * has_two_axes,
    }
