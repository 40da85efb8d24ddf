"""Options that several commands share, and the forms of their values."""

from __future__ import annotations

import math
import re
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

from tilewright.operations.parameters import show
from tilewright.operations.specs import Shape

SHAPE = re.compile(r"\d{1,18}([x,]\d{1,18})*")


def add_engine(parser: ArgumentParser) -> None:
    parser.add_argument("--engine", default="cpu", help="where to run (default: cpu)")
    parser.add_argument(
        "--threads", type=count, metavar="N", help="the most threads to use (default: every core)"
    )


def add_shapes(parser: ArgumentParser, otherwise: str = "a batch of 1, and 224 elsewhere") -> None:
    parser.add_argument(
        "--shape",
        type=_named_shape,
        action="append",
        default=[],
        metavar="[NAME=]SHAPE",
        help=f"of an input with open sizes, such as 1x3x224x224 (default: {otherwise})",
    )


def as_sizes(text: str) -> Shape:
    """The sizes in a text that matches `SHAPE`."""
    return tuple(map(int, re.split("[x,]", text)))


def path(text: str) -> Path:
    """A path with `~` expanded, which a shell leaves alone after an `=`."""
    return Path(text).expanduser() if text.startswith("~/") else Path(text)


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"{show(text)} is not a whole number above 0")
    return int(text)


def numbers(text: str) -> tuple[float, ...]:
    try:
        values = tuple(map(float, text.split(",")))
    except ValueError:
        values = (math.nan,)
    if not all(map(math.isfinite, values)):
        raise ArgumentTypeError(f"{show(text)} is not a number, or numbers between commas")
    return values


def _named_shape(text: str) -> tuple[str, Shape]:
    name, _, sizes = text.rpartition("=")
    if not SHAPE.fullmatch(sizes):
        raise ArgumentTypeError(f"{show(sizes)} is not a shape such as 1x3x224x224")
    return name, as_sizes(sizes)
