"""Every command but `run`, and what they all share."""

import io
import os
import shlex
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.language.test_batches import load_and_check
from tests.support.command import error_of, facts_of, save_detector, save_echo, text_of
from tests.support.outside import CHECKOUT
from tests.support.processes import run_python
from tilewright.cli import progress
from tilewright.cli.commands import info
from tilewright.cli.problems import OPERATIONS, is_problem, parse_problem
from tilewright.cpu.machine.processor import chosen_target
from tilewright.graph import Graph, Model, layers
from tilewright.graph.layers.views import Squeeze

COMMANDS = ("info", "explain", "bench", "run", "export", "cache")
CONV = ("conv", "x=1x4x8x8", "w=4x4x3x3")


def test_help_names_every_command_and_each_has_its_own():
    assert text_of() == text_of("--help")
    assert tw.__version__ in text_of("--version")
    for command in COMMANDS:
        assert command in text_of()
        assert "--json" in text_of(command, "--help")


def test_the_problems_in_the_help_and_the_manual_are_valid():
    manual = (CHECKOUT / "docs/command-line.md").read_text(encoding="utf-8")
    lines = (text_of("explain", "--help") + text_of("bench", "--help") + manual).splitlines()
    starts = ("tilewright explain ", "tilewright bench ")
    examples = [
        shlex.split(line.partition(" --")[0]) for line in lines if line.strip().startswith(starts)
    ]
    problems = [words[2:] for words in examples if is_problem(words[2:])]

    assert len(problems) >= 8
    for words in problems:
        assert parse_problem(words).name == words[0]


def test_the_package_runs_as_a_module_and_passes_on_the_status():
    process = run_python("-m", "tilewright", "explain", "absent.onnx")

    assert (process.returncode, process.stdout) == (1, "")
    assert process.stderr == "tilewright: error: 'absent.onnx': No such file or directory\n"


def test_info_tells_what_the_library_uses():
    facts = facts_of("info")

    assert (facts["isa"], facts["threads"]) == (chosen_target().isa, tw.get_threads())
    assert facts["versions"]["numpy"] == np.__version__
    assert facts["processor"] in text_of("info")


def test_clearing_the_cache_removes_kernels_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    Path(f"{'a' * 64}.kernel").write_bytes(bytes(100))
    Path("mine.kernel").write_text("kept")

    assert facts_of("cache").items() >= {"kernels": 1, "bytes": 100}.items()
    assert facts_of("cache", "clear").items() >= {"kernels": 0, "removed": 1}.items()
    assert [path.name for path in tmp_path.iterdir()] == ["mine.kernel"]
    monkeypatch.setenv("TILEWRIGHT_CACHE", "off")
    assert (text_of("cache"), facts_of("cache", "clear")["folder"]) == ("off\n", None)


def test_a_problem_is_the_operation_that_python_would_build():
    x = tw.TensorSpec((2, 4, 9, 9), "float64", "channels_last")
    w, y = tw.TensorSpec((6, 2, 3, 3), "float64"), tw.TensorSpec((2, 6, 4, 9), "float64", x.order)
    post_ops = [tw.post.add(y), tw.post.clip(0, 6)]
    line = (
        "conv x=2x4x9x9 w=6,2,3,3 groups=2 stride=2x1 padding=0:1,1 post_ops=add,clip:0:6 "
        "dtype=float64 order=channels_last"
    )

    expected = tw.Conv(x, w, groups=2, stride=(2, 1), padding=((0, 1), 1), post_ops=post_ops)
    assert parse_problem([line]) == parse_problem(line.split()) == expected
    typed = line.replace("=", " = ").replace(",", ", ").replace("2x4x9", "2X4\u00d79")
    assert parse_problem([typed]) == expected
    pool = tw.Pool(tw.TensorSpec((1, 1, 5)), "max", 2, ceil=True)
    assert parse_problem(["pool x=1x1x5 kind=max size=2 ceil=True stride=none"]) == pool
    pool = tw.Pool(tw.TensorSpec((1, 1, 5)), "min", 3, padding=1, padding_mode="wrap")
    assert parse_problem(["pool x=1x1x5 kind=min size=3 padding=1 padding_mode=wrap"]) == pool


def test_every_function_can_be_a_problem():
    assert all(callable(getattr(tw, name)) for name in OPERATIONS)
    assert {"conv_backward_weights", "pool", "batch_norm", "moments"} <= OPERATIONS.keys()


@pytest.mark.parametrize(
    "problem",
    [
        "softmax x=4x9 axis=0 log=true",
        "layer_norm_backward dy=4x9 x=4x9 mean=none variance=4 center=false results=dx,dscale",
        "group_norm x=2x6x5x5 groups=3 scale=6 post_ops=silu order=channels_last",
        "attention q=2x9x8 k=1x7x8 v=1x7x4 mask=9x7 scale=0.5 dtype=float16",
        "attention_backward dy=9x4 q=9x8 k=7x8 v=7x4 y=9x4 log_sum=9 causal=true dtype=float64",
        "resize x=1x3x8x8 scales=2,0.5 mode=cubic",
        "resize_backward dy=1x3x8x8 x_shape=1x3x4x4",
        "conv_transpose_backward dy=1x2x8 x=1x3x4 w=3x2x2 stride=2 post_ops=multiply",
    ],
    ids=lambda problem: problem.split()[0],
)
def test_other_operations_are_explained_and_timed(problem):
    explained, timed = facts_of("explain", problem), facts_of("bench", problem, "--seconds", 0.001)

    assert explained["operation"] == timed["operation"] == problem.split()[0]
    assert explained["plans"][0]["name"] == timed["plans"][0]["name"]


def test_explain_lists_the_plans_of_a_problem():
    plans = tw.plans(parse_problem(CONV), constant=("w",))

    facts = facts_of("explain", *CONV, "--constant", "w")

    assert [plan["name"] for plan in facts["plans"]] == [plan.name for plan in plans]
    assert facts["plans"][-1]["estimated_seconds"] is None
    assert facts["arrays"]["y"]["shape"] == [1, 4, 6, 6]
    assert text_of("explain", *CONV, "--constant", "w").startswith(str(plans[0]))


def test_explain_lists_the_layers_of_a_model(network):
    layers = facts_of("explain", "net.twm", "--shape", "2x3x8x8")["layers"]

    assert (layers[0]["name"], layers[0]["result"]) == ("stem", "float32[2, 4, 6, 6]")
    assert "(1, 3, 8, 8)" in text_of("explain", "net.twm")


def test_bench_times_each_plan_of_a_problem():
    facts = facts_of("bench", *CONV, "--all", "--seconds", 0.001, "--threads", 1, "--constant", "w")

    assert facts["threads"] == 1
    assert len(facts["plans"]) == len(tw.plans(parse_problem(CONV))) - 1
    for plan in facts["plans"]:
        assert plan["runs"] >= 3
        assert 0 < plan["fastest_seconds"] <= plan["median_seconds"]


def test_bench_times_a_model_and_its_layers(network):
    words = ("bench", "net.twm", "--seconds", 0.001, "--layers")

    assert facts_of(*words)["layers"][0]["seconds"] > 0
    assert "image 1x3x8x8 on cpu" in text_of(*words)


def test_export_writes_what_the_model_gives(network):
    facts = facts_of("export", "net.twm", "net.mlir", "--shape", "image=2x3x8x8")
    text_of("export", "net.twm", "drawing.txt", "--format", "dot")
    text_of("export", "net.twm", "copy.twm")

    assert Path("net.mlir").read_text() == network.to_tosa({"image": (2, 3, 8, 8)})
    assert facts["bytes"] == Path("net.mlir").stat().st_size
    assert Path("drawing.txt").read_text() == network.to_dot()
    assert text_of("export", "net.twm", "-", "--format", "dot") == network.to_dot()
    assert Path("copy.twm").read_bytes() == Path("net.twm").read_bytes()


@pytest.mark.parametrize("words", [("bench",), ("explain",), ("export", "text.mlir")])
def test_a_model_that_fails_on_the_usual_sizes_names_them(words):
    graph = Graph()  # like a text recogniser, it needs a height that it does not declare
    x = graph.input("x", ("batch", 3, "height", "width"))
    graph.output(graph.add(Squeeze((2,)), graph.add(layers.Pool("max", (48, 1)), x)), "y")
    Model(graph).save("text.twm")

    line = error_of(words[0], "text.twm", *words[1:])

    assert "fails on x 1x3x224x224. Give the sizes that it was made for with --shape" in line
    assert "Squeeze" in line


def test_sizes_that_a_model_takes_are_suggested_only_where_shape_can_set_them():
    model = save_detector("detector.twm")
    np.save("odd.npy", np.zeros((1, 3, 61, 99), np.float32))

    assert "Try --shape 2x3x64x96." in error_of("explain", model, "--shape", "2x3x61x99")
    assert "x 1x3x61x99. Give arrays of another shape" in error_of("run", model, "odd.npy")
    assert "leaves sizes open" not in error_of("explain", model, "--shape", "1x5x64x64")


def test_a_failed_export_leaves_the_old_file(network, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    Path("net.dot").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)

    assert "No space left" in error_of("export", "net.twm", "net.dot")
    assert Path("net.dot").read_text() == "old"
    assert sorted(path.name for path in Path().iterdir()) == ["net.dot", "net.twm"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain convolve x=1", "starts with one of"),
        ("explain conv x=1x2x3", "conv: missing 1 argument: 'w'"),
        ("explain conv x=1x2x3 w=1x2x1 strid=2", "unexpected keyword argument 'strid'"),
        ("explain conv x=1x2x3 w=1x2x1 stride", "must be NAME=VALUE"),
        ("explain conv x=1x2x3 x=1x2x3", "'x' is given twice"),
        ("explain conv x=big w=1x2x1", "x must be a shape"),
        ("explain conv x=1x2x3 w=1x5x1", "x has 2 channels"),
        ("explain conv x=1x2x3 w=1x2x1 dtype=f99", "is not a type"),
        ("explain conv x=1x2x3 w=1x2x1 post_ops=clip", "clip needs numbers"),
        ("explain conv x=1x2x3 w=1x2x1 --engine abacus", "engine must be"),
        ("explain conv x=1x2x3 w=1x2x1 --shape 3", "--shape goes with a model"),
        ("explain net.twm --shape 1x3x9x9", "the model takes float32[batch, 3, 8, 8]"),
        ("explain net.twm --shape picture=1x3x8x8", "one of the inputs ['image']"),
        ("explain any.twm", "does not tell the shape of 'x'"),
        ("bench reduce x=1000000x1000000 kind=sum", "GiB of memory"),
        ("bench net.twm --shape 10000000000x3x8x8", "GiB of memory"),
        ("bench net.twm --all", "--all goes with a problem"),
        ("export net.twm net.txt", "give --format"),
        ("export net.twm net.twm", "will not write over"),
        ("export net.twm absent/net.dot", "a folder that exists"),
        ("export net.twm - --format twm", "goes to a file"),
        ("export . net.dot", "it is not a file"),
    ],
)
def test_bad_input_gets_one_line(line, message, network):
    save_echo("any.twm", x=None)

    assert message in error_of(*line.split())


@pytest.mark.parametrize(
    "line", ["frobnicate", "run", "cache empty", "bench a --seconds nan", "bench a --threads 0"]
)
def test_misuse_gets_one_line_that_leads_to_the_help(line):
    assert "--help" in error_of(*line.split(), status=2)


def test_an_interrupt_ends_the_command_with_one_line(monkeypatch):
    def interrupt(options):
        raise KeyboardInterrupt

    monkeypatch.setattr(info, "execute", interrupt)

    assert error_of("info", status=130).endswith("interrupted")


def drawn_on_a_terminal(monkeypatch, text):
    """Make a terminal of standard error. The event is set once the text is on it."""
    drawn = threading.Event()

    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def flush(self):
            if text in self.getvalue():
                drawn.set()

    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", 0)
    return drawn


def test_the_progress_bar_counts_kernels_while_they_compile(monkeypatch):
    drawn = drawn_on_a_terminal(monkeypatch, "compiling: 1 of 4 kernels")
    monkeypatch.setenv("TILEWRIGHT_CACHE", "off")
    with progress.Progress():
        load_and_check(range(1000, 1004), lambda n: n == 1001 and drawn.wait(60), threads=1)

    assert drawn.is_set()


def test_a_terminal_gets_a_progress_bar_that_is_wiped_afterwards(monkeypatch):
    drawn = drawn_on_a_terminal(monkeypatch, "50%")
    with progress.Progress() as bar:
        bar.show("cat\x1b.jpg", 0.5)
        assert drawn.wait(60)

    *_, line, wiped, rest = sys.stderr.getvalue().split("\r")
    assert line.startswith(f"[{'#' * 12:24}]  50%") and r"cat\x1b.jpg" in line
    assert (wiped, rest) == (" " * len(line), "")
