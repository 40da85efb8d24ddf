"""A model's outputs: summed up, ranked as classes, and saved."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.cli.answers import Answer, shape_text
from tilewright.cli.labels import labels_for
from tilewright.errors import ArgumentError, ShapeError
from tilewright.graph.report import printable, table
from tilewright.graph.saving import replacing
from tilewright.graph.structure import Steps
from tilewright.operations.elements import is_bfloat16, is_float, is_half
from tilewright.operations.intake import Array

Outputs = Mapping[str, Array]


def describe(
    outputs: Outputs, top: int, labels: list[str] | None, quantization: Mapping[str, Steps]
) -> Answer:
    """Quantised outputs are summed up and ranked as the real numbers that they stand for."""
    types = {name: y.dtype.name for name, y in outputs.items()}
    outputs = {name: _real(y, quantization.get(name)) for name, y in outputs.items()}
    names = {name: labels_for(_classes(y), labels or []) for name, y in outputs.items()}
    if labels is not None and not any(names.values()):
        counts = " or ".join(str(_classes(y)) for y in outputs.values() if _classes(y))
        raise ArgumentError(
            f"there are {sum(map(bool, labels))} labels, but the model has {counts or 'no'} classes"
        )
    lines, facts = [], {}
    for name, y in outputs.items():
        facts[name] = found = _summary(y, types[name])
        spread = ", ".join(f"{key} {found[key]:.6g}" for key in ("min", "mean", "max"))
        kind = f"quantised {types[name]}" if name in quantization else types[name]
        lines.append(f"  {printable(name)}: {kind} {shape_text(y.shape)}, {spread}")
        if _classes(y):
            found["top"] = [_ranked(row, top, names[name]) for row in y.reshape(-1, _classes(y))]
            lines.append(_ranking_text(found["top"]))
    return Answer("\n".join(lines), facts)


def save(runs: Sequence[Outputs], path: Path) -> None:
    """Write the outputs to a file. Those of several runs are joined along their first axis."""
    arrays = {name: _joined(name, [outputs[name] for outputs in runs]) for name in runs[0]}
    with replacing(path) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, next(iter(arrays.values())))
            return
        with zipfile.ZipFile(file, "w") as archive:  # savez takes no array that is named "file"
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, array)


def _joined(name: str, arrays: Sequence[Array]) -> Array:
    if len(shapes := {array.shape[1:] for array in arrays}) > 1:
        raise ShapeError(f"cannot save {name!r} in one array: its shapes end in {sorted(shapes)}")
    joined = arrays[0] if len(arrays) == 1 else np.concatenate(list(map(np.atleast_1d, arrays)))
    # NumPy's files have no bfloat16, and a float32 holds each one exactly.
    return joined.astype(np.float32) if is_bfloat16(joined.dtype) else joined


def _real(y: Array, steps: Steps | None) -> Array:
    return y if steps is None else (y.astype(np.float64) - steps.zero_point) * steps.scale


def _classes(y: Array) -> int:
    """The number of classes if the output is rows of scores, and otherwise 0."""
    long_axes = [size for size in y.shape[1:] or y.shape if size != 1]
    return long_axes[0] if is_float(y.dtype) and y.size and len(long_axes) == 1 else 0


def _summary(y: Array, dtype: str) -> dict[str, Any]:
    values = y if y.size else np.array(math.nan)
    with np.errstate(all="ignore"):
        low, mean, high = values.min(), values.mean(dtype=np.float64), values.max()
    spread = {"min": low.item(), "mean": mean.item(), "max": high.item()}
    return {"shape": y.shape, "dtype": dtype, **spread}


def _ranked(row: Array, top: int, labels: Sequence[str] | None) -> list[dict[str, Any]]:
    scores, shares = row.astype(np.float64), _probabilities(row)
    return [
        {
            "class": int(index),
            "label": labels[index] if labels else None,
            "score": scores[index].item(),
            "probability": None if shares is None else shares[index].item(),
        }
        for index in np.argsort(-scores, kind="stable")[:top]
    ]


def _probabilities(row: Array) -> Array | None:
    """A row of scores as probabilities, or None if they lie in [0, 1] but do not sum to 1.

    Such scores are a sigmoid's, or else small logits.
    """
    scores = row.astype(np.float64)
    with np.errstate(all="ignore"):
        if scores.min() >= 0 and scores.max() <= 1:
            slack = 1e-2 if is_half(row.dtype) else 1e-3
            return scores if math.isclose(scores.sum(), 1, abs_tol=slack) else None
        powers = np.exp(scores - scores.max())
        return np.asarray(powers / powers.sum())


def _ranking_text(rankings: Sequence[Sequence[Mapping[str, Any]]]) -> str:
    rows = []
    for number, ranking in enumerate(rankings):
        for place, entry in enumerate(ranking):
            item = f"  [{number}]" if len(rankings) > 1 and not place else "  "
            probability, label = entry["probability"], printable(entry["label"] or "")
            share = f"{entry['score']:6.4f}" if probability is None else f"{probability:6.1%}"
            rows.append((item, share, f"class {entry['class']}", label))
    return table(rows)
