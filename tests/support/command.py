"""Runs the `tilewright` command in this process."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from tilewright.cli import main
from tilewright.graph import Graph, Model, layers


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def tilewright(*words):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            status = main(list(map(str, words)))
        except SystemExit as exit_:
            status = exit_.code
    return Outcome(status, out.getvalue(), err.getvalue())


def text_of(*words):
    status, out, err = tilewright(*words)
    assert (status, err) == (0, "")
    return out


def facts_of(*words):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(text_of(*words, "--json"), parse_constant=refuse)


def error_of(*words, status=1):
    """The one line of a command that must fail."""
    outcome = tilewright(*words)
    assert (outcome.status, outcome.out) == (status, "")
    (line,) = outcome.err.splitlines()
    assert line.startswith("tilewright: error: ")
    return line


def save_echo(path, dtype="float32", **shapes):
    """Save a model that gives each of its inputs back, and so shows what the command fed it."""
    graph = Graph()
    for name, shape in shapes.items():
        graph.output(graph.input(name, shape, dtype))
    Model(graph).save(path)
    return path


def save_detector(path):
    """Save a model with open sizes that halves an image and doubles it, so takes only even ones."""
    graph = Graph()
    x = graph.input("x", ("batch", 3, "height", "width"))
    doubled = graph.add(
        layers.Resize("nearest", scales=(1, 1, 2, 2)), graph.add(layers.Pool("max", 2), x)
    )
    graph.output(graph.add(layers.Arithmetic("add"), x, doubled), "y")
    Model(graph).save(path)
    return path
