"""The command on ONNX files whose weights lie beside them."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.command import error_of, text_of
from tests.support.onnx_files import parsed
from tests.support.outside import require_module

onnx = require_module("onnx")


@pytest.mark.parametrize("is_attribute", [False, True])
def test_a_models_weights_are_not_written_over(is_attribute, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parsed("w = Constant <value = float[1] {0}> () y = Add (x, w)", "float[4] x")
    weights = onnx.numpy_helper.from_array(np.float32([1, 2, 3, 4]), "w")
    if is_attribute:
        model.graph.node[0].attribute[0].t.CopyFrom(weights)
    else:
        del model.graph.node[0]
        model.graph.initializer.append(weights)
    Path("net").mkdir()
    external = {"location": "w.npy", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, "net/m.onnx", save_as_external_data=True, **external)
    Path("link.dot").symlink_to("net/w.npy")
    np.save("w.npy", np.zeros(4, np.float32))
    np.save("x.npy", np.ones(4, np.float32))

    for line in (
        "export net/m.onnx net/w.npy --format dot",
        "export net/m.onnx net/w.npy --format twm",
        "export net/m.onnx link.dot",
        "run net/m.onnx x.npy -o net/w.npy",
    ):
        assert "will not write over" in error_of(*line.split())
    text_of("run", "net/m.onnx", "x.npy", "-o", "w.npy")  # another file of the same name

    assert np.load("w.npy").tolist() == [2, 3, 4, 5]
