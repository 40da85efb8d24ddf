"""Softmax, the norms, attention and transposed convolution beside PyTorch and its autograd."""

import numpy as np
import pytest

import tilewright as tw
from tests.outside.test_statistics import random_tensor
from tests.support.checks import relative_error
from tests.support.outside import require_module
from tests.support.pooling import pick

torch = require_module("torch")
F = torch.nn.functional

each_seed = pytest.mark.parametrize("seed", range(8))
ACTIVATIONS = {(): lambda y: y, "silu": F.silu, "gelu": F.gelu}


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def assert_same(ours, function, arrays, dy):
    """`ours` are the result and the gradient for each array. PyTorch computes in float64."""
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    y = function(*leaves)
    theirs = y.detach(), *torch.autograd.grad(y, leaves, torch.tensor(dy).double())
    for i, (actual, expected) in enumerate(zip(ours, theirs, strict=True)):
        assert (actual.shape, actual.dtype) == (expected.shape, np.float32)
        assert relative_error(actual, expected.numpy()) < 1e-5, f"result {i}"


@each_seed
@pytest.mark.parametrize("log", [False, True])
def test_softmax(log, seed):
    rng = np.random.default_rng(seed)
    x = random_tensor(rng)
    axis, dy = int(rng.integers(-x.ndim, x.ndim)), normal(rng, *x.shape)
    theirs = F.log_softmax if log else F.softmax

    y = tw.softmax(x, axis, log=log)
    assert_same([y, tw.softmax_backward(dy, y, axis, log=log)], lambda x: theirs(x, axis), [x], dy)


def check_norm(rng, forward, backward, theirs, x, shape, **options):
    (scale, shift), dy = normal(rng, 2, *shape), normal(rng, *x.shape)
    epsilon, post_ops = pick(rng, 1e-5, 0.1), pick(rng, *ACTIVATIONS)
    options |= {"scale": scale, "shift": shift, "epsilon": epsilon, "post_ops": post_ops}

    y, mean, variance = forward(x, **options)
    ours = y, *backward(dy, x, mean=mean, variance=variance, **options)
    assert_same(ours, lambda *a: ACTIVATIONS[post_ops](theirs(*a, epsilon)), [x, scale, shift], dy)


@each_seed
@pytest.mark.parametrize("center", [True, False], ids=["layer", "rms"])
def test_layer_norm(center, seed):
    def theirs(x, scale, shift, epsilon):
        if center:
            return F.layer_norm(x, scale.shape, scale, shift, epsilon)
        return F.rms_norm(x, scale.shape, scale, epsilon) + shift

    rng = np.random.default_rng(seed)
    x = random_tensor(rng)
    axis = range(first := int(rng.integers(1, x.ndim)), x.ndim)
    functions = tw.layer_norm, tw.layer_norm_backward, theirs
    check_norm(rng, *functions, x, x.shape[first:], axis=axis, center=center)


@each_seed
@pytest.mark.parametrize("is_instance", [False, True], ids=["group", "instance"])
def test_group_norm(is_instance, seed):
    def theirs(x, scale, shift, epsilon):
        if is_instance:
            return F.instance_norm(x, weight=scale, bias=shift, eps=epsilon)
        return F.group_norm(x, groups, scale, shift, epsilon)

    rng = np.random.default_rng(seed)
    groups, space = int(rng.integers(1, 9)), rng.integers(3, 12, rng.integers(is_instance, 4))
    channels = groups * (1 if is_instance else int(rng.integers(3, 7)))
    x = np.moveaxis(1 + normal(rng, 3, *space, channels), -1, 1).copy(pick(rng, "C", "K"))
    check_norm(rng, tw.group_norm, tw.group_norm_backward, theirs, x, [channels], groups=groups)


@each_seed
@pytest.mark.parametrize("masking", ["none", "causal", "bool", "float"])
def test_attention(masking, seed):
    """Some boolean masks leave a query nothing to attend to."""
    rng = np.random.default_rng(seed)
    (shared, group), (queries, keys) = rng.integers(1, 4, 2), rng.integers(2, 150, 2)
    size, value_size, batch = pick(rng, 5, 16, 64), pick(rng, 7, 32), pick(rng, 2, 2, 1)
    q, dy = (normal(rng, 2, queries, shared * group, n).swapaxes(1, 2) for n in (size, value_size))
    k, v = (normal(rng, batch, shared, keys, n) for n in (size, value_size))
    scores = normal(rng, *(pick(rng, n, n, 1) for n in (*q.shape[:3], keys)))
    mask, scale = {"bool": scores > -1, "float": scores}.get(masking), pick(rng, None, 0.1)
    options = {"mask": mask, "causal": masking == "causal", "scale": scale}

    def theirs(*arrays):
        own = None if mask is None else torch.tensor(mask if masking == "bool" else np.double(mask))
        return F.scaled_dot_product_attention(
            *arrays, own, is_causal=masking == "causal", scale=scale, enable_gqa=True
        )

    y, log_sum = tw.attention(q, k, v, **options)
    gradients = tw.attention_backward(dy, q, k, v, y=y, log_sum=log_sum, **options)
    assert_same([y, *gradients], theirs, [q, k, v], dy)


@each_seed
def test_conv_transpose(seed):
    rng = np.random.default_rng(seed)
    rank, groups, post_ops = 1 + seed % 3, pick(rng, 1, 1, 3), pick(rng, *ACTIVATIONS)
    stride, dilation, taps = rng.integers(1, 4, (3, rank)).tolist()
    window = {"stride": stride, "dilation": dilation, "groups": groups}
    window["padding"] = rng.integers(0, 2, rank).tolist()
    window["output_padding"] = rng.integers(np.maximum(stride, dilation)).tolist()
    x, w = normal(rng, 2, 6, *rng.integers(3, 8, rank)), normal(rng, 6, 4, *taps)
    bias, function = normal(rng, 4 * groups), getattr(F, f"conv_transpose{rank}d")

    def theirs(x, w):
        return ACTIVATIONS[post_ops](function(x, w, torch.tensor(bias).double(), **window))

    y = tw.conv_transpose(x, w, bias, post_ops=post_ops, **window)
    dy = normal(rng, *y.shape)
    gradients = tw.conv_transpose_backward(dy, x, w, bias, post_ops=post_ops, **window)
    assert_same([y, *gradients], theirs, [x, w], dy)
