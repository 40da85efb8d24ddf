"""`tilewright run` on arrays. Images need Pillow, and are in tests/outside."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.command import error_of, facts_of, save_echo, text_of, tilewright
from tilewright.cli import images
from tilewright.operations.elements import bfloat16

NAMES = ["ant", "bee, humble", "café", "dog"]


@pytest.fixture
def classifier():
    """The words that run a model whose scores are 1, 4, 3 and 2."""
    np.save("scores.npy", np.float32([1, 4, 3, 2]))
    return "run", save_echo("echo.twm", scores=("batch", 4)), "scores.npy"


def top_of(*words):
    return facts_of(*words)["runs"][0]["outputs"]["scores"]["top"]


def test_the_outputs_of_several_files_are_saved_as_one_batch(network, rng):
    x = rng.standard_normal((3, 3, 8, 8), np.float32)
    np.save("two.npy", np.asfortranarray(x[:2].astype(">f8")))
    np.savez_compressed("one.npz", x[2])  # with no batch axis

    text_of("run", "net.twm", "two.npy", "-o", "y.npy", "image=one.npz")

    np.testing.assert_allclose(np.load("y.npy"), network.run(x)["logits"], atol=1e-5)


def test_several_inputs_come_by_name_or_in_one_file():
    save_echo("pair.twm", file=(2,), **{"a=b/c": (3,)})
    np.save("first.npy", [1, 2])
    np.save("second.npy", [3, 4, 5])

    text_of("run", "pair.twm", "a=b/c=second.npy", "file=first.npy", "--output", "once.npz")
    text_of("run", "pair.twm", "once.npz", "--output", "twice.npz")

    with np.load("twice.npz") as saved:
        assert {name: y.tolist() for name, y in saved.items()} == {
            "file": [1, 2],
            "a=b/c": [3, 4, 5],
        }
    assert "give each as NAME=FILE" in error_of("run", "pair.twm", "first.npy")
    assert "once" in error_of("run", "pair.twm", "file=first.npy", "file=first.npy")
    assert "need a .npz file" in error_of("run", "pair.twm", "once.npz", "-o", "y.npy")


def test_logits_become_probabilities_and_probabilities_stay(classifier):
    (ranking,) = top_of(*classifier, "--top", 2)
    np.save("scores.npy", np.float32([[0.125, 0, 0.75, 0.125], [0, 0, 0, 1]]))
    first, second = top_of(*classifier, "--top", 9)

    assert [(entry["class"], entry["score"]) for entry in ranking] == [(1, 4), (2, 3)]
    assert ranking[0]["probability"] == pytest.approx(np.exp(4) / np.exp([1, 2, 3, 4]).sum())
    assert [entry["class"] for entry in first] == [2, 0, 3, 1]
    assert (first[0]["probability"], second[0]["probability"]) == (0.75, 1)


def test_scores_that_may_be_a_sigmoids_get_no_softmax(classifier):
    np.save("scores.npy", np.float32([0.125, 0.875, 0.75, 0]))

    assert top_of(*classifier)[0][0]["probability"] is None
    assert "0.8750  class 1" in text_of(*classifier)


def test_probabilities_in_bfloat16_stay_though_their_sum_is_rounded():
    np.save("scores.npy", np.float32([0.502, 0.498]))

    (ranking,) = top_of("run", save_echo("echo.twm", "bfloat16", scores=(2,)), "scores.npy")

    assert [entry["probability"] for entry in ranking] == [0.50390625, 0.498046875]


@pytest.mark.parametrize("name", ["y.npy", "y.npz"])
def test_bfloat16_is_read_as_numpy_saves_it_and_saved_as_float32(name):
    x = np.array([1.5, -(2.0**100), 2.0**-100], bfloat16())
    np.save("x.npy", x)
    model = save_echo("echo.twm", "bfloat16", x=(3,))

    text_of("run", model, "x.npy", "-o", name)
    text_of("run", model, name, "-o", "again.npy")

    np.testing.assert_array_equal(np.load("again.npy"), x.astype(np.float32), strict=True)


def test_nan_and_empty_outputs_are_still_json(classifier):
    np.save("scores.npy", np.float32([np.nan, 1, np.inf, 0]))
    assert top_of(*classifier)[0][0] == {
        "class": 2,
        "label": None,
        "score": None,
        "probability": None,
    }
    np.save("scores.npy", np.zeros((0, 4)))
    assert facts_of(*classifier)["runs"][0]["outputs"]["scores"]["max"] is None


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("labels.txt", "\n".join(NAMES).encode()),
        ("labels.txt", "\r\n".join([*NAMES, "", ""]).encode("utf-8-sig")),
        ("labels.txt", "\r\n".join(NAMES).encode("utf-16")),
        ("labels.txt", " \r\r".join(["", *NAMES]).encode()),
        ("labels.json", json.dumps(NAMES).encode("utf-8-sig")),
        ("index.JSON", json.dumps({i: [f"n0{i}", NAMES[i]] for i in (3, 2, 1, 0)}).encode()),
        ("config.json", json.dumps({"depth": 1, "id2label": dict(enumerate(NAMES))}).encode()),
    ],
)
def test_label_files_as_people_save_them(name, data, classifier):
    Path(name).write_bytes(data)

    (ranking,) = top_of(*classifier, "--labels", name)

    assert [entry["label"] for entry in ranking] == [NAMES[i] for i in (1, 2, 3, 0)]


def test_labels_with_pasted_spaces_joiners_and_padding_are_shown_as_text(classifier):
    Path("labels.txt").write_text("ant\nb\u00a0\tee\0\0\ncat\u200cfish\ndog\n", encoding="utf-8")

    text = text_of(*classifier, "--labels", "labels.txt")

    assert "class 1  b ee\n" in text
    assert "class 2  cat\u200cfish\n" in text


def test_a_blank_line_may_stand_for_a_class_and_labels_cannot_steer_the_terminal(classifier):
    Path("labels.txt").write_text("ant\n\n\x1b[2J\ndog\n")

    assert top_of(*classifier, "--labels", "labels.txt")[0][2]["label"] == "dog"
    assert r"class 2  '\x1b[2J'" in text_of(*classifier, "--labels", "labels.txt")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("labels.txt", b"background\na\nb\nc\nd\n", "5 labels, but the model has 4 classes"),
        ("labels.txt", b"", "0 labels"),
        ("labels.txt", "\n".join(NAMES).encode("cp1252"), "line 3: save the labels as UTF-8"),
        ("labels.json", b'{"1": "ant"}', "class 0 has no name"),
        ("labels.json", b"[" * 100_000, "cannot read the labels"),
    ],
    ids=range(5),
)
def test_labels_that_could_mislead_are_refused(name, data, message, classifier):
    Path(name).write_bytes(data)

    assert message in error_of(*classifier, "--labels", name)


def test_bad_arrays_are_refused_and_nothing_is_written(classifier):
    np.save("objects.npy", np.array([None] * 4))
    np.save("words.npy", np.array(NAMES))
    np.save("wide.npy", np.zeros((1, 5)))
    Path("cut.npy").write_bytes(Path("scores.npy").read_bytes()[:-1])
    Path("y.npy").write_text("old")

    for name in ("objects.npy", "words.npy", "wide.npy", "cut.npy", "absent.npy", "."):
        assert name in error_of(*classifier, name, "-o", "y.npy")
    assert Path("y.npy").read_text() == "old"
    assert "will not write over" in error_of(*classifier, "-o", "./scores.npy")


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_damaged_file_runs_or_gets_one_line(save, classifier, rng):
    with Path("whole").open("wb") as file:
        save(file, np.float32([1, 4, 3, 2]))
    whole = np.fromfile("whole", np.uint8)

    for _ in range(40):
        damaged = whole.copy()
        damaged[rng.integers(len(whole))] = rng.integers(256)
        damaged.tofile("scores.npy")
        status, _, err = tilewright(*classifier)
        assert (status, len(err.splitlines())) in [(0, 0), (1, 1)]


def test_an_image_without_pillow_names_the_extra(classifier, monkeypatch):
    monkeypatch.setattr(images, "find_spec", lambda name: None)
    Path("cat.jpg").write_bytes(b"\xff\xd8\xff")

    assert "pip install pillow" in error_of("run", "echo.twm", "cat.jpg")
