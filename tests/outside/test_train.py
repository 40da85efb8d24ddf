"""The training demo: its first steps beside PyTorch's, and its result."""

import importlib.util
import re
from itertools import islice

import numpy as np
import pytest

from tests.support.outside import CHECKOUT, require_module
from tests.support.processes import run_python

SCRIPT = CHECKOUT / "examples" / "train.py"
for package in ("sklearn", "matplotlib", "tqdm"):
    require_module(package)


def twin_of(network, torch):
    """The same network in float64, with the same first parameters."""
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
    for theirs, ours in zip(twin.parameters(), network.parameters, strict=True):
        theirs.data.copy_(torch.from_numpy(ours.value))
    return twin


# In float32 a value beside a ReLU's kink may round to its other side, and switch a gradient off.
@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 1e-10), (np.float32, 1e-3)])
def test_the_first_steps_match_pytorch(dtype, error, torch, rng):
    source = importlib.util.spec_from_file_location("train", SCRIPT)
    source.loader.exec_module(demo := importlib.util.module_from_spec(source))
    demo.DTYPE = dtype
    (train, test), network = demo.load_digits(rng), demo.Network(rng)
    twin = twin_of(network, torch)
    optimiser = torch.optim.SGD(twin.parameters(), demo.PEAK_RATE, demo.MOMENTUM)

    for batch in islice(demo.batches(train, rng), 5):
        optimiser.zero_grad()
        scores = twin(torch.from_numpy(batch.images).double())
        loss = torch.nn.functional.cross_entropy(scores, torch.from_numpy(batch.labels))
        loss.backward()
        optimiser.step()

        np.testing.assert_allclose(network.learn(batch, demo.PEAK_RATE), loss.item(), rtol=error)
        for ours, theirs in zip(network.parameters, twin.parameters(), strict=True):
            np.testing.assert_allclose(ours.value, theirs.detach(), atol=error)

    expected = twin.eval()(torch.from_numpy(test.images).double()).detach()
    np.testing.assert_allclose(network.scores(test.images), expected, atol=10 * error)


def test_the_demo_learns_the_digits_and_plots_its_loss(tmp_path):
    process = run_python(SCRIPT, cwd=tmp_path)

    assert process.returncode == 0, process.stderr
    assert float(re.search(r"Test accuracy ([\d.]+)%", process.stdout)[1]) > 97
    assert (tmp_path / "build" / "loss.png").read_bytes().startswith(b"\x89PNG")
