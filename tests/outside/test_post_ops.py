"""Post-ops, padding and padding modes beside PyTorch's."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.outside import require_module
from tilewright import post

torch = require_module("torch")
F = torch.nn.functional
SLOPES = np.linspace(-1, 1, 5)
MODES = {"edge": "replicate", "reflect": "reflect", "wrap": "circular"}

PEERS = [
    (post.relu(), F.relu),
    (post.leaky_relu(), F.leaky_relu),
    (post.prelu(SLOPES), lambda x: F.prelu(x, torch.from_numpy(SLOPES))),
    (post.bounded_relu(6), F.relu6),
    (post.clip(-1, 1), F.hardtanh),
    (post.elu(1.5), lambda x: F.elu(x, 1.5)),
    (post.sigmoid(), F.sigmoid),
    (post.hard_sigmoid(), F.hardsigmoid),
    (post.tanh(), F.tanh),
    (post.softplus(0.5, 2), lambda x: F.softplus(x, beta=2, threshold=99)),
    (post.softsign(), F.softsign),
    (post.silu(), F.silu),
    (post.hard_swish(), F.hardswish),
    (post.mish(), F.mish),
    (post.gelu(), F.gelu),
    (post.gelu("tanh"), lambda x: F.gelu(x, approximate="tanh")),
    (post.erf(), torch.erf),
    (post.abs(), torch.abs),
    (post.sqrt(), torch.sqrt),
    (post.exp(), torch.exp),
    (post.exp(2), torch.exp2),
    (post.log(), torch.log),
    (post.log(10), torch.log10),
    (post.power(-1), torch.reciprocal),
    (post.power(2), torch.square),
    (post.power(3), lambda x: x**3),
]


def with_gradients(function, rng, *arrays):
    """PyTorch's result, a random gradient for it, and the gradients for the arrays."""
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    y = function(*tensors)
    y.backward(torch.from_numpy(dy := rng.standard_normal(y.shape)))
    return y.detach().numpy(), dy, *(tensor.grad.numpy() for tensor in tensors)


@pytest.mark.parametrize(("step", "peer"), PEERS, ids=[step.kind for step, _ in PEERS])
def test_values_and_gradients_agree_even_at_kinks(step, peer, rng):
    x = 3 * rng.standard_normal((100, 5))
    x[:6] = np.array([-3, -1, 0, 1, 3, 6])[:, None]

    y, dy, dx = with_gradients(peer, rng, x)

    np.testing.assert_allclose(tw.elementwise(x, step), y, rtol=1e-13, atol=1e-14)
    # PyTorch's slope for hard_sigmoid is 1/6 in float32, whatever the type.
    rtol = 1e-7 if step.kind == "hard_sigmoid" else 1e-13
    np.testing.assert_allclose(tw.elementwise_backward(dy, x, step), dx, rtol=rtol, atol=1e-14)


@pytest.mark.parametrize("mode", MODES)
def test_padding_modes_of_convolutions_agree(mode, rng):
    x, w, bias = (rng.standard_normal(shape) for shape in [(2, 3, 9, 8), (4, 3, 3, 3), (4,)])
    window = {"padding": [(1, 3), (2, 0)], "stride": 2, "padding_mode": mode}

    def peer(x, w, bias):
        return F.conv2d(F.pad(x, (2, 0, 1, 3), MODES[mode]), w, bias, stride=2)

    y, dy, *gradients = with_gradients(peer, rng, x, w, bias)

    ours = [
        tw.conv(x, w, bias, **window),
        tw.conv_backward_data(dy, w, x.shape, **window),
        *tw.conv_backward_weights(dy, x, w.shape, with_bias=True, **window),
    ]
    for actual, expected in zip(ours, [y, *gradients], strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12)
