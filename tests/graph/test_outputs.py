"""What applications ask of a model: its metadata, its outputs' types, and only some outputs."""

import copy
import json
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright.graph import Graph, Model, layers

X = np.float32([[1, -2, 3]])
METADATA = {"labels": "猫\ndog", "": ""}


def two_heads(shape=("batch", 3), weights=np.ones((3, 2), "f4")):  # noqa: B008
    graph = Graph(metadata=METADATA)
    x = graph.add(layers.MatMul(), graph.input("x", shape), weights)
    graph.output(x, "sums")
    graph.output(graph.add(layers.Cast("int16"), x), "whole")
    graph.output(graph.add(layers.Gather(), x, graph.input("row", (), "int64")), "chosen")
    return Model(graph)


def test_metadata_is_saved_and_pickled_and_cannot_be_changed(tmp_path):
    (model := two_heads()).save(path := tmp_path / "model.twm")

    for each in (model, tw.load_model(path), pickle.loads(pickle.dumps(model))):
        assert each.metadata == METADATA
    with pytest.raises(TypeError):
        model.metadata["labels"] = ""
    with pytest.raises(tw.ArgumentError, match="from text to text"):
        Graph(metadata={"size": 1})


def test_a_file_of_version_1_has_no_metadata_and_its_outputs_are_inferred():
    model = tw.load_model(Path(__file__).with_name("saved_version_1.twm"))

    assert model.metadata == {}
    assert model.outputs["best"] == ((None, None), "uint8")


def test_outputs_are_a_tuple_of_names():
    outputs, names = two_heads().outputs, ("sums", "whole", "chosen")

    assert (outputs, hash(outputs), repr(outputs)) == (names, hash(names), repr(names))
    assert (outputs[-1], outputs[:2], list(outputs)) == ("chosen", names[:2], list(names))
    assert json.dumps(outputs) == json.dumps(names)
    for each in (copy.deepcopy(outputs), pickle.loads(pickle.dumps(outputs))):
        assert (each, each["whole"]) == (names, outputs["whole"])


@pytest.mark.parametrize(
    ("given", "shape", "dtype"),
    [((4, 3), (4, 2), "int16"), (("batch", 3), (None, None), "int16"), (None, None, None)],
)
def test_an_output_has_what_can_be_known_of_its_shape_and_type(given, shape, dtype):
    assert dict(two_heads(given).outputs.items())["whole"] == (shape, dtype)


def test_only_what_the_chosen_outputs_need_is_computed():
    model, inputs = two_heads(), {"x": X, "row": 7}  # there is no such row

    outputs = model.run(inputs, outputs=["whole", "sums"])

    assert list(outputs) == ["whole", "sums"]
    np.testing.assert_equal(outputs, {"whole": [[2, 2]], "sums": [[2, 2]]})
    with pytest.raises(tw.ShapeError, match="Gather"):
        model.run(inputs)


def test_choices_of_outputs_share_the_packed_weights():
    weights = np.ones((1024, 1024), "f4")
    model, inputs = two_heads((8, 1024), weights), {"x": weights[:8], "row": 0}
    model.run(inputs)

    tracemalloc.start()
    try:
        model.run(inputs, outputs=["sums"])
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert held < weights.nbytes / 2


@pytest.mark.parametrize("outputs", ["sums", [], ["sums", "absent"], [["sums"]], 3])
def test_outputs_must_be_a_list_of_the_models_names(outputs):
    with pytest.raises(tw.ArgumentError, match=r"some of \['sums', 'whole', 'chosen'\]"):
        two_heads().run({"x": X, "row": 0}, outputs=outputs)
