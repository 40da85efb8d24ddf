"""Damages models' files, and checks that nothing worse than an error of ours comes of it."""

import copy
import json
import struct
import zlib
from unittest import mock

import tilewright as tw
from tests.support.graphs import DEFINITIONS
from tilewright.graph import limits

HEADER = struct.Struct("<8sIQQI")
ODD_VALUES = (
    *(None, True, -1, 0, 1, 2, 3, 1 << 31, 1 << 62, 1 << 70, 0.5, -1e300, float("nan")),
    *("", "same", "image", "conv", "float16", "Pool", "Layer", "Dense", "Range"),
    *([], [0], [-1, 1 << 40], [[1, 2]], ["image"], {}, {"axis": "image"}),
)


def damaged_copies(whole, rng, count):
    """Each differs from the original by a few bytes that are changed, dropped or repeated."""
    while count:
        data, start = bytearray(whole), rng.integers(len(whole))
        run = slice(start, start + rng.choice([1, 1, 1, 2, 9]))
        choices = (rng.bytes(len(data[run])), bytes([data[start] ^ 1]), b"", 2 * data[run], b"\xff")
        data[run] = choices[rng.integers(len(choices))]
        if data != whole:
            count -= 1
            yield bytes(data)


def places_in(value):
    """Each (container, key) within JSON data."""
    keys = range(len(value)) if isinstance(value, list) else value if type(value) is dict else ()
    for key in keys:
        yield value, key
        yield from places_in(value[key])


def change_a_value(rng, data):
    """Drop one value somewhere in JSON data, or put an odd one in its place."""
    places = list(places_in(data))
    container, key = places[rng.integers(len(places))]
    if rng.random() < 0.1:
        del container[key]
    else:
        container[key] = copy.deepcopy(ODD_VALUES[rng.integers(len(ODD_VALUES))])


def redescribed(whole, change):
    """A saved model with its description changed, under a checksum that matches."""
    magic, version, length, _, _ = HEADER.unpack_from(whole)
    description, data = json.loads(whole[HEADER.size :][:length]), whole[HEADER.size + length :]
    change(description)
    text = json.dumps(description).encode()
    return HEADER.pack(magic, version, len(text), len(data), zlib.crc32(text + data)) + text + data


def load_and_run(source, x, engine=DEFINITIONS):
    """Gives "refused" if it does not load, "failed" if it does not run, or else "ran".

    The machine seems small, so that what is too large does not depend on where the tests run.
    """
    with mock.patch.object(limits, "installed_bytes", lambda: 16 << 20):
        try:
            model = tw.load_model(source, engine)
        except (tw.FormatError, tw.UnsupportedError):
            return "refused"
        try:
            model.run(x)
        except tw.Error:
            return "failed"
    return "ran"
