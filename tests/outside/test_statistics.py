"""Batch normalization and reductions beside PyTorch and ONNX Runtime, on seeded random problems."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import relative_error
from tests.support.outside import require_module

SEEDS = range(8)


def random_tensor(rng):
    """Of rank 2 to 5, with its channels first or last in memory."""
    batch, channels, *space = rng.integers(2, (9, 40, 12, 12, 5)[: rng.integers(2, 6)])
    x = 1 + 2 * rng.standard_normal((batch, *space, channels), np.float32)
    return np.moveaxis(x, -1, 1).copy(rng.choice(["C", "K"]))


def run_onnx_node(kind, inputs, results, **attributes):
    """`results` has an array of the right type for each output."""
    helper, runtime = require_module("onnx.helper"), require_module("onnxruntime")

    def described(arrays):
        types = {name: helper.np_dtype_to_tensor_dtype(a.dtype) for name, a in arrays.items()}
        return [helper.make_tensor_value_info(name, type_, None) for name, type_ in types.items()]

    outputs = {f"y{i}": result for i, result in enumerate(results)}
    node = helper.make_node(kind, list(inputs), list(outputs), **attributes)
    graph = helper.make_graph([node], kind, described(inputs), described(outputs))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    return runtime.InferenceSession(model.SerializeToString()).run(None, inputs)


def assert_close(ours, theirs):
    for actual, expected in zip(ours, theirs, strict=True):
        assert actual.shape == tuple(expected.shape)
        assert relative_error(actual, np.asarray(expected)) < 1e-5


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_and_its_gradients_are_pytorchs(seed, training, torch):
    rng = np.random.default_rng(seed)
    x = random_tensor(rng)
    dy = rng.standard_normal(x.shape, np.float32).astype(x.dtype)
    scale, shift, mean, variance = rng.uniform(0.5, 2, (4, x.shape[1])).astype(np.float32)
    leaves = [torch.tensor(array, requires_grad=True) for array in (x, scale, shift)]
    given = {} if training else {"mean": mean, "variance": variance}
    theirs = torch.nn.functional.batch_norm(
        leaves[0], torch.tensor(mean), torch.tensor(variance), *leaves[1:], training, eps=1e-3
    ).relu()

    options = {"scale": scale, "shift": shift, "epsilon": 1e-3, "post_ops": "relu"}
    y, mean, variance = tw.batch_norm(x, **given, **options)
    gradients = tw.batch_norm_backward(
        dy, x, mean=mean, variance=variance, training=training, **options
    )

    assert_close([y], [theirs.detach()])
    assert_close(gradients, torch.autograd.grad(theirs, leaves, torch.tensor(dy)))


@pytest.mark.parametrize("momentum", [0.1, 0.7, None])
def test_running_statistics_are_pytorchs(momentum, torch, rng):
    layer, running = torch.nn.BatchNorm1d(6, momentum=momentum), tw.RunningStatistics(6, momentum)
    for rows in (2, 9, 30):
        x = rows + rng.standard_normal((rows, 6), np.float32)
        layer(torch.tensor(x))
        running.update(*tw.batch_norm(x)[1:], count=rows)
    assert_close([running.mean, running.variance], [layer.running_mean, layer.running_var])


@pytest.mark.parametrize("seed", SEEDS)
def test_batch_norm_is_onnx_runtimes(seed):
    rng = np.random.default_rng(seed)
    x = random_tensor(rng)
    scale, shift, mean, variance = rng.uniform(0.5, 2, (4, x.shape[1])).astype(np.float32)
    inputs = {"x": x, "scale": scale, "shift": shift, "mean": mean, "variance": variance}
    y = tw.batch_norm(**inputs).y
    assert_close([y], run_onnx_node("BatchNormalization", inputs, [y]))

    running = tw.RunningStatistics(len(mean), momentum=0.1, ddof=0)
    running.mean, running.variance = mean, variance
    y, *measured = tw.batch_norm(x, scale=scale, shift=shift)
    running.update(*measured, count=x.size // len(mean))
    theirs = run_onnx_node("BatchNormalization", inputs, [y] * 3, training_mode=1, momentum=0.9)
    assert_close([y, running.mean, running.variance], theirs)


@pytest.mark.parametrize("seed", SEEDS)
def test_reductions_and_their_gradients_are_pytorchs(seed, torch):
    rng = np.random.default_rng(seed)
    x = random_tensor(rng)
    axes = tuple(rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)].tolist())
    leaf = torch.tensor(x, requires_grad=True)
    peers = {"sum": torch.sum, "mean": torch.mean, "min": torch.amin, "max": torch.amax}
    for kind, peer in peers.items():
        theirs = peer(leaf, axes)
        dy = rng.standard_normal(theirs.shape, np.float32)
        assert_close(
            [tw.reduce(x, kind, axes), tw.reduce_backward(dy, x, kind, axes)],
            [theirs.detach(), *torch.autograd.grad(theirs, leaf, torch.tensor(dy))],
        )
    assert_close(tw.moments(x, axes, ddof=1), torch.var_mean(leaf.detach(), axes)[::-1])


@pytest.mark.parametrize("seed", SEEDS)
def test_reductions_are_onnx_runtimes(seed):
    rng = np.random.default_rng(seed)
    x = random_tensor(rng).round()  # with many ties
    axes = rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)]
    for kind in ("sum", "mean", "min", "max"):
        y = tw.reduce(x, kind, axes, keepdims=True)
        assert_close([y], run_onnx_node(f"Reduce{kind.title()}", {"x": x, "axes": axes}, [y]))
    for kind, node in {"argmin": "ArgMin", "argmax": "ArgMax"}.items():
        y = tw.reduce(x, kind, axes[0], keepdims=True)
        np.testing.assert_array_equal(y, *run_onnx_node(node, {"x": x}, [y], axis=axes[0]))
