"""The files on the command line, as arrays for a model's inputs."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from tilewright.cli.images import read_image
from tilewright.cli.options import path as as_path
from tilewright.errors import ArgumentError, FormatError
from tilewright.graph.structure import Input, Steps
from tilewright.operations.elements import is_bfloat16
from tilewright.operations.intake import Array

# The files of one run, by input. One that is given without a name is under None.
Files: TypeAlias = Mapping[str | None, Path]

_NPY, _NPZ = b"\x93NUMPY", b"PK\x03\x04"
_SAVED_BFLOAT16 = np.dtype("V2")  # np.save records only the size of its elements


class Sample(NamedTuple):
    arrays: dict[str, Array]
    notes: dict[str, str]  # on how each input that is an image was prepared


def group_files(words: Sequence[str], inputs: Mapping[str, Input]) -> list[Files]:
    """A run for each plain path, or one run for all that are written NAME=PATH."""
    pairs = [_named(word, inputs) for word in words]
    for _, path in pairs:
        path.stat()  # so that a missing file is found before the work
        if not path.is_file():
            raise ArgumentError(f"{str(path)!r} is not a file")
    names = [name for name, _ in pairs]
    if len(inputs) == 1 or set(names) == {None}:
        return [{None: path} for _, path in pairs]
    if None in names or len(set(names)) < len(names):
        raise ArgumentError(f"give each of the inputs {list(inputs)} once, as NAME=FILE")
    return [dict(pairs)]


def read_sample(
    files: Files, inputs: Mapping[str, Input], options: Namespace, quantization: Mapping[str, Steps]
) -> Sample:
    sample = Sample({}, {})
    for name, path in files.items():
        stored = _stored(path)
        if isinstance(stored, dict) and name is None and (len(stored), len(inputs)) != (1, 1):
            sample.arrays.update(stored)
            continue
        if name is None and len(inputs) != 1:
            raise ArgumentError(
                f"the model takes {list(inputs)}: give each as NAME=FILE, or all in a .npz file"
            )
        name = next(iter(inputs)) if name is None else name
        if stored is None:
            image, note = read_image(path, inputs[name], options, quantization.get(name))
            stored = image if inputs[name].shape else image[None]
            sample.notes[name] = note
        sample.arrays[name] = _sole(stored, path) if isinstance(stored, dict) else stored
    for name in sample.arrays.keys() & inputs.keys():
        if sample.arrays[name].dtype == _SAVED_BFLOAT16 and is_bfloat16(inputs[name].dtype):
            sample.arrays[name] = sample.arrays[name].view(inputs[name].dtype)
        if sample.arrays[name].ndim + 1 == len(inputs[name].shape or ()):  # it lacks the batch
            sample.arrays[name] = sample.arrays[name][None]
    return sample


def _named(word: str, inputs: Mapping[str, Input]) -> tuple[str | None, Path]:
    name = max((name for name in inputs if word.startswith(f"{name}=")), key=len, default=None)
    return name, as_path(word if name is None else word[len(name) + 1 :])


def _stored(path: Path) -> Array | dict[str, Array] | None:
    """What a NumPy file holds, whatever its name, or None for any other file."""
    with path.open("rb") as file:
        start = file.read(len(_NPY))
    try:
        if start == _NPY:  # mapped, so that a header that lies about the size allocates nothing
            return np.asarray(np.load(path, mmap_mode="r"))
        if start.startswith(_NPZ):
            with path.open("rb") as file, np.load(file) as archive:
                return {name: np.asarray(archive[name]) for name in archive.files}
    except Exception as error:  # NumPy, zipfile and zlib raise a dozen kinds for a damaged file
        message = f"{str(path)!r} is truncated, damaged, or not an array of numbers: {error}"
        raise FormatError(message) from None
    return None


def _sole(arrays: Mapping[str, Array], path: Path) -> Array:
    if len(arrays) != 1:
        raise ArgumentError(f"{str(path)!r} is given for one input, but holds {list(arrays)}")
    return next(iter(arrays.values()))
