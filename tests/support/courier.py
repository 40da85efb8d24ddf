"""Carries calls to another Python, and their results back. It needs only NumPy.

One version of NumPy cannot always unpickle another's arrays, so they travel in the .npy format.
"""

import importlib
import io
import pickle
import sys
from pathlib import Path

import numpy as np


class _Packer(pickle.Pickler):
    def persistent_id(self, value):
        if not isinstance(value, np.ndarray | np.generic):
            return None
        np.save(stream := io.BytesIO(), value)
        return stream.getvalue()


class _Unpacker(pickle.Unpickler):
    def persistent_load(self, data):
        return np.load(io.BytesIO(data))[()]


def write(path, value):
    with Path(path).open("wb") as file:
        _Packer(file).dump(value)


def read(path):
    with Path(path).open("rb") as file:
        return _Unpacker(file).load()


def serve(library_name, path):
    """Replace the calls in a file by their results. Each is given the library first."""
    library = importlib.import_module(library_name)
    function, calls = read(path)
    write(path, [function(library, *arguments) for arguments in calls])


if __name__ == "__main__":
    serve(*sys.argv[1:])
