"""PyTorch's own tools, and `report`, on converted models."""

import copy

import pytest

from tests.support.outside import require_module

torch = require_module("torch")
twt = require_module("tilewright.interop.torch")
nn, assert_close = torch.nn, torch.testing.assert_close

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:::torch")


@pytest.fixture
def stock():
    layers = nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(), nn.Linear(180, 2)
    return nn.Sequential(*layers).eval()


@pytest.fixture
def ours(stock, any_size, without_kernels):
    return twt.convert(copy.deepcopy(stock))


@pytest.fixture
def x():
    return torch.randn(3, 4, 8, 7)


def reasons(model):
    return {entry.layer: entry.reason for entry in twt.report(model)}


def flops(function):
    with require_module("torch.utils.flop_counter").FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def test_the_flops_of_a_model_are_those_of_stock(ours, stock, x):
    actual, expected = (flops(lambda m=model: m(x).sum().backward()) for model in (ours, stock))

    assert actual == expected > 0


def test_the_flops_of_the_functions_are_those_of_stock(x, without_kernels):
    w, x = torch.randn(4, 4, 3, 2, requires_grad=True), x.requires_grad_()
    functional = nn.functional

    def count(conv, conv_transpose):
        return flops(lambda: conv_transpose(conv(x, w), w, stride=2).sum().backward())

    assert count(twt.conv, twt.conv_transpose) == count(
        functional.conv2d, functional.conv_transpose2d
    )
    assert flops(lambda: twt.attention(x, x, x)) == flops(lambda: x @ x.mT @ x)


def test_flops_may_be_counted_in_only_one_pass_of_a_checkpoint(ours, stock, x):
    checkpoint = require_module("torch.utils.checkpoint").checkpoint
    losses = [checkpoint(model, x, use_reentrant=False).sum() for model in (ours, stock)]

    assert all(flops(loss.backward) for loss in losses)
    assert_close(ours[0].weight.grad, stock[0].weight.grad)


def test_fx_sees_the_stock_graph_whose_layers_stay_converted(ours, stock, x):
    traced = torch.fx.symbolic_trace(ours)

    assert traced.code == torch.fx.symbolic_trace(stock).code
    assert_close(traced(x), stock(x))
    assert reasons(traced)["0"] is None


def test_fusing_and_quantising(ours, stock, x):
    quantization = require_module("torch.ao.quantization")

    def quantized(model):
        model = quantization.QuantWrapper(quantization.fuse_modules(model, ["0", "1", "2"]))
        model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
        (model := quantization.prepare(model))(x)
        return quantization.convert(model)

    actual, expected = quantized(ours), quantized(stock)

    assert type(actual.module[0]) is type(expected.module[0]) is not type(stock[0])
    assert_close(actual(x), expected(x), rtol=0, atol=float(expected.module[4].scale))
    assert_close(*(quantization.quantize_dynamic(m)(x) for m in (ours, stock)), rtol=0, atol=0.02)


@pytest.mark.parametrize(
    "export",
    [
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        lambda model, x: torch.export.export(model, (x,), strict=False).module(),
        torch.jit.trace,
        lambda model, _: torch.jit.script(model),
    ],
    ids=["strict", "export", "trace", "script"],
)
def test_exports_hold_only_the_operators_of_pytorch(export, ours, stock, x):
    exported = export(ours, x)

    graph = str(getattr(exported, "inlined_graph", exported.graph))
    assert "conv" in graph.lower()
    assert "tilewright::" not in graph and "ops.tilewright" not in graph
    assert_close(exported(x), stock(x))
    assert_close(ours(x), stock(x))
    assert "tilewright" in ours(x).grad_fn.name()


def test_reverting_after_a_parametrization(ours, stock, x):
    nn.utils.parametrizations.weight_norm(ours[0])
    assert_close(ours(x), stock(x))
    assert reasons(ours)["0"] is None

    twt.revert(ours)

    assert_close(ours(x), stock(x))
    nn.utils.parametrize.remove_parametrizations(ours[0], "weight")
    assert str(ours) == str(stock)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(4, 2, 3), (1, 5, 8, 8)),
        (nn.Conv2d(4, 2, 3), (1, 4, 2, 8)),
        (nn.ConvTranspose1d(4, 2, 3), (1, 1, 4, 8)),
        (nn.Linear(4, 2), (3, 5)),
        (nn.BatchNorm2d(4), (2, 5, 3, 3)),
        (nn.LayerNorm(4, elementwise_affine=False), (2, 5)),
        (nn.GroupNorm(2, 4), (2, 6, 3)),
        (nn.MaxPool2d(3), (1, 1, 2, 2)),
        (nn.AvgPool2d(2, padding=2), (1, 1, 4, 4)),
        (nn.Upsample(scale_factor=0.1), (1, 1, 4, 4)),
    ],
    ids=str,
)
def test_a_wrong_shape_raises_the_error_of_pytorch(layer, shape, any_size):
    with pytest.raises(RuntimeError) as expected:
        layer(torch.ones(shape))
    with pytest.raises(RuntimeError) as actual:
        twt.convert(copy.deepcopy(layer))(torch.ones(shape))

    assert str(actual.value) == str(expected.value)


def test_the_report_says_what_was_left_and_why(without_kernels):
    layers = nn.Conv2d(8, 8, 3, groups=8), nn.BatchNorm2d(8), nn.LPPool2d(3, 2), nn.Tanh()
    model = nn.Sequential(*layers)
    assert reasons(model)["0"] == "it is not converted"
    assert "not called yet" in reasons(twt.convert(model))["0"]

    model(torch.rand(2, 8, 6, 6))

    assert [entry[2:] for entry in twt.report(model)] == [
        ("conv2d", None),
        ("batch_norm", "it is too small to gain"),
        ("lp_pool2d", "its norm is 3"),
        ("forward", "it has made no call that Tilewright serves"),
    ]
    assert str(twt.report(model)).splitlines()[1].split() == ["0", "Conv2d", "conv2d", "Tilewright"]


def test_a_layer_that_was_left_is_served_again_on_a_larger_input(without_kernels):
    layer, small = twt.convert(nn.Conv2d(16, 16, 3)), torch.ones(1, 16, 3, 3)
    with torch.no_grad():
        for x in small, small, torch.ones(1, 16, 40, 40):
            layer(x)

    assert [entry.reason for entry in twt.report(layer)] == ["it is too small to gain", None]
