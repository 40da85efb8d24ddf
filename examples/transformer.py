"""Train a small vision transformer on handwritten digits, with no framework.

Every layer, the loss and the optimiser are Tilewright calls. NumPy only makes views and picks the
batches, and the last line printed says how much of a step that takes. digits.py has the data and
the training loop.
"""

import inspect
import math
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
from digits import CLASSES, DTYPE, Array, Digits, batches, cross_entropy, fit, parse_arguments

import tilewright as tw
from tilewright import post

TOKENS = 16
WIDTH = 128
HEADS = 4
DEPTH = 2
PEAK_RATE = 0.001
BETAS = 0.9, 0.99
DECAY = 0.1


class Parameter:
    def __init__(self, first: Array) -> None:
        self.value = first.astype(DTYPE)
        self.gradient = np.zeros_like(self.value)


def random_weights(rng: np.random.Generator, *shape: int) -> Parameter:
    return Parameter(rng.uniform(-1, 1, shape) / math.sqrt(math.prod(shape[1:])))


class Layer:
    """`backward` uses what `forward` kept, writes the parameters' gradients and returns dx."""

    parameters: tuple[Parameter, ...] = ()
    forward: Callable[[Array], Array]
    backward: Callable[[Array], Array]


class Linear(Layer):
    def __init__(self, rng: np.random.Generator, inputs: int, outputs: int) -> None:
        self.w, self.bias = random_weights(rng, outputs, inputs), Parameter(np.zeros(outputs))
        self.parameters = self.w, self.bias

    def forward(self, x: Array) -> Array:
        self._x = x
        return tw.matmul(x, self.w.value.T, self.bias.value)

    def backward(self, dy: Array) -> Array:
        tw.reduce(dy, "sum", axis=tuple(range(dy.ndim - 1)), out=self.bias.gradient)
        return tw.matmul_backward(dy, self._x, self.w.value.T, out=(None, self.w.gradient.T)).da


class LayerNorm(Layer):
    def __init__(self) -> None:
        self.scale, self.shift = Parameter(np.ones(WIDTH)), Parameter(np.zeros(WIDTH))
        self.parameters = self.scale, self.shift

    def forward(self, x: Array) -> Array:
        y, mean, variance = tw.layer_norm(x, scale=self.scale.value, shift=self.shift.value)
        self._seen = x, mean, variance
        return y

    def backward(self, dy: Array) -> Array:
        x, mean, variance = self._seen
        scale, out = self.scale.value, (None, self.scale.gradient, self.shift.gradient)
        return tw.layer_norm_backward(dy, x, mean=mean, variance=variance, scale=scale, out=out).dx


class Gelu(Layer):
    def forward(self, x: Array) -> Array:
        self._x = x
        return tw.elementwise(x, "gelu")

    def backward(self, dy: Array) -> Array:
        return tw.elementwise_backward(dy, self._x, "gelu")


def split_heads(x: Array) -> tuple[Array, ...]:
    """Views (batch, heads, tokens, size) of each `WIDTH` columns of x, such as q, k and v."""
    return tuple(x.reshape(len(x), TOKENS, -1, HEADS, WIDTH // HEADS).transpose(2, 0, 3, 1, 4))


class Attention(Layer):
    """Takes each token's query, key and value side by side, and reads them where they lie."""

    def forward(self, qkv: Array) -> Array:
        self._qkv = qkv
        self._y, self._log_sum = tw.attention(*split_heads(qkv))
        return self._y.swapaxes(1, 2).reshape(-1, TOKENS, WIDTH)  # a view, since y lies as q does

    def backward(self, dy: Array) -> Array:
        arrays, dqkv = split_heads(dy) + split_heads(self._qkv), np.empty_like(self._qkv)
        tw.attention_backward(*arrays, y=self._y, log_sum=self._log_sum, out=split_heads(dqkv))
        return dqkv


class Mean(Layer):
    """The mean of an image's tokens."""

    def forward(self, x: Array) -> Array:
        return tw.reduce(x, "mean", axis=1)

    def backward(self, dy: Array) -> Array:
        return tw.reduce_backward(dy, (len(dy), TOKENS, WIDTH), "mean", axis=1)


class Chain(Layer):
    def __init__(self, *layers: Layer) -> None:
        self.layers = layers
        self.parameters = tuple(parameter for layer in layers for parameter in layer.parameters)

    def forward(self, x: Array) -> Array:
        for layer in self.layers:
            x = layer.forward(x)
        return x

    def backward(self, dy: Array) -> Array:
        for layer in reversed(self.layers):
            dy = layer.backward(dy)
        return dy


class Residual(Chain):
    def forward(self, x: Array) -> Array:
        return tw.elementwise(super().forward(x), post.add(x))

    def backward(self, dy: Array) -> Array:
        return tw.elementwise(super().backward(dy), post.add(dy))


def block(rng: np.random.Generator) -> Layer:
    def linear(inputs: int, outputs: int) -> Layer:
        return Linear(rng, inputs * WIDTH, outputs * WIDTH)

    return Chain(
        Residual(LayerNorm(), linear(1, 3), Attention(), linear(1, 1)),
        Residual(LayerNorm(), linear(1, 4), Gelu(), linear(4, 1)),
    )


class Embedding:
    """Makes a token of each of 16 overlapping patches, and adds a vector for its position."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.w = random_weights(rng, WIDTH, 4, 4, 1)
        self.positions = Parameter(rng.normal(0, 0.3, (4, 4, WIDTH)))
        self.parameters = self.w, self.positions
        self._window = {"stride": 2, "padding": 1, "layout": "nhwc", "weights_layout": "ohwi"}

    def forward(self, images: Array) -> Array:
        self._x, add_positions = images.reshape(-1, 8, 8, 1), post.add(self.positions.value)
        y = tw.conv(self._x, self.w.value, post_ops=add_positions, **self._window)
        return y.reshape(-1, TOKENS, WIDTH)

    def backward(self, dy: Array) -> None:
        dy, dw = dy.reshape(-1, 4, 4, WIDTH), self.w.gradient
        tw.conv_backward_weights(dy, self._x, dw.shape, **self._window, out=dw)
        tw.reduce(dy, "sum", axis=0, out=self.positions.gradient)


class AdamW:
    """It moves all the parameters into one array, so that a step is a few long calls."""

    def __init__(self, parameters: tuple[Parameter, ...]) -> None:
        self._values = np.concatenate([parameter.value.ravel() for parameter in parameters])
        self._gradients, self._mean, self._square = np.zeros((3, len(self._values)), DTYPE)
        self._steps = start = 0
        for parameter in parameters:
            part, shape = slice(start, start + parameter.value.size), parameter.value.shape
            parameter.value = self._values[part].reshape(shape)
            parameter.gradient = self._gradients[part].reshape(shape)
            start = part.stop

    def descend(self, rate: float) -> None:
        values, gradients, mean, square = self._values, self._gradients, self._mean, self._square
        beta1, beta2 = BETAS
        tw.elementwise(gradients, [post.linear(1 - beta1), post.add(mean, beta1)], out=mean)
        steps = ["square", post.linear(1 - beta2), post.add(square, beta2)]
        tw.elementwise(gradients, steps, out=square)

        self._steps += 1
        weight1, weight2 = (1 - beta**self._steps for beta in BETAS)  # both averages began at 0
        inverse = ["sqrt", post.linear(weight2**-0.5, 1e-8), "reciprocal"]
        change = [post.multiply(mean), post.linear(-rate / weight1)]
        tw.elementwise(square, [*inverse, *change, post.add(values, 1 - rate * DECAY)], out=values)


class Network:
    def __init__(self, rng: np.random.Generator) -> None:
        self.embedding, blocks = Embedding(rng), [block(rng) for _ in range(DEPTH)]
        self.body = Chain(*blocks, LayerNorm(), Mean(), Linear(rng, WIDTH, CLASSES))
        self.parameters = self.embedding.parameters + self.body.parameters
        self.optimiser = AdamW(self.parameters)

    def scores(self, images: Array) -> Array:
        return self.body.forward(self.embedding.forward(images))

    def learn(self, batch: Digits, rate: float) -> float:
        """Take one step, and return the loss before it."""
        loss, gradient = cross_entropy(self.scores(batch.images), batch.labels)
        self.embedding.backward(self.body.backward(gradient))
        self.optimiser.descend(rate)
        return loss


def seconds_outside(work: Callable[[], object]) -> tuple[float, float]:
    """The seconds that some work spends outside Tilewright's functions, and in all."""
    inside = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments, **keywords)
            inside.append(time.perf_counter() - start)
            return result

        return call

    functions = inspect.getmembers(tw, inspect.isfunction)
    with mock.patch.multiple(tw, **{name: timed(function) for name, function in functions}):
        start = time.perf_counter()
        work()
        total = time.perf_counter() - start
    return total - sum(inside), total


def main() -> None:
    arguments = parse_arguments(__doc__, epochs=20)
    rng = np.random.default_rng(arguments.seed)
    train = fit(network := Network(rng), PEAK_RATE, arguments, rng)

    losses = []  # of one more epoch, whose rate of 0 leaves the network as it is
    outside, total = seconds_outside(
        lambda: losses.extend(network.learn(batch, rate=0) for batch in batches(train, rng))
    )
    print(
        f"A step takes {1000 * total / len(losses):.1f} ms, "
        f"of which {outside / total:.1%} is spent outside Tilewright's calls."
    )


if __name__ == "__main__":
    main()
