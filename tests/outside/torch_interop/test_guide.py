"""The tables of the guide for newcomers: where both cells are calls, they agree."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as tw
from tests.support.manual import table_in
from tests.support.outside import require_module
from tilewright.cpu.engine import CpuEngine

torch = require_module("torch")
signal, ndimage = map(require_module, ("scipy.signal", "scipy.ndimage"))


def calls(corner, page="coming-from"):
    for theirs, row in table_in(f"docs/{page}.md", corner).items():
        (ours,) = row.values()
        if theirs.startswith("`") and ours.startswith("`tw."):
            yield theirs.split("`")[1], ours.split("`")[1]


def functions(**keywords):
    """They run as their definitions, since what is in question is the meaning of the calls."""
    engine = CpuEngine()
    engine.target = None
    lower = (name for name in tw.__all__ if name.islower() and callable(getattr(tw, name)))
    return SimpleNamespace(**{n: partial(getattr(tw, n), engine=engine, **keywords) for n in lower})


@pytest.mark.parametrize(("theirs", "ours"), list(calls("`torch.nn.functional` or `torch`")))
def test_pytorch(theirs, ours):
    shapes = {"x": (2, 4, 9, 8), "w": (4, 4, 3, 3), "dy": (2, 4, 7, 6)}
    shapes |= dict.fromkeys(("b", "m", "v", "weight", "bias"), (4,))
    if theirs.startswith(("layer_norm", "rms_norm")):
        shapes |= {"weight": (8,), "bias": (8,)}
    if "attention" in theirs:
        shapes |= {"q": (2, 4, 5, 8), "k": (2, 4, 9, 8), "v": (2, 4, 9, 3), "mask": (5, 9)}
    if theirs.startswith("pad"):
        shapes["x"] = (2, 4, 9)
    if theirs.startswith("linear"):
        shapes["w"] = (4, 8)
    names = {name: torch.rand(shape, dtype=torch.float64) for name, shape in shapes.items()}

    actual = eval(ours, {"tw": functions(), **names})

    expected = eval(theirs, {**vars(torch), **vars(torch.nn.functional), **names})
    np.testing.assert_allclose(actual, expected[::-1] if "var_mean" in theirs else expected)


@pytest.mark.parametrize(("theirs", "ours"), list(calls("`scipy`", "imaging")))
def test_scipy(theirs, ours, rng):
    names = {"x": rng.random((9, 8)), "w": rng.random((3, 5)), "np": np}

    actual = eval(ours, {"tw": functions(layout="spatial"), **names})

    np.testing.assert_allclose(
        actual, eval(theirs, {"signal": signal, "ndimage": ndimage, **names})
    )
