"""`algorithm=` on tensors and in converted models."""

import copy
import pickle

import pytest

import tilewright as tw
from tests.support.fast_layer import check_contract
from tests.support.outside import require_module
from tilewright.runtime.engine import Engine

torch = require_module("torch")
twt = require_module("tilewright.interop.torch")

nn = torch.nn
STEP = {"conv", "conv_backward_data", "conv_backward_weights"}


def choices(plans):
    """For each convolution: its name, the algorithm asked for, and that of its plan."""
    convolutions = (plan for plan in plans if plan.operation.name.startswith("conv"))
    return [(p.operation.name, p.operation.algorithm, p.algorithm) for p in convolutions]


def tensors():
    return [torch.randn(s, requires_grad=True) for s in ((1, 16, 8, 8), (16, 16, 3, 3))]


def gradients(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    return y, *torch.autograd.grad(y.square().sum(), (x, *model.parameters()))


@pytest.mark.parametrize("algorithm", ["direct", "winograd", "reference"])
@pytest.mark.parametrize(
    ("name", "names"),
    [("conv", STEP), ("conv_transpose", {"conv_transpose", "conv", "conv_backward_weights"})],
)
def test_it_reaches_the_forward_pass_and_both_gradients(name, names, algorithm, planned):
    getattr(twt, name)(*tensors(), algorithm=algorithm).square().sum().backward()

    assert sorted(choices(planned)) == sorted((name, algorithm, algorithm) for name in names)


def test_it_reaches_second_derivatives(planned):
    x, w = tensors()
    y = twt.conv(x, w, algorithm="reference")
    dx, dw = torch.autograd.grad(y.square().sum(), (x, w), create_graph=True)
    (dx.square().sum() + dw.square().sum()).backward()

    assert len(choices(planned)) > 3 and {call[2] for call in choices(planned)} == {"reference"}


@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
def test_a_function_refuses_an_algorithm_that_cannot_serve_its_forward_pass(name):
    x, w = torch.ones(1, 2, 4, 4), torch.ones(2, 2, 1, 1)
    with pytest.raises(tw.UnsupportedError, match="algorithm='winograd' cannot run"):
        getattr(twt, name)(x, w, algorithm="winograd")
    with pytest.raises(tw.ArgumentError, match=f"{name}: algorithm must be one of"):
        getattr(twt, name)(x, w, algorithm=None)


def test_a_gradient_that_it_cannot_serve_takes_auto(planned, monkeypatch):
    plans, refused = Engine.plans, []

    def declining(engine, operation, *others):
        if (operation.name, operation.algorithm) == ("conv_backward_weights", "reference"):
            refused.append(operation)
            raise tw.UnsupportedError("it cannot")
        return plans(engine, operation, *others)

    monkeypatch.setattr(Engine, "plans", declining)
    x, w = (torch.randn(s, requires_grad=True) for s in ((1, 3, 11), (5, 3, 4)))
    expected = torch.autograd.grad(nn.functional.conv1d(x, w).sum(), (x, w))
    for _ in range(2):
        actual = torch.autograd.grad(twt.conv(x, w, algorithm="reference").sum(), (x, w))
        torch.testing.assert_close(actual, expected)

    asked = {name: algorithm for name, algorithm, _ in choices(planned)}
    assert asked == dict.fromkeys(STEP, "reference") | {"conv_backward_weights": "auto"}
    assert len(refused) == 1  # it is not planned anew in each step


@pytest.mark.parametrize("compiled", [False, True])
def test_a_layer_that_it_cannot_serve_takes_auto(compiled, planned):
    stock = nn.Sequential(nn.Conv2d(2, 16, 1), nn.Conv2d(16, 16, 3), nn.ConvTranspose2d(16, 2, 1))
    model, x = twt.convert(copy.deepcopy(stock), algorithm="winograd"), torch.randn(1, 2, 8, 8)
    if compiled:
        model = torch.compile(model, backend="aot_eager", fullgraph=True)

    torch.testing.assert_close(gradients(model, x), gradients(stock, x), rtol=1e-3, atol=1e-3)

    assert [asked for _, asked, _ in choices(planned)] == [
        *("auto", "winograd", "auto"),
        *("auto", "auto", "winograd", "winograd", "auto", "auto"),
    ]


@pytest.mark.usefixtures("any_size")
def test_a_model_keeps_its_algorithm_until_it_is_converted_again_or_reverted(planned):
    model, x = nn.Sequential(nn.Conv1d(1, 1, 1), nn.Conv1d(1, 1, 1)), torch.ones(1, 1, 2)
    attributes, keys = set(vars(model[0])), list(model.state_dict())

    twt.convert(model, algorithm="reference")
    twt.convert(model[1], algorithm="direct")
    pickle.loads(pickle.dumps(model))(x)
    assert "algorithm='direct'" in repr(model[1]) and list(model.state_dict()) == keys
    twt.convert(model)(x)

    assert [asked for _, asked, _ in choices(planned)] == ["reference", "direct", "auto", "auto"]
    assert set(vars(twt.revert(model)[0])) == attributes


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("way", ["converted", "compiled", "both"])
def test_it_reaches_linear_layers(way, planned):
    stock, x = nn.Linear(3, 2), torch.randn(4, 3)
    model, asked = copy.deepcopy(stock), {"algorithm": "reference"}
    model = model if way == "compiled" else twt.convert(model, **asked)
    if way != "converted":
        model = torch.compile(
            model, backend="tilewright", options=asked if way == "compiled" else {}
        )

    torch.testing.assert_close(gradients(model, x), gradients(stock, x))

    assert [p.algorithm for p in planned if p.operation.name == "matmul"] == ["reference"] * 3


def test_an_unknown_algorithm_converts_nothing():
    layer = nn.Conv1d(1, 1, 1)
    with pytest.raises(tw.ArgumentError, match="convert: algorithm must be one of"):
        twt.convert(layer, algorithm="fast")
    assert type(layer) is nn.Conv1d


@pytest.mark.usefixtures("any_size")
def test_a_converted_layer_and_its_gradients_keep_the_accuracy_contract(rng):
    def convolve(x, w, dy):
        layer = twt.convert(nn.Conv2d(len(w), len(w), 3, padding=1, bias=False))
        layer.weight.data, x = torch.tensor(w), torch.tensor(x, requires_grad=True)
        (y := layer(x)).backward(torch.tensor(dy))
        return [tensor.numpy() for tensor in (y.detach(), x.grad, layer.weight.grad)]

    check_contract(rng, convolve)
