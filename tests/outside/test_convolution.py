"""The convolutions beside PyTorch."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import relative_error


def three_directions(x, w, dy, **window):
    return (
        tw.conv(x, w, **window),
        tw.conv_backward_data(dy, w, x.shape, **window),
        tw.conv_backward_weights(dy, x, w.shape, **window),
    )


def channels_last(array):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


@pytest.fixture(scope="module")
def resnet18_layers(torch, resnet18_weights, photograph):
    """Each convolution's window, and its x, w, dy, y, dx and dw in one real training step."""
    functional, layers = torch.nn.functional, {}
    weights = {name: torch.tensor(array) for name, array in resnet18_weights.items()}

    def conv_and_norm(x, conv, norm, stride=1):
        x, w = x.clone(), weights[f"{conv}.weight"].requires_grad_()  # a clone has its own gradient
        window = {"stride": stride, "padding": w.shape[-1] // 2}
        y = functional.conv2d(x, w, **window)
        x.retain_grad(), y.retain_grad()
        layers[conv] = window, x, w, y
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(y, *(weights[f"{norm}.{part}"] for part in parts))

    x = conv_and_norm(torch.tensor(photograph, requires_grad=True), "conv1", "bn1", 2).relu()
    x = functional.max_pool2d(x, 3, 2, 1)
    for block in (f"layer{stage}.{i}" for stage in range(1, 5) for i in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = conv_and_norm(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1).relu()
        if shrinks:
            x = conv_and_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = (x + conv_and_norm(y, f"{block}.conv2", f"{block}.bn2")).relu()
    logits = functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])
    assert 281 <= logits.argmax() <= 285, "the network should see one of ImageNet's cats"
    functional.cross_entropy(logits, torch.tensor([281])).backward()
    return {
        name: (window, *(t.detach().numpy() for t in (x, w, y.grad, y, x.grad, w.grad)))
        for name, (window, x, w, y) in layers.items()
    }


def test_every_convolution_of_resnet18_on_a_photograph(resnet18_layers):
    assert len(resnet18_layers) == 20
    for name, (window, x, w, dy, *from_torch) in resnet18_layers.items():
        in_float64 = (array.astype(np.float64) for array in (x, w, dy))
        exact = three_directions(*in_float64, **window, algorithm="reference")
        for arrange in (np.ascontiguousarray, channels_last):
            ours = three_directions(arrange(x), w, arrange(dy), **window)
            for i, result in enumerate(("y", "dx", "dw")):
                context = f"{result} of {name}, {arrange.__name__}"
                assert relative_error(ours[i], from_torch[i]) <= 1e-5, context
                assert relative_error(ours[i], exact[i]) <= 5e-6, context


@pytest.mark.parametrize("seed", range(24))
def test_random_problems(seed, torch):
    rng = np.random.default_rng(seed)
    rank, dtype, groups = 1 + seed % 3, rng.choice(["float32", "float64"]), rng.choice([1, 1, 2, 9])
    taps, stride, dilation = rng.integers(1, [[5], [4], [3]], (3, rank))
    padding = rng.integers(0, 4, rank)
    slack = rng.integers(0, 40 // rank, rank)
    sizes = (taps - 1) * dilation + 1 + slack
    depth, filters = rng.choice([1, 1, 3, 8, 19], 2)
    x = rng.standard_normal((rng.integers(1, 4), groups * depth, *sizes)).astype(dtype)
    w = rng.standard_normal((groups * filters, depth, *taps)).astype(dtype)
    bias, back_bias = (rng.standard_normal(groups * n).astype(dtype) for n in (filters, depth))
    window = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    window = {name: value.tolist() for name, value in window.items()}
    back_window = window | {"output_padding": ((slack + 2 * padding) % stride).tolist()}

    def in_torch(name, arrays, options):
        tensors = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays]
        return getattr(torch.nn.functional, f"{name}{rank}d")(*tensors, **options), tensors

    y, tensors = in_torch("conv", (x, w, bias), window)
    dy = rng.standard_normal(y.shape).astype(dtype)
    y.backward(torch.tensor(dy, dtype=torch.float64))
    transposed, _ = in_torch("conv_transpose", (dy, w, back_bias), back_window)

    if seed % 2:
        x, dy = channels_last(x), channels_last(dy)
    ours = (
        tw.conv(x, w, bias, **window),
        tw.conv_transpose(dy, w, back_bias, **back_window),
        tw.conv_backward_data(dy, w, x.shape, **window),
        *tw.conv_backward_weights(dy, x, w.shape, with_bias=True, **window),
    )
    for actual, theirs in zip(ours, (y, transposed, *(t.grad for t in tensors)), strict=True):
        assert (actual.shape, actual.dtype) == (theirs.shape, dtype)
        assert relative_error(actual, theirs.detach().numpy()) <= 50 * np.finfo(dtype).eps
