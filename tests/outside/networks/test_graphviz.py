"""Graphviz reads the drawings, and shows names as they are written."""

import subprocess
from xml.etree import ElementTree

from tests.support.outside import require_program
from tilewright.graph import Graph, Model, layers


def test_names_stay_text():
    names = ['a"]; b -> c [label="', "back\\", r"\N \l \G", "<b>&amp;</b>", "{é|ü}"]
    graph = Graph()
    x = graph.input(names[0], (2, 3))
    for name in [*names[1:], "new\nline\0", "long" * 9000]:
        x = graph.add(layers.Activation("tanh"), x, name=name)
    graph.output(x, "y")

    command = [require_program("dot"), "-Tsvg"]
    text = Model(graph).to_dot().encode()
    drawn = subprocess.run(command, input=text, capture_output=True, check=True)

    svg = ElementTree.fromstring(drawn.stdout)
    assert {*names, r"'new\nline\x00'"} <= {line.text for line in svg.findall(".//{*}text")}
    assert len(svg.findall(".//{*}g[@class='node']")) == 8
    assert len(svg.findall(".//{*}g[@class='edge']")) == 7
