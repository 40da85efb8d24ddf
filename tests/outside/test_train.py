"""The two training examples: their first steps beside PyTorch's, and their results."""

import importlib
import re
import sys
import time
from functools import partial
from itertools import islice

import numpy as np
import pytest

import tilewright as tw
from tests.support.outside import CHECKOUT, require_module
from tests.support.processes import run_python

EXAMPLES = CHECKOUT / "examples"
for package in ("sklearn", "matplotlib", "tqdm"):
    require_module(package)


@pytest.fixture
def load(monkeypatch):
    """Imports digits.py and an example afresh, to work in a given type."""

    def modules(name, dtype):
        (digits := importlib.import_module("digits")).DTYPE = dtype
        return digits, importlib.import_module(name)

    monkeypatch.syspath_prepend(EXAMPLES)
    yield modules
    for name in ("digits", "train", "transformer"):
        sys.modules.pop(name, None)


def convolutional_twin(demo, torch):
    """The network of train.py, and its optimiser."""
    nn = torch.nn

    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return convolution, nn.BatchNorm2d(outputs), nn.ReLU()

    twin = nn.Sequential(
        *block(1, 32),
        *block(32, 32),
        nn.MaxPool2d(2),
        *block(32, 64),
        nn.LPPool2d(2, 2),
        nn.Conv2d(64, 10, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    ).double()
    return twin, torch.optim.SGD(twin.parameters(), demo.PEAK_RATE, demo.MOMENTUM)


def transformer_twin(demo, torch):
    """The network of transformer.py, and an optimiser that has the parameters in the same order."""
    nn, width = torch.nn, demo.WIDTH

    class Twin(nn.Module):
        def forward(self, images):
            x = patches(images).flatten(2).mT + positions
            return head(norm(blocks(x)).mean(1))

    options = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}
    block = partial(nn.TransformerEncoderLayer, width, demo.HEADS, 4 * width, **options)
    patches = nn.Conv2d(1, width, 4, stride=2, padding=1, bias=False).double()
    positions = nn.Parameter(torch.empty(demo.TOKENS, width, dtype=torch.float64))
    blocks = nn.Sequential(*(block() for _ in range(demo.DEPTH)))
    norm, head = nn.LayerNorm(width), nn.Linear(width, 10)

    names = "norm1", "self_attn", "norm2", "linear1", "linear2"
    parts = nn.Sequential(*(getattr(each, name) for each in blocks for name in names), norm, head)
    parameters = [patches.weight, positions, *parts.double().parameters()]
    return Twin(), torch.optim.AdamW(parameters, demo.PEAK_RATE, demo.BETAS, 1e-8, demo.DECAY)


def loss_of(twin, batch, torch):
    scores = twin(torch.from_numpy(batch.images).double())
    return torch.nn.functional.cross_entropy(scores, torch.from_numpy(batch.labels))


def paired(network, optimiser, torch):
    """Each of our parameters with the twin's, which gets the same first value."""
    pairs = list(zip(network.parameters, optimiser.param_groups[0]["params"], strict=True))
    for ours, theirs in pairs:
        theirs.data.copy_(torch.from_numpy(ours.value).view_as(theirs))
    return pairs


# In float32 a value beside a ReLU's kink may round to its other side, and switch a gradient off.
@pytest.mark.parametrize(
    ("name", "make_twin", "dtype", "error"),
    [
        ("train", convolutional_twin, np.float64, 1e-10),
        ("train", convolutional_twin, np.float32, 1e-3),
        ("transformer", transformer_twin, np.float64, 1e-10),
    ],
)
def test_the_first_steps_match_pytorch(name, make_twin, dtype, error, load, torch, rng):
    digits, demo = load(name, dtype)
    (train, test), network = digits.load_digits(rng), demo.Network(rng)
    twin, optimiser = make_twin(demo, torch)
    pairs = paired(network, optimiser, torch)

    for batch in islice(digits.batches(train, rng), 5):
        optimiser.zero_grad()
        (loss := loss_of(twin, batch, torch)).backward()
        optimiser.step()

        np.testing.assert_allclose(network.learn(batch, demo.PEAK_RATE), loss.item(), rtol=error)
        for ours, theirs in pairs:
            np.testing.assert_allclose(ours.value.ravel(), theirs.detach().ravel(), atol=error)

    expected = twin.eval()(torch.from_numpy(test.images).double()).detach()
    np.testing.assert_allclose(network.scores(test.images), expected, atol=10 * error)


@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 1e-13), (np.float32, 1e-5)])
def test_the_gradients_of_the_transformer_match_pytorch(dtype, error, load, torch, rng):
    """Adam's steps hide the size of a gradient, and in float32 they magnify one that is noise."""
    digits, demo = load("transformer", dtype)
    batch, network = next(digits.batches(digits.load_digits(rng)[0], rng)), demo.Network(rng)
    twin, optimiser = transformer_twin(demo, torch)
    pairs = paired(network, optimiser, torch)

    network.learn(batch, rate=0)

    loss_of(twin, batch, torch).backward()
    for ours, theirs in pairs:
        expected = theirs.grad.numpy().ravel()
        assert np.abs(ours.gradient.ravel() - expected).max() < error * np.abs(expected).max()


def test_time_outside_the_functions_is_told_from_time_inside(load, monkeypatch):
    clock, (_, demo) = [0], load("transformer", np.float32)

    def spend(seconds):
        clock[0] += seconds

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(tw, "attention", spend)

    assert demo.seconds_outside(lambda: (spend(1), tw.attention(4), spend(2))) == (3, 7)


@pytest.mark.parametrize(("name", "accuracy"), [("train", 97), ("transformer", 96)])
def test_an_example_learns_the_digits_and_plots_its_loss(name, accuracy, tmp_path):
    process = run_python(EXAMPLES / f"{name}.py", cwd=tmp_path)

    assert process.returncode == 0, process.stderr
    assert float(re.search(r"Test accuracy ([\d.]+)%", process.stdout)[1]) > accuracy
    assert (tmp_path / "build" / "loss.png").read_bytes().startswith(b"\x89PNG")
