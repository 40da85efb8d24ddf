"""The functions on tensors, and the operators under them."""

import ctypes
from functools import partial

import numpy as np
import pytest

import tilewright as tw
from tests.support.outside import require_module

torch = require_module("torch")
twt = require_module("tilewright.interop.torch")
TorchDispatchMode = require_module("torch.utils._python_dispatch").TorchDispatchMode

X, W, BIAS, VECTOR = (2, 4, 3, 4), (2, 2, 3, 2), (2,), (4,)


def norm(name, *arguments, **options):
    def function(module, x, scale=None, shift=None):
        return getattr(module, name)(x, *arguments, scale=scale, shift=shift, **options)[0]

    return function


def masked(module, q, k, v, mask):
    return module.attention(q, k, v, mask=mask, causal=True, scale=0.7)[0]


def given(module, x, scale):
    mean, variance = torch.arange(1.0, 9).double().view(2, 4)
    return module.batch_norm(x, scale=scale, mean=mean, variance=variance)[0]


def plain(name, *arguments, **options):
    def function(module, *tensors):
        extra = {"convention": "pytorch"} if (module, name) == (tw, "pool") else {}
        return getattr(module, name)(*tensors, *arguments, **options, **extra)

    return function


# Each is a function of (tw or twt, *arrays), with the arrays' shapes. Two words name a variant.
SMOOTH = {
    "conv": (plain("conv", stride=(2, 1), padding=((1, 0), (2, -1)), groups=2), X, W, BIAS),
    "conv same": (plain("conv", padding="same", padding_mode="reflect"), (1, 2, 6), (3, 2, 4)),
    "conv_transpose": (
        plain("conv_transpose", stride=(2, 1), dilation=(1, 2), output_padding=1, padding=1),
        (1, 2, 3, 3),
        W,
        BIAS,
    ),
    "max": (plain("pool", "max", 3, stride=2, padding=1, ceil=True), X),
    "average": (plain("pool", "average", 2, ceil=True, divisor="valid"), X),
    "adaptive": (plain("pool", "average", output_size=(3, None)), X),
    "batch_norm": (norm("batch_norm"), X, VECTOR, VECTOR),
    "batch_norm last": (norm("batch_norm", axis=-1), (3, 2, 4), VECTOR, VECTOR),
    "batch_norm given": (given, X, VECTOR),
    "batch_norm vector": (norm("batch_norm", axis=0), VECTOR, VECTOR, VECTOR),
    "layer_norm": (norm("layer_norm", axis=(1, 3)), X, (4, 4), (4, 4)),
    "layer_norm rms": (norm("layer_norm", center=False, epsilon=0.1), (3, 4), VECTOR),
    "layer_norm all": (norm("layer_norm", axis=None), (3, 2), (3, 2), (3, 2)),
    "group_norm": (norm("group_norm", 2), X, VECTOR, VECTOR),
    "group_norm last": (norm("group_norm", 2, axis=-1), (2, 3, 4)),
    "group_norm unbatched": (norm("group_norm", 2, axis=0), (4, 3), VECTOR, VECTOR),
    "softmax": (plain("softmax", 1), X),
    "softmax log": (plain("softmax", (0, -1), log=True), (2, 3, 4)),
    "resize": (plain("resize", (5, 3), align_corners=True), X),
    "resize scaled": (plain("resize", scales=0.7, mode="cubic", antialias=True), (1, 2, 9)),
    "mean": (plain("reduce", "mean", (0, -1)), X),
    "moments": (plain("moments", (0, 2), keepdims=True, ddof=1), X),
    "pad": (plain("pad", (0, 0, (2, -1), 1), mode="wrap"), X),
    "pad value": (plain("pad", 1, value=2), (2, 3)),
}
ONCE_DIFFERENTIABLE = {
    "l2": (plain("pool", "l2", 2, ceil=True), X),
    "batch_norm fused": (norm("batch_norm", post_ops="relu"), X, VECTOR, VECTOR),
    "layer_norm fused": (norm("layer_norm", post_ops="gelu"), (3, 4), VECTOR, VECTOR),
    "group_norm fused": (norm("group_norm", 4, post_ops="silu"), (2, 4, 3), VECTOR, VECTOR),
    "attention": (masked, X, (1, 2, 5, 4), (2, 2, 5, 3), (4, 1, 5)),
    "attention matrices": (masked, (3, 4), (5, 4), (2, 1, 5, 2), (2, 1, 3, 5)),
    "min": (plain("reduce", "min", 1, keepdims=True), X),
    "elementwise": (plain("elementwise", [tw.post.linear(2, 1), "silu"]), X),
}
POSITIONS = {
    "argmax": (plain("reduce", "argmax", 1), X),
    "indices": (plain("pool", "max", 2, return_indices=True), X),
}
DIFFERENTIABLE = SMOOTH | ONCE_DIFFERENTIABLE
ALL = DIFFERENTIABLE | POSITIONS


def problem(name):
    function, *shapes = ALL[name]
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    if tensors[0].ndim == 4:
        tensors[0] = tensors[0].to(memory_format=torch.channels_last)
    return partial(function, twt), [tensor.requires_grad_() for tensor in tensors]


def each(results):
    return results if isinstance(results, tuple) else (results,)


@pytest.mark.parametrize("name", ALL)
def test_results_are_those_of_the_numpy_functions(name):
    function, tensors = problem(name)

    expected = ALL[name][0](tw, *(tensor.detach().numpy() for tensor in tensors))

    for actual, wanted in zip(each(function(*tensors)), each(expected), strict=True):
        torch.testing.assert_close(actual, torch.from_numpy(wanted), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradcheck(name):
    assert torch.autograd.gradcheck(*problem(name))


@pytest.mark.parametrize("name", SMOOTH)
def test_gradgradcheck(name):
    assert torch.autograd.gradgradcheck(*problem(name), fast_mode=True)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_create_graph_leaves_the_gradients_as_they_are(name):
    function, tensors = problem(name)
    y = each(function(*tensors))[-1]
    gradients = partial(torch.autograd.grad, y, tensors, torch.randn_like(y))

    torch.testing.assert_close(gradients(create_graph=True), gradients(), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("name", ONCE_DIFFERENTIABLE)
def test_a_second_derivative_that_is_not_offered_is_an_error(name):
    function, tensors = problem(name)

    with pytest.raises(tw.UnsupportedError, match="no second derivative"):
        torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_torch_func_gives_the_gradients_of_autograd(name):
    function, tensors = problem(name)

    def loss(*tensors):
        return each(function(*tensors))[0].sin().sum()

    actual = torch.func.grad(loss, tuple(range(len(tensors))))(*tensors)

    torch.testing.assert_close(actual, torch.autograd.grad(loss(*tensors), tensors))


def test_gradients_for_each_sample():
    def per_sample(conv):
        gradient = torch.func.grad(lambda w, x: conv(x[None], w, groups=2).square().sum())
        return torch.vmap(gradient, (None, 0))(w, x)

    x, w = torch.randn(X), torch.randn(W)

    torch.testing.assert_close(per_sample(twt.conv), per_sample(torch.conv2d))


def test_given_statistics_have_no_gradient():
    mean = torch.zeros(VECTOR, requires_grad=True)
    y = twt.batch_norm(torch.ones(X), mean=mean, variance=torch.ones(VECTOR)).y

    with pytest.raises(tw.UnsupportedError, match="no gradient for mean"):
        y.sum().backward()


class Recorder(TorchDispatchMode):
    """Keeps each call of an operator, ours or PyTorch's."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.calls.append((operator, arguments))
        return operator(*arguments, **keywords or {})


def calls_of(name):
    function, tensors = problem(name)
    with Recorder() as recorder:
        y = each(function(*tensors))[0]
        if y.requires_grad:
            y.backward(torch.randn_like(y))
    return recorder.calls


@pytest.mark.parametrize("name", [name for name in ALL if " " not in name])
def test_opcheck_of_every_operator_that_a_step_calls(name):
    calls = [call for call in calls_of(name) if call[0].namespace == "tilewright"]
    assert calls

    for operator, arguments in calls:
        is_last = "backward" in operator.name() and (name not in SMOOTH or "norm" in name)
        is_last = is_last or operator.name() == "tilewright::conv_backward"
        fresh = [
            a.detach().clone().requires_grad_(not is_last) if torch.is_tensor(a) else a
            for a in arguments
        ]
        torch.library.opcheck(operator, fresh)


@pytest.mark.parametrize(
    "name", ["conv", "max", "batch_norm", "layer_norm", "softmax", "resize", "pad"]
)
def test_pytorch_copies_no_tensor(name):
    used = {operator.name() for operator, _ in calls_of(name)}

    assert not used & {"aten::clone", "aten::copy_", "aten::_to_copy"}


@pytest.mark.usefixtures("any_size")  # which leaves no launch behind
def test_kernels_use_the_memory_of_the_tensors(monkeypatch):
    x, w = torch.randn(2, 3, 9, 18)[..., 1::2], torch.randn(4, 3, 3, 3)
    seen = []
    monkeypatch.setattr(
        "tilewright.cpu.threading.program.Program.run",
        lambda _, *buffers: seen.extend(map(ctypes.addressof, buffers)),
    )

    y = twt.conv(x, w)

    assert seen == [x.data_ptr(), w.data_ptr(), y.data_ptr()]
    assert all(tensor.untyped_storage().resizable() for tensor in (x, w, y))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_keep_their_type(dtype):
    require_module("ml_dtypes")
    x = torch.randint(-3, 4, X).to(dtype).requires_grad_()
    w = torch.randint(-3, 4, W).to(dtype).requires_grad_()

    y, expected = twt.conv(x, w, groups=2), torch.nn.functional.conv2d(x, w, groups=2)

    torch.testing.assert_close(y, expected, rtol=0, atol=0)
    gradients = [torch.autograd.grad(result.sum(), (x, w)) for result in (y, expected)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    assert [part.dtype for part in twt.batch_norm(x)] == [dtype, torch.float32, torch.float32]


@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
def test_float32_parameters_keep_their_range_beside_float16_data(name):
    x = torch.full((1, 1, 1024), 2.0**-10, dtype=torch.float16)
    w, bias = (
        torch.full((1, 1, 1), 102400.0, requires_grad=True),
        torch.zeros(1, requires_grad=True),
    )

    y = getattr(twt, name)(x, w, bias)
    dbias = torch.autograd.grad(y, bias, torch.full_like(y, 128), retain_graph=True)[0]
    dw = torch.autograd.grad(y, w, torch.full_like(y, 2.0**-24) * (torch.arange(1024) == 0))[0]

    assert (y == 100).all() and (dbias.item(), dw.item()) == (2.0**17, 2.0**-34)


def test_the_variance_of_float16_is_float32():
    x = torch.tensor([-512, 512], dtype=torch.float16, requires_grad=True)
    variance = twt.moments(x).variance
    variance.backward()

    assert (variance.item(), x.grad.tolist()) == (512**2, [-512, 512])


def test_an_average_and_a_sum_let_their_input_change_afterwards():
    leaf = torch.randn(X, requires_grad=True)
    x = leaf * 1
    x += twt.pool(x, "average") + twt.reduce(x, "mean")

    x.sum().backward()

    torch.testing.assert_close(leaf.grad, torch.full(X, 3.0))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x, w: twt.conv(x, w), tw.ShapeError, "4 channels"),
        (lambda x, w: twt.conv(x, w[0]), tw.ShapeError, "need 4 axes"),
        (lambda x, w: twt.conv(x[0, 0], w), tw.ShapeError, "1 to 3 spatial axes"),
        (lambda x, w: twt.conv(x, w, groups=2, dilation=9), tw.ShapeError, "window of 19"),
        (lambda x, w: twt.conv(x, w, stride=0), tw.ArgumentError, "stride must be at least 1"),
        (lambda x, w: twt.conv(x.long(), w), tw.DTypeError, "floating-point"),
        (lambda x, w: twt.conv_transpose(x, w, output_padding=1), tw.ArgumentError, "below"),
        (lambda x, w: twt.pool(x, "median", 2), tw.ArgumentError, "kind"),
        (lambda x, w: twt.pool(x, "max", stride=2), tw.ArgumentError, "window size"),
        (lambda x, w: twt.pool(x, "max", output_size=-1), tw.ArgumentError, "at least 0"),
        (lambda x, w: twt.batch_norm(x, axis=4), tw.ShapeError, "no axis 4"),
        (lambda x, w: twt.layer_norm(x, scale=w), tw.ShapeError, "scale"),
        (lambda x, w: twt.group_norm(x, 3), tw.ShapeError, "divide into 3 groups"),
        (lambda x, w: twt.group_norm(x, 1.5), tw.ArgumentError, "groups"),
        (lambda x, w: twt.softmax(x, (1, -3)), tw.ArgumentError, "twice"),
        (lambda x, w: twt.softmax(x.long()), tw.DTypeError, "floating-point"),
        (lambda x, w: twt.attention(x, w, w), tw.ShapeError, "same size"),
        (lambda x, w: twt.attention(x, x.sum(), x[0, 0, 0]), tw.ShapeError, "heads, length, size"),
        (lambda x, w: twt.attention(x, x, x.repeat(2, 1, 1, 1)), tw.ShapeError, "broadcast"),
        (lambda x, w: twt.attention(x, x, x, mask=x[0, 0, 0, :3].long()), tw.DTypeError, "mask"),
        (lambda x, w: twt.attention(x, x, None), tw.DTypeError, "v must be a torch.Tensor"),
        (lambda x, w: twt.resize(x), tw.ArgumentError, "needs a size"),
        (lambda x, w: twt.resize(x, scales=np.nan), tw.ArgumentError, "positive scales"),
        (lambda x, w: twt.resize(x, (2, 2.5)), tw.ArgumentError, "size"),
        (lambda x, w: twt.resize(x, -1), tw.ArgumentError, "at least 0"),
        (lambda x, w: twt.resize(x, 2, mode="bilinear"), tw.ArgumentError, "'linear'"),
        (lambda x, w: twt.pad(x, -3), tw.ShapeError, "take more"),
        (lambda x, w: twt.elementwise(x, tw.post.add(np.ones(1))), tw.UnsupportedError, "array"),
        (lambda x, w: twt.reduce([1.0], "sum"), tw.DTypeError, "x must be a torch.Tensor"),
        (lambda x, w: twt.conv(x, w.numpy()), tw.DTypeError, "w must be a torch.Tensor"),
        (lambda x, w: torch.func.jvp(twt.elementwise, (x,), (x,)), tw.UnsupportedError, "forward"),
        (lambda x, w: twt.convert(x), tw.ArgumentError, "Module"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call(torch.ones(X), torch.ones(W))


@pytest.mark.parametrize("weights", [W, W[1:]])
def test_a_wrong_shape_is_a_runtime_error_as_in_pytorch(weights):
    with pytest.raises(RuntimeError, match="conv: "):
        twt.conv(torch.ones(X), torch.ones(weights))
