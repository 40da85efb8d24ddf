"""Damages models' files, and checks that nothing worse than an error of ours comes of it."""

from unittest import mock

import tilewright as tw
from tests.support.graphs import DEFINITIONS
from tilewright.graph import limits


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


def load_and_run(source, x, engine=DEFINITIONS):
    """Gives "refused" if it does not load, "failed" if it does not run, or else "ran".

    The machine seems small, so that what is too large does not depend on where the tests run.
    """
    with mock.patch.object(limits, "_installed_bytes", lambda: 16 << 20):
        try:
            model = tw.load_model(source, engine)
        except (tw.FormatError, tw.UnsupportedError):
            return "refused"
        try:
            model.run(x)
        except tw.Error:
            return "failed"
    return "ran"
