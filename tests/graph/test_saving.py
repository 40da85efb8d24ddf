"""Saved models: old files load for good, bad ones are refused, and no file is half written."""

import dataclasses
import json
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.support.fuzzing import HEADER, change_a_value, damaged_copies, load_and_run, redescribed
from tests.support.graphs import DEFINITIONS, interpret, random_graph
from tests.support.processes import run_script
from tilewright.graph import Graph, Model, layers, saving
from tilewright.graph.layers import Layer

# Written by the first release from `every_layer`. It must never be written again.
VERSION_1 = Path(__file__).with_name("saved_version_1.twm")


def every_layer():
    """A graph with each layer that users can add, but for those of quantisation."""
    graph = Graph()

    def weights(*shape):
        return np.cos(np.arange(np.prod(shape)) * 2.0).reshape(shape).astype("f4")

    def add(layer, *inputs):
        return graph.add(layer, x, *inputs)

    x = graph.input("image", ("batch", 2, 6, None))
    x = add(layers.Pad([(1, 0), (0, 1)], "reflect", axes=(2, 3)))
    x = add(layers.Conv(padding="same", dilation=(1, 2), groups=2), weights(4, 1, 3, 3), weights(4))
    x = add(layers.Activation("leaky_relu", (0.2,)))
    x = add(layers.BatchNorm(1e-3), weights(4), weights(4), weights(4), 2 + weights(4))
    x = add(layers.Pool("l2", 2, ceil=True, convention="armnn"))
    x = add(layers.ConvTranspose(stride=2, output_padding=1), weights(4, 2, 2, 2))
    x = add(layers.GroupNorm(1), weights(2), weights(2))
    x = add(layers.Resize("linear", sizes=(3, 4), axes=(2, 3), coordinates="align_corners"))
    x = graph.add(
        layers.Concat(1), *graph.add_several(layers.Split(1, parts=2), x, results=2)[::-1]
    )
    x = add(layers.Clip(-np.inf, 0.9))
    x = add(layers.Reduce("mean", 1))
    x = add(layers.LayerNorm(), weights(4))
    x = add(layers.Transpose((1, 0, 2)))
    zero, lengths = np.float32(0), np.int64(3)
    x = add(layers.Recurrent("gru"), weights(1, 9, 4), weights(1, 9, 3), zero, lengths, zero, zero)
    x = add(layers.Gather(0), np.array([2, 0], "i4"))
    x = add(layers.Slice([0], [1], [2]))
    x = add(layers.Reshape((1, 2, 3)))
    x = add(layers.Flatten())
    x = add(layers.MatMul(), weights(6, 5))
    x = add(layers.Arithmetic("multiply"), np.float32(3))
    graph.output(x := add(layers.Softmax()), "probabilities")
    x = graph.add_several(layers.TopK(2), x, results=2)[1]
    graph.output(add(layers.Cast("uint8")), "best")
    return graph


IMAGE = np.sin(np.arange(60.0)).reshape(1, 2, 6, 5).astype("f4")


def rewritten(change):
    """The old file with its description changed, under a checksum that matches."""
    return redescribed(VERSION_1.read_bytes(), change)


def test_a_file_of_version_1_still_gives_its_results():
    model = tw.load_model(VERSION_1)

    outputs = model.run(IMAGE)

    assert model.inputs["image"].shape == ("batch", 2, 6, None)
    np.testing.assert_allclose(
        outputs["probabilities"],
        [[0.0562056, 0.0742549, 0.735519, 0.0825645, 0.0514562]],
        rtol=1e-4,
    )
    np.testing.assert_array_equal(outputs["best"], np.uint8([[2, 3]]), strict=True)
    expected = interpret(every_layer(), {"image": IMAGE})
    np.testing.assert_allclose(outputs["probabilities"], expected["probabilities"], rtol=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_a_saved_model_gives_the_same_bits(seed, tmp_path):
    graph, inputs = random_graph(seed)
    model = Model(graph, DEFINITIONS)
    model.save(tmp_path / "model.twm")

    outputs = tw.load_model(tmp_path / "model.twm", DEFINITIONS).run(inputs)

    np.testing.assert_equal(outputs, model.run(inputs))


def test_loading_needs_no_onnx():
    run_script(f"""
        import sys
        sys.modules["onnx"] = None
        import tilewright as tw
        assert tw.load_model({str(VERSION_1)!r}).outputs == ("probabilities", "best")
    """)


@pytest.mark.parametrize("failure", [OSError("the disk is full"), KeyboardInterrupt()])
def test_a_save_that_fails_leaves_the_old_file_and_nothing_else(failure, tmp_path, monkeypatch):
    def fail(descriptor):
        raise failure

    (path := tmp_path / "model.twm").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)

    with pytest.raises(type(failure)):
        tw.load_model(VERSION_1).save(path)

    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX files")
def test_saving_keeps_a_link_and_the_permissions(tmp_path):
    (target := tmp_path / "target").touch(0o600)
    (link := tmp_path / "link").symlink_to(target)

    tw.load_model(VERSION_1).save(link)

    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600
    assert tw.load_model(target).outputs == ("probabilities", "best")


@pytest.mark.parametrize("name", ["", "missing/model.twm"])
def test_saving_where_no_file_can_be(name, tmp_path):
    with pytest.raises(tw.ArgumentError, match="not a file in a folder that exists"):
        tw.load_model(VERSION_1).save(tmp_path / name)


def test_what_is_no_file_is_refused(tmp_path):
    if os.name != "nt":
        os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, *tmp_path.iterdir()):
        with pytest.raises(tw.FormatError, match="not a file"):
            tw.load_model(path)
    with pytest.raises(FileNotFoundError):
        tw.load_model(tmp_path / "missing.twm")
    with pytest.raises(tw.ArgumentError, match="takes a path"):
        tw.load_model(3)


def test_every_truncation_is_refused():
    whole = VERSION_1.read_bytes()
    for length in range(len(whole)):
        with pytest.raises(tw.FormatError, match="truncated"):
            tw.load_model(whole[:length])


def test_a_flipped_bit_anywhere_after_the_magic_is_refused(rng):
    whole = VERSION_1.read_bytes()
    for place in (*range(len(saving.MAGIC), HEADER.size), *range(HEADER.size, len(whole), 7)):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << rng.integers(8)
        with pytest.raises(tw.FormatError, match=r"damaged|version"):
            tw.load_model(bytes(damaged))


def test_a_later_version_asks_for_an_upgrade():
    whole = VERSION_1.read_bytes()

    with pytest.raises(tw.FormatError, match=r"version 99.*upgrade"):
        tw.load_model(whole[:8] + struct.pack("<I", 99) + whole[12:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d["nodes"][0].update(inputs=d["nodes"][1]["outputs"]), "no tensor .* so far"),
        (lambda d: d["nodes"][0].update(layer="os.system"), "has a layer 'os.system'"),
        (lambda d: d["nodes"][0].update(layer="Joined", fields={}), "has a layer 'Joined'"),
        (lambda d: d["nodes"][0]["fields"].update(novelty=1), "novelty"),
        (lambda d: d["nodes"][0]["fields"].update(mode={"type": "Primitive"}), "parameter"),
        (lambda d: d["constants"][0].update(stored=[1 << 30]), "not of the sizes"),
        (lambda d: d["constants"][0].update(shape=[1 << 36, 4, 1, 3, 3]), "GiB"),
        (lambda d: d["inputs"][0].update(shape=[1] * 33), "at most 32"),
        (lambda d: d["inputs"][0].update(dtype="object"), "real numbers"),
        (lambda d: d.update(nodes=[{}] * 100_001), "100,000"),
        (lambda d: d.pop("outputs"), "lacks 'outputs'"),
    ],
)
def test_an_absurd_description_is_refused(change, message):
    with pytest.raises(tw.FormatError, match=message):
        tw.load_model(rewritten(change))


def test_endless_nesting_is_refused():
    text = b"[" * 1_000_000
    header = HEADER.pack(saving.MAGIC, 1, len(text), 0, zlib.crc32(text))

    with pytest.raises(tw.FormatError, match="cannot be read"):
        tw.load_model(header + text)


@pytest.mark.slow
def test_any_change_to_the_description_runs_or_is_refused(rng):
    outcomes = {
        load_and_run(rewritten(lambda d: change_a_value(rng, d)), IMAGE) for _ in range(300)
    }

    assert outcomes == {"refused", "failed", "ran"}


def test_any_damage_to_the_bytes_is_refused(rng):
    whole = VERSION_1.read_bytes()
    copies = (data for data in damaged_copies(whole, rng, 300) if data[:8] == saving.MAGIC)

    assert {load_and_run(data, IMAGE) for data in copies} == {"refused"}


def test_no_layer_or_field_that_a_file_may_name_is_gone():
    promised = json.loads(VERSION_1.with_name("saved_layers.json").read_text())

    for name, fields in promised.items():
        assert {*fields.split()} <= {f.name for f in dataclasses.fields(Layer.classes[name])}
