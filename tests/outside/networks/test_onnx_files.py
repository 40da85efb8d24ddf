"""ONNX files as tools write them, and those that must be refused."""

import os

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import relative_error
from tests.support.fuzzing import damaged_copies, load_and_run
from tests.support.networks import onnxruntime_outputs
from tests.support.onnx_files import NETWORK, X, parsed, with_an_odd_node
from tests.support.outside import require_module
from tests.support.processes import run_script

onnx = require_module("onnx")
backend = require_module("tilewright.interop.onnx_backend")


def with_external_weights(folder, location, **entries):
    """y = x + w, where w is two floats in another file."""
    model = parsed("y = Add (x, w)", "float[2] x")
    tensor = model.graph.initializer.add(name="w", dims=[2])
    tensor.data_type, tensor.data_location = tensor.FLOAT, tensor.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    return path


@pytest.fixture
def folder(tmp_path):
    """It has weights within it, and others beside it."""
    (tmp_path / "model/sub").mkdir(parents=True)
    (tmp_path / "model-2").mkdir()
    for name in ("model/sub/w.bin", "model-2/w.bin", "secret.bin"):
        np.float32([1, 2, 3]).tofile(tmp_path / name)
    return tmp_path / "model"


def test_weights_in_constant_nodes_and_shape_arithmetic():
    model, x = parsed(NETWORK), np.concatenate([X, -X, X / 2])

    y = tw.load_model(model).run(x)["y"]

    assert relative_error(y, onnxruntime_outputs(model, {"x": x})["y"]) < 1e-5


def test_reading_leaves_the_onnx_package_unloaded_and_usable(folder):
    run_script(f"""
        import sys
        import tilewright as tw
        path = {str(with_external_weights(folder, "sub/w.bin", length=8))!r}
        tw.load_model(path)
        assert "onnx" not in sys.modules
        import onnx
        onnx.checker.check_tensor((model := onnx.load(path)).graph.initializer[0])
        assert tw.load_model(model).run([1, 1])["y"].tolist() == [2, 3]
    """)


def test_nodes_may_come_in_any_order():
    model = parsed("y = Neg (a)  a = Relu (x)")

    np.testing.assert_array_equal(tw.load_model(model).run(X)["y"], -X.clip(0))


def test_one_error_lists_everything_unsupported():
    model = parsed("""
        a = ImageDecoder (x)  b = ImageDecoder (a)  c = Relu (b)  d = acme.Magic (c)
        e = Relu <novelty = 1> (d)  y = Cast <to = 8> (e)
    """)

    with pytest.raises(tw.UnsupportedError) as caught:
        tw.load_model(model)

    assert str(caught.value).endswith(
        "Cast with type STRING, ImageDecoder (2 times), Relu with attribute novelty, acme.Magic"
    )
    assert not backend.is_compatible(model)


def test_operators_that_may_mean_something_else_are_refused():
    with pytest.raises(tw.UnsupportedError, match="Add with opset 999"):
        tw.load_model(parsed("y = Add (x, x)", opset=999))
    with pytest.raises(tw.UnsupportedError, match="Add with attribute broadcast"):
        tw.load_model(parsed("y = Add <broadcast = 1> (x, x)", opset=7))


def test_a_model_is_loaded_with_an_algorithm():
    source = parsed(NETWORK)

    for model in (
        tw.load_model(source, algorithm="reference"),
        backend.prepare(source, algorithm="reference").model,
    ):
        timed = model.profile(X, repeats=1).layers
        assert {t.runs_on for t in timed if t.layer.startswith(("Conv", "_Stacked"))} == {
            "reference"
        }


def test_external_data_is_read_from_its_offset(folder):
    path = with_external_weights(folder, "sub/w.bin", offset=4, length=8)

    assert tw.load_model(path).run([10, 10])["y"].tolist() == [12, 13]


def test_a_download_caches_links_are_followed(folder):
    blobs = folder.with_name("model-2")
    (folder / "model.onnx").symlink_to(with_external_weights(blobs, "weights"))
    (folder / "weights").symlink_to(blobs / "w.bin")

    assert tw.load_model(folder / "model.onnx").run([10, 10])["y"].tolist() == [11, 12]


@pytest.mark.parametrize(
    "location",
    ["../secret.bin", "sub/../../secret.bin", "../model-2/w.bin", "link", "up/secret.bin", "{}"],
)
def test_external_data_outside_the_folder_is_refused(location, folder):
    (folder / "link").symlink_to(folder.parent / "secret.bin")
    (folder / "up").symlink_to(folder.parent)
    path = with_external_weights(folder, location.format(folder.parent / "secret.bin"))

    with pytest.raises(tw.FormatError, match="outside the model's folder"):
        tw.load_model(path)


@pytest.mark.parametrize(
    ("location", "entries", "message"),
    [
        ("absent.bin", {}, "missing"),
        ("sub", {}, "not a file"),
        ("pipe", {}, "not a file"),
        ("loop", {}, "missing"),
        ("long" * 999, {}, "missing"),
        ("sub/w.bin", {"offset": 8}, "needs 8 bytes"),
        ("sub/w.bin", {"offset": -4}, "needs 8 bytes"),
        ("sub/w.bin", {"length": 1 << 60}, "needs 8 bytes"),
        ("sub/w.bin", {"offset": "soon"}, "soon"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_external_data_that_cannot_be_read_is_refused(location, entries, message, folder):
    os.mkfifo(folder / "pipe")
    (folder / "loop").symlink_to("loop")

    with pytest.raises(tw.FormatError, match=message):
        tw.load_model(with_external_weights(folder, location, **entries))


def test_a_model_in_memory_reads_no_files(folder, monkeypatch):
    monkeypatch.chdir(folder)

    with pytest.raises(tw.FormatError, match="load it by its path"):
        tw.load_model(with_external_weights(folder, "sub/w.bin").read_bytes())


HUGE = "size = Constant <value_ints = [1000000, 1000000]> ()"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add (x, y)", "cycle"),
        ("a = Relu (b)  b = Relu (a)  y = Add (x, b)", "cycle"),
        ("y = Relu (nowhere)", "'nowhere', which nothing defines"),
        ("a = Relu (x)", "returns 'y', which nothing defines"),
        ("y = Relu (x)  y = Neg (x)", "defined twice"),
        ("y = Conv (x)", "Conv node 'y' is invalid"),
        ("y = MaxPool <kernel_shape = [9, 9]> (x)", "window"),
        ("y = Constant <value = float[3] {1, 2}> ()", "does not fit its shape"),
        ("y = Constant <value = float[1000000, 1000000] {1}> ()", "GiB"),
        (f"{HUGE}  y = ConstantOfShape (size)", "GiB"),
        ("y = MaxPool <kernel_shape = [1, 1], pads = [0, 0, 200000, 900000]> (x)", "GiB"),
        ("y = Upsample <scales = [1.0, 1.0, 1e12, 1.0]> (x)", "GiB"),
    ],
)
def test_a_cyclic_or_absurd_model_is_refused(body, message):
    with pytest.raises(tw.FormatError, match=message):
        tw.load_model(parsed(body, "float[1, 2, 6, 6] x", opset=9 if "Upsample" in body else 17))


def test_too_many_nodes_are_refused():
    model = parsed("y = Relu (x)")
    model.graph.node.extend([model.graph.node[0]] * 100_000)

    with pytest.raises(tw.FormatError, match="100,001 nodes"):
        tw.load_model(model)


def test_a_file_over_the_limit_of_its_format_is_not_read(tmp_path):
    with (tmp_path / "huge.onnx").open("wb") as file:
        file.truncate(1 << 31)

    with pytest.raises(tw.FormatError, match="under 2 GiB"):
        tw.load_model(tmp_path / "huge.onnx")


def test_every_truncation_is_refused():
    model = parsed(NETWORK)
    del model.opset_import[1:]
    whole = model.SerializeToString()
    for length in range(len(whole)):
        with pytest.raises(tw.FormatError, match="truncated"):
            tw.load_model(whole[:length])


def test_damaged_bytes_run_or_are_refused(rng):
    copies = damaged_copies(parsed(NETWORK).SerializeToString(), rng, 1000)

    assert {load_and_run(data, X) for data in copies} == {"refused", "failed", "ran"}


def test_odd_attributes_inputs_and_operators_run_or_are_refused(rng):
    outcomes = {load_and_run(with_an_odd_node(rng), X) for _ in range(300)}

    assert outcomes == {"refused", "failed", "ran"}


def test_the_backend_runs_a_node_and_knows_its_devices():
    node = onnx.helper.make_node("Sub", ["a", "b"], ["difference"])

    outputs = backend.run_node(node, [np.float32([5]), np.float32([2])])

    assert outputs["difference"].tolist() == outputs[0].tolist() == [3]
    assert backend.supports_device("CPU")
    assert not backend.supports_device("abacus")
