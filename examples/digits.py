"""What the two training examples share: the data, the loss, the loop and the command line.

The data are the 1,797 images of 8x8 pixels that come with scikit-learn: the test part of "Optical
Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository).
"""

import argparse
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

import tilewright as tw
from tilewright import post

Array = NDArray[Any]

DTYPE = np.float32
CLASSES = 10
BATCH = 32


class Digits(NamedTuple):
    images: Array  # (count, 1, 8, 8), from 0 to 1
    labels: Array


class Classifier(Protocol):
    def scores(self, images: Array) -> Array:
        """A row for each image, with a number for each class."""

    def learn(self, batch: Digits, rate: float) -> float:
        """Take one step, and return the loss before it."""


def load_digits(rng: np.random.Generator) -> tuple[Digits, Digits]:
    """A random three quarters to learn from, and the rest to test on."""
    from sklearn import datasets

    bundle = datasets.load_digits()
    images = (bundle.images[:, None] / 16).astype(DTYPE)
    test, train = np.split(rng.permutation(len(images)), [len(images) // 4])
    return Digits(images[train], bundle.target[train]), Digits(images[test], bundle.target[test])


def batches(digits: Digits, rng: np.random.Generator) -> Iterator[Digits]:
    """One epoch of whole batches, in a new order."""
    order = rng.permutation(len(digits.labels))
    for chosen in order[: len(order) - len(order) % BATCH].reshape(-1, BATCH):
        yield Digits(digits.images[chosen], digits.labels[chosen])


def cross_entropy(scores: Array, labels: Array) -> tuple[float, Array]:
    """The mean loss of a softmax, and its gradient for the scores."""
    log_chances = tw.softmax(scores, log=True)
    weights = np.eye(CLASSES, dtype=DTYPE)[labels] / -len(labels)
    loss = tw.reduce(tw.elementwise(log_chances, post.multiply(weights)), "sum")
    return float(loss), tw.softmax_backward(weights, log_chances, log=True)


def accuracy(network: Classifier, digits: Digits) -> float:
    guesses = tw.reduce(network.scores(digits.images), "argmax", axis=1)
    return float(tw.reduce(guesses == digits.labels, "mean"))


def fit(
    network: Classifier, peak_rate: float, arguments: argparse.Namespace, rng: np.random.Generator
) -> Digits:
    """Train a network, report on it, and return the digits that it learnt from."""
    from tqdm import trange

    train, test = load_digits(rng)
    losses, start = [], time.perf_counter()
    print(
        f"Training on {len(train.labels):,} handwritten digits. A first run compiles its kernels."
    )
    for epoch in (progress := trange(arguments.epochs, unit="epoch")):
        rate = peak_rate * (1 + math.cos(math.pi * epoch / arguments.epochs)) / 2
        losses.append([network.learn(batch, rate) for batch in batches(train, rng)])
        progress.set_postfix(loss=f"{np.mean(losses[-1]):.4f}")

    verdict = f"Test accuracy {accuracy(network, test):.1%} on {len(test.labels)} unseen digits"
    print(f"{verdict}, after {time.perf_counter() - start:.1f} s.")
    plot_loss(losses, verdict, arguments.plot)
    print(f"The loss is plotted in {arguments.plot}")
    return train


def plot_loss(losses: list[list[float]], title: str, path: Path) -> None:
    """`losses` has a row for each epoch."""
    from matplotlib.figure import Figure

    table, figure = np.array(losses), Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(np.arange(table.size) / table.shape[1], table.ravel(), alpha=0.35, label="each batch")
    axes.plot(np.arange(len(table)) + 0.5, table.mean(axis=1), "o-C0", label="mean of the epoch")
    axes.set(title=title, xlabel="epoch", ylabel="training loss (cross-entropy)", yscale="log")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)


def parse_arguments(doc: str, epochs: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=doc.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--epochs", type=int, default=epochs, help="passes over the training images"
    )
    parser.add_argument("--seed", type=int, default=0, help="decides the split and the weights")
    parser.add_argument("--plot", type=Path, default="build/loss.png", help="where the plot goes")
    arguments = parser.parse_args()
    if arguments.epochs < 1 or arguments.seed < 0:
        parser.error("--epochs must be at least 1, and --seed at least 0")
    if arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        parser.error(f"--plot must end in .png, .svg or .pdf, got {arguments.plot}")
    try:
        arguments.plot.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--plot cannot go there: {error}")
    return arguments
