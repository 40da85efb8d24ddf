"""Train a small convolutional network on handwritten digits, with no framework.

Every layer, the loss and the optimiser are Tilewright calls on NumPy arrays. The data are the 1,797
images of 8x8 pixels that come with scikit-learn: the test part of "Optical Recognition of
Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository).
"""

import argparse
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tilewright as tw
from tilewright import post

Array = NDArray[Any]

DTYPE = np.float32
CLASSES = 10
BATCH = 32
PEAK_RATE = 0.05
MOMENTUM = 0.9


class Digits(NamedTuple):
    images: Array  # (count, 1, 8, 8), from 0 to 1
    labels: Array


class Parameter:
    """An array that learns by gradient descent with momentum."""

    def __init__(self, first: Array) -> None:
        self.value = first.astype(DTYPE)
        self.gradient, self._velocity = np.zeros_like(self.value), np.zeros_like(self.value)

    def descend(self, rate: float) -> None:
        velocity = self._velocity
        tw.elementwise(velocity, [post.linear(MOMENTUM), post.add(self.gradient)], out=velocity)
        tw.elementwise(self.value, post.add(velocity, -rate), out=self.value)


def random_filters(rng: np.random.Generator, *shape: int) -> Parameter:
    return Parameter(rng.standard_normal(shape) * math.sqrt(2 / math.prod(shape[1:])))


class Block:
    """A 3x3 convolution, then batch normalization with a fused ReLU."""

    def __init__(self, rng: np.random.Generator, inputs: int, outputs: int) -> None:
        self.w = random_filters(rng, outputs, inputs, 3, 3)
        self.scale, self.shift = Parameter(np.ones(outputs)), Parameter(np.zeros(outputs))
        self.parameters = [self.w, self.scale, self.shift]
        self.running = tw.RunningStatistics(outputs)
        self._norm = {"scale": self.scale.value, "shift": self.shift.value, "post_ops": "relu"}

    def forward(self, x: Array, training: bool) -> Array:
        z = tw.conv(x, self.w.value, padding="same")
        if not training:
            mean, variance = self.running.mean, self.running.variance
            return tw.batch_norm(z, mean=mean, variance=variance, **self._norm).y
        y, mean, variance = tw.batch_norm(z, **self._norm)
        self.running.update(mean, variance, count=z.size // mean.size)
        self._seen = x, z, mean, variance
        return y

    def backward(self, dy: Array) -> Array:
        x, z, mean, variance = self._seen
        dz, self.scale.gradient, self.shift.gradient = tw.batch_norm_backward(
            dy, z, mean=mean, variance=variance, training=True, **self._norm
        )
        self.w.gradient = tw.conv_backward_weights(dz, x, self.w.value.shape, padding="same")
        return tw.conv_backward_data(dz, self.w.value, x.shape, padding="same")


class Pooling:
    """Halves the height and the width."""

    def __init__(self, kind: str) -> None:
        self.kind, self.parameters = kind, list[Parameter]()

    def forward(self, x: Array, training: bool) -> Array:
        self._x = x
        return tw.pool(x, self.kind, 2)

    def backward(self, dy: Array) -> Array:
        return tw.pool_backward(dy, self._x, self.kind, 2)


class Head:
    """Scores each class at each place with a 1x1 convolution, and takes the mean over places."""

    def __init__(self, rng: np.random.Generator, inputs: int) -> None:
        self.w, self.bias = random_filters(rng, CLASSES, inputs, 1, 1), Parameter(np.zeros(CLASSES))
        self.parameters = [self.w, self.bias]

    def forward(self, x: Array, training: bool) -> Array:
        self._x, self._scores = x, tw.conv(x, self.w.value, self.bias.value)
        return tw.reduce(self._scores, "mean", axis=(2, 3))

    def backward(self, dy: Array) -> Array:
        dscores = tw.reduce_backward(dy, self._scores, "mean", axis=(2, 3))
        self.w.gradient, self.bias.gradient = tw.conv_backward_weights(
            dscores, self._x, self.w.value.shape, with_bias=True
        )
        return tw.conv_backward_data(dscores, self.w.value, self._x.shape)


class Network:
    def __init__(self, rng: np.random.Generator) -> None:
        self.layers = (
            Block(rng, 1, 32),
            Block(rng, 32, 32),
            Pooling("max"),
            Block(rng, 32, 64),
            Pooling("l2"),
            Head(rng, 64),
        )
        self.parameters = [parameter for layer in self.layers for parameter in layer.parameters]

    def scores(self, x: Array, training: bool = False) -> Array:
        for layer in self.layers:
            x = layer.forward(x, training)
        return x

    def learn(self, batch: Digits, rate: float) -> float:
        """Take one step, and return the loss before it."""
        loss, gradient = cross_entropy(self.scores(batch.images, training=True), batch.labels)
        for layer in reversed(self.layers):
            gradient = layer.backward(gradient)
        for parameter in self.parameters:
            parameter.descend(rate)
        return loss

    def accuracy(self, digits: Digits) -> float:
        guesses = tw.reduce(self.scores(digits.images), "argmax", axis=1)
        return float(tw.reduce(guesses == digits.labels, "mean"))


def cross_entropy(scores: Array, labels: Array) -> tuple[float, Array]:
    """The mean loss of a softmax, and its gradient for the scores."""
    truth, count = np.eye(CLASSES, dtype=DTYPE)[labels], len(labels)
    shifted = tw.elementwise(scores, post.add(tw.reduce(scores, "max", 1, keepdims=True), -1))
    totals = tw.reduce(tw.elementwise(shifted, "exp"), "sum", 1, keepdims=True)
    log_chances = tw.elementwise(shifted, post.add(tw.elementwise(totals, "log"), -1))
    loss = -tw.reduce(tw.elementwise(log_chances, post.multiply(truth)), "sum") / count
    gradient = tw.elementwise(log_chances, ["exp", post.add(truth, -1), post.linear(1 / count)])
    return float(loss), gradient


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


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--epochs", type=int, default=10, help="passes over the training images")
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


def main() -> None:
    from tqdm import trange

    arguments = parse_arguments()
    rng = np.random.default_rng(arguments.seed)
    train, test = load_digits(rng)
    network, losses, start = Network(rng), [], time.perf_counter()
    print(
        f"Training on {len(train.labels):,} handwritten digits. A first run compiles its kernels."
    )
    for epoch in (progress := trange(arguments.epochs, unit="epoch")):
        rate = PEAK_RATE * (1 + math.cos(math.pi * epoch / arguments.epochs)) / 2
        losses.append([network.learn(batch, rate) for batch in batches(train, rng)])
        progress.set_postfix(loss=f"{np.mean(losses[-1]):.4f}")

    verdict = f"Test accuracy {network.accuracy(test):.1%} on {len(test.labels)} unseen digits"
    print(f"{verdict}, after {time.perf_counter() - start:.1f} s.")
    plot_loss(losses, verdict, arguments.plot)
    print(f"The loss is plotted in {arguments.plot}")


if __name__ == "__main__":
    main()
