"""The rules of pooling on which systems disagree, and each system's choice."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tilewright.operations.elements import FLOAT32, lowest


class Convention(NamedTuple):
    """One system's defaults for the keywords of `pool` that have these names."""

    divisor: str = "valid"
    l2: str = "sum"
    drop_last: str = "ceil"
    nan: str = "propagate"
    empty: float | str | None = None  # the max of an empty window; a sum gives 0
    initial: float | str | None = None
    # Whether rounding up may give a first window that is larger than the padded input.
    allows_oversize: bool = True
    rounding: str = "half_even"

    def mirrored(self) -> Convention:
        """The same rules for a min: what a max has at the low end, it has at the high end."""
        return self._replace(empty=_opposite(self.empty), initial=_opposite(self.initial))


def _opposite(value: float | str | None) -> float | str | None:
    if isinstance(value, str):
        return {"lowest": "highest"}[value]
    return value and -value


CONVENTIONS: Mapping[str, Convention] = {
    "armnn": Convention(
        l2="mean",
        drop_last="always",
        nan="skip",
        empty=0,
        initial=lowest(FLOAT32),  # for every type, so a float16 result overflows to -inf
        allows_oversize=False,
        rounding="armnn",
    ),
    "mps": Convention(divisor="kernel", drop_last="never", nan="skip", empty=0),
    "onednn": Convention(drop_last="never", nan="skip", empty="lowest", initial="lowest"),
    "onnx": Convention(nan="skip"),
    "pytorch": Convention(divisor="padded", l2="rescaled"),
}

CHOICES: Mapping[str, tuple[str, ...]] = {
    "divisor": ("valid", "padded", "kernel"),
    "l2": ("sum", "mean", "rescaled"),
    "drop_last": ("ceil", "always", "never"),
    "nan": ("propagate", "skip"),
}
