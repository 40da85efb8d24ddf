"""Softmax, the norms, attention and resize on tensors, beside `torch.nn.functional`."""

import math

import pytest

import tilewright as tw
from tests.support.outside import require_module

torch = require_module("torch")
twt = require_module("tilewright.interop.torch")
F, assert_close = torch.nn.functional, torch.testing.assert_close

X, Q, KV = (3, 6, 5, 19), (2, 4, 9, 8), (2, 2, 11, 8)
KEPT = torch.arange(99).view(9, 11) % 3 > 0


def stock_attention(q, k, v, mask=None, **options):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)


# Ours, PyTorch's, and the shapes of their tensors.
PAIRS = {
    "softmax": (twt.softmax, lambda x: F.softmax(x, -1), X),
    "log softmax": (lambda x: twt.softmax(x, 1, log=True), lambda x: F.log_softmax(x, 1), X),
    "layer norm": (
        lambda x, w, b: twt.layer_norm(x, scale=w, shift=b, axis=(-2, -1)).y,
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        *(X, X[2:], X[2:]),
    ),
    "rms norm": (
        lambda x, w: twt.layer_norm(x, scale=w, center=False, epsilon=0.1).y,
        lambda x, w: F.rms_norm(x, w.shape, w, 0.1),
        *(X, X[3:]),
    ),
    "group norm": (
        lambda x, w, b: twt.group_norm(x, 2, scale=w, shift=b, post_ops="silu").y,
        lambda x, w, b: F.silu(F.group_norm(x, 2, w, b)),
        *(X, (6,), (6,)),
    ),
    "instance norm": (lambda x: twt.group_norm(x, 6).y, F.instance_norm, X),
    "causal attention": (
        lambda *qkv: twt.attention(*qkv, causal=True, scale=0.5).y,
        lambda *qkv: stock_attention(*qkv, is_causal=True, scale=0.5),
        *(Q, KV, KV),
    ),
    "masked attention": (
        lambda *qkv: twt.attention(*qkv, mask=KEPT).y,
        lambda *qkv: stock_attention(*qkv, KEPT),
        *(Q, KV, KV),
    ),
    "biased attention": (
        lambda q, k, v, bias: twt.attention(q, k, v, mask=bias).y,
        stock_attention,
        *(Q, KV, (2, 2, 11, 5), (4, 9, 11)),
    ),
    "self-attention": (lambda x: twt.attention(x, x, x).y, lambda x: stock_attention(x, x, x), Q),
    "bilinear": (
        lambda x: twt.resize(x, (2 * x.shape[2], 7), align_corners=True),
        lambda x: F.interpolate(x, (10, 7), mode="bilinear", align_corners=True),
        X,
    ),
    "bicubic": (
        lambda x: twt.resize(x, scales=(1.5, 0.4), mode="cubic", antialias=True),
        lambda x: F.interpolate(x, scale_factor=(1.5, 0.4), mode="bicubic", antialias=True),
        X,
    ),
    "nearest": (
        lambda x: twt.resize(x, scales=2, mode="nearest"),
        lambda x: F.interpolate(x, scale_factor=2),
        X,
    ),
}


def step(function, *tensors):
    """The result, and the gradient of each tensor."""
    y = function(*(leaves := [tensor.detach().requires_grad_() for tensor in tensors]))
    dy = torch.arange(y.numel()).view(y.shape) % 7 / 4 - 1  # exact in every type
    return y, *torch.autograd.grad(y, leaves, dy.to(y.dtype))


def assert_near(actual, expected, bound):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours.double(), theirs, rtol=0, atol=bound * theirs.abs().max().item())


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    ("dtype", "bound"),
    [
        (torch.float64, 1e-13),
        (torch.float32, 4e-6),
        (torch.float16, 2**-8),
        (torch.bfloat16, 2**-5),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", PAIRS)
def test_results_and_gradients_are_those_of_pytorch(name, dtype, bound, memory_format):
    require_module("ml_dtypes")
    ours, theirs, *shapes = PAIRS[name]
    x, *others = (torch.randn(shape).to(dtype) for shape in shapes)

    actual = step(ours, x.to(memory_format=memory_format), *others)

    assert_near(actual, step(theirs, *(tensor.double() for tensor in (x, *others))), bound)
    assert actual[0].dtype == dtype
    if "attention" not in name:
        assert all(tensor.is_contiguous(memory_format=memory_format) for tensor in actual[:2])


@pytest.mark.parametrize("name", PAIRS)
def test_autocast_changes_nothing(name):
    ours, _, *shapes = PAIRS[name]
    tensors = [torch.randn(shape) for shape in shapes]

    with torch.autocast("cpu"):
        actual = step(ours, *tensors)

    assert_close(actual, step(ours, *tensors), rtol=0, atol=0)


@pytest.mark.parametrize("name", PAIRS)
def test_one_compiled_graph_serves_every_batch_and_height(name):
    ours, _, *shapes = PAIRS[name]
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    is_height_free = name not in ("layer norm", "masked attention", "biased attention")
    for batch, more, stance in [(7, 0, "default"), (10, 3 * is_height_free, "fail_on_recompile")]:
        sizes = [(batch, s[1], s[2] + more, s[3]) if len(s) == 4 else s for s in shapes]
        tensors = [torch.randn(size) for size in sizes]

        with torch.compiler.set_stance(stance):
            assert_close(step(compiled, *tensors), step(ours, *tensors))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_block_of_all_the_functions_compiles(backend):
    def block(x, scale, bias):
        x = twt.group_norm(twt.resize(x, (2, 3)), 2, post_ops="silu").y
        tokens = twt.layer_norm(x.flatten(2).mT, scale=scale).y
        q, k, v = tokens.unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return twt.softmax(twt.attention(q, k, v, mask=bias).y.transpose(1, 2).flatten(2))

    x = torch.randn(2, 24, 5, 4).to(memory_format=torch.channels_last)
    tensors = x, torch.randn(24), torch.randn(2, 6, 6)
    compiled = torch.compile(block, backend=backend, fullgraph=True)

    assert_close(step(compiled, *tensors), step(block, *tensors))


@pytest.mark.parametrize("name", ["layer norm", "group norm", "causal attention"])
def test_float32_tensors_beside_float16_data_get_float32_gradients(name):
    ours, theirs, *shapes = PAIRS[name]
    x, *others = (torch.randn(shape) for shape in shapes)

    last = step(ours, x.half(), *others)[-1]  # the one that does not depend on a rounded y

    assert_near([last], step(theirs, *(t.double() for t in (x.half(), *others)))[-1:], 1e-5)


@pytest.mark.parametrize(
    ("name", "wanted", "results"),
    [
        ("layer norm", [0], ["dx"]),
        ("layer norm", [1, 2], ["dscale", "dshift"]),
        ("group norm", [2], ["dshift"]),
        ("biased attention", [0, 2], ["dq", "dv"]),
        ("biased attention", [3], []),
    ],
)
def test_only_the_gradients_that_autograd_needs_are_computed(name, wanted, results, planned):
    ours, theirs, *shapes = PAIRS[name]
    tensors = [torch.randn(s).double().requires_grad_(i in wanted) for i, s in enumerate(shapes)]
    ys, leaves = (ours(*tensors), theirs(*tensors)), [tensors[i] for i in wanted]

    assert_close(*(torch.autograd.grad(y.square().sum(), leaves) for y in ys))
    assert [name for plan in planned[1:] for name in plan.operation.outputs] == results


def test_heads_that_were_split_merge_again_without_a_copy():
    q, k, v = torch.randn(2, 9, 3, 4, 8, requires_grad=True).permute(2, 0, 3, 1, 4)

    y = twt.attention(q, k, v).y

    assert_close(y, stock_attention(q, k, v))
    for result in (y, *torch.autograd.grad(y.sum(), (q, k, v))):
        assert result.transpose(1, 2).is_contiguous()


def test_what_is_masked_moves_no_gradient_of_the_mask():
    ours, theirs, *shapes = PAIRS["biased attention"]
    q, k, v, bias = (torch.randn(shape).double() for shape in shapes)
    bias[:, :, 3] = bias[:, 5] = -math.inf  # a key that nothing sees, and a query that sees nothing
    expected = step(theirs, q, k, v, bias)
    k[:, :, 3] = v[:, :, 3] = q[:, :, 5] = math.nan

    assert_close(step(ours, q, k, v, bias), expected)


def test_a_scale_that_requires_a_gradient_is_refused():
    x = torch.randn(Q)

    with pytest.raises(tw.UnsupportedError, match="scale has no gradient"):
        twt.attention(x, x, x, scale=torch.ones((), requires_grad=True))


def test_a_mask_alone_has_second_derivatives():
    q, k, v, bias = torch.randn(4, 2, 3, 3, dtype=torch.float64)

    def attend(bias):
        return twt.attention(q, k, v, mask=bias, causal=True).y

    assert torch.autograd.gradgradcheck(attend, bias.requires_grad_())


@pytest.mark.parametrize("name", ["softmax", "log softmax", "layer norm", "instance norm"])
def test_a_gradient_penalty_has_stock_gradients(name):
    ours, theirs, *shapes = PAIRS[name]
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]

    def penalty(function):
        return lambda x, *others: torch.autograd.grad(
            function(x, *others).sin().sum(), x, create_graph=True
        )[0]

    assert_close(step(penalty(ours), *tensors), step(penalty(theirs), *tensors))


@pytest.mark.parametrize("name", PAIRS)
def test_an_empty_batch_has_empty_results_and_zero_gradients(name):
    ours, theirs, *shapes = PAIRS[name]

    y, *gradients = step(ours, *(torch.randn((0, *s[1:]) if len(s) == 4 else s) for s in shapes))

    assert y.shape == (0, *theirs(*map(torch.randn, shapes)).shape[1:])
    assert not any(gradient.any() for gradient in gradients)
