"""The AlexNet of the examples, at its full size, against PyTorch."""

import runpy

import numpy as np
import pytest

import tilewright.compat.mkldnn as dnn
from tests.support.outside import CHECKOUT


@pytest.fixture(scope="module")
def AlexNet():
    return runpy.run_path(str(CHECKOUT / "examples/alexnet.py"))["AlexNet"]


def twin_of(net, torch):
    """A PyTorch model on the net's own parameters, which are first scaled to suit bright images."""
    nn = torch.nn
    net.parameters[-2] /= 20

    def normalize_and_pool():
        return nn.ReLU(), nn.LocalResponseNorm(5, 1e-4, 0.75, 2), nn.MaxPool2d(3, 2)

    with torch.device("meta"):
        twin = nn.Sequential(
            *(nn.Conv2d(3, 96, 11, 4), *normalize_and_pool()),
            *(nn.Conv2d(96, 256, 5, padding=2, groups=2), *normalize_and_pool()),
            *(nn.Conv2d(256, 384, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(384, 384, 3, padding=1, groups=2), nn.ReLU()),
            *(nn.Conv2d(384, 256, 3, padding=1, groups=2), nn.ReLU(), nn.MaxPool2d(3, 2)),
            *(nn.Flatten(), nn.Linear(9216, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU()),
            nn.Linear(4096, 1000),
        )
    pairs = zip(twin.named_parameters(), net.parameters, strict=True)
    state = {name: torch.from_numpy(ours).view(theirs.shape) for (name, theirs), ours in pairs}
    twin.load_state_dict(state, assign=True)
    return twin


def error(ours, theirs):
    theirs = theirs.detach().numpy()
    return np.linalg.norm(ours.reshape(theirs.shape) - theirs) / np.linalg.norm(theirs)


def images_for(rng):
    """Bright enough that the normalization matters."""
    return 20 * rng.standard_normal((2, 3, 227, 227), np.float32)


def test_inference(AlexNet, torch, rng):
    net = AlexNet(2, dnn.forward_inference)
    twin = twin_of(net, torch)

    for _ in range(3):  # the later runs find packed weights
        images = images_for(rng)
        with torch.no_grad():
            assert error(net.classify(images), twin(torch.tensor(images)).softmax(1)) < 1e-4


def test_training(AlexNet, torch, rng):
    net = AlexNet(2, dnn.forward_training)
    twin = twin_of(net, torch)

    # In about one batch of four, rounding takes the two to different sides of a ReLU or a maximum.
    for _ in range(8):
        images, labels = images_for(rng), rng.integers(1000, size=2)
        twin.zero_grad()
        loss = torch.nn.functional.cross_entropy(twin(torch.tensor(images)), torch.tensor(labels))
        loss.backward()

        assert net.learn(images, labels, 1e-6) == pytest.approx(loss.item(), 1e-4)
        worst = max(map(error, net.gradients, (each.grad for each in twin.parameters())))
        assert worst < 0.1
        if worst < 1e-4:
            break

    assert worst < 1e-4
    assert net.learn(images, labels, 0) < 0.99 * loss.item()
