"""Converted layers and models, beside the stock ones."""

import copy
import io

import pytest

from tests.support.outside import require_module
from tilewright.planning.lookup import CPU
from tilewright.planning.plans import primitives

torch = require_module("torch")
twt = require_module("tilewright.interop.torch")
ResNet18 = require_module("benchmarks.training.resnet").ResNet18
nn, assert_close = torch.nn, torch.testing.assert_close

ROUNDING = {"rtol": 1e-4, "atol": 1e-4}
LAYERS = [
    nn.Conv1d(4, 6, 4, padding="same", padding_mode="circular", groups=2),
    nn.Conv2d(4, 6, (3, 2), stride=2, padding=1, padding_mode="replicate"),
    nn.Conv3d(4, 2, 2, dilation=2, padding="valid", bias=False),
    nn.ConvTranspose1d(4, 6, 3, stride=2, output_padding=1, groups=2),
    nn.ConvTranspose2d(4, 2, 4, stride=2, padding=1),
    nn.BatchNorm1d(4, momentum=None),
    nn.BatchNorm2d(4, eps=0.1, momentum=0.3),
    nn.BatchNorm2d(4, affine=False),
    nn.BatchNorm3d(4, track_running_stats=False),
    nn.MaxPool1d(2, dilation=2, return_indices=True),
    nn.MaxPool2d([3], 2, 1, ceil_mode=True),
    nn.AvgPool1d(3, 3, 1, ceil_mode=True),
    nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    nn.AvgPool3d(2, ceil_mode=True, divisor_override=3),
    nn.AdaptiveMaxPool3d(2),
    nn.LPPool2d(2, 2, ceil_mode=True),
    nn.AdaptiveMaxPool2d((3, None), return_indices=True),
    nn.AdaptiveAvgPool2d(1),
    nn.AdaptiveAvgPool3d(2),
]


def converted(model):
    return twt.convert(copy.deepcopy(model))


def first(results):
    return results if torch.is_tensor(results) else results[0]


def runs_on_tilewright(y):
    nodes = [y.grad_fn]
    for node in nodes:
        nodes += [before for before, _ in node.next_functions if before]
    return any("tilewright" in node.name() for node in nodes)


def step(model, x):
    """The results, and the gradients of the input and of the parameters."""
    results = model(x := x.detach().requires_grad_())
    y = first(results)
    dy = torch.arange(y.numel(), dtype=y.dtype).cos().view(y.shape)
    return results, torch.autograd.grad(y, [x, *model.parameters()], dy)


def inputs_for(layer):
    rank = int(type(layer).__name__[-2])
    x = torch.randn(3, 4, *(8, 7, 5)[:rank])
    yield x
    yield x.movedim(1, -1).contiguous().movedim(-1, 1)
    if "BatchNorm" not in type(layer).__name__:
        yield x[0]
    elif rank == 1:
        yield x[..., 0]


@pytest.fixture
def without_kernels(monkeypatch):
    """As where no code can be generated. It spares compiling kernels that other tests cover."""
    monkeypatch.setattr(CPU, "target", None)
    yield
    primitives.clear()


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("stock", LAYERS, ids=lambda layer: type(layer).__name__)
def test_a_layer_gives_what_the_stock_one_does(stock):
    ours = converted(stock)
    for training in (True, False):
        for x in inputs_for(stock):
            actual, expected = (step(layer.train(training), x) for layer in (ours, stock))

            assert runs_on_tilewright(first(actual[0]))
            assert_close(actual, expected, **ROUNDING)
            assert_close(ours.state_dict(), stock.state_dict())
            assert first(actual[0]).is_contiguous() or not first(expected[0]).is_contiguous()


@pytest.mark.parametrize("window", [1, 3])
def test_channels_last_weights_give_channels_last_results_and_gradients(window):
    layer = twt.convert(nn.Conv2d(4, 6, window).to(memory_format=torch.channels_last))

    y, (_, dw, _) = step(layer, torch.randn(3, 4, 8, 7))

    assert y.is_contiguous(memory_format=torch.channels_last)
    assert dw.stride() == layer.weight.stride()


def test_a_max_of_nothing_but_minus_infinity_points_into_its_window():
    stock, x = nn.MaxPool1d(2, return_indices=True), torch.full((1, 1, 4), -torch.inf)

    assert_close(step(converted(stock), x), step(stock, x))


def small_model():
    layers = nn.Conv2d(4, 6, 1), nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    return nn.Sequential(*layers)


def test_a_model_keeps_its_parameters_hooks_and_state():
    model, calls = small_model(), []
    model[0].register_forward_hook(lambda layer, *_: calls.append(layer))
    before = model.state_dict(keep_vars=True)

    assert twt.convert(twt.convert(model)) is model
    model(torch.randn(3, 4, 8, 7))

    after = model.state_dict(keep_vars=True)
    assert [(k, id(v)) for k, v in after.items()] == [(k, id(v)) for k, v in before.items()]
    assert calls == [model[0]]
    assert isinstance(model[0], nn.Conv2d)
    assert str(model).count("tilewright.") == 3
    assert list(map(type, twt.revert(model))) == list(map(type, small_model()))


def test_a_model_can_be_saved_whole():
    model, x = twt.convert(small_model()), torch.randn(3, 4, 8, 7)
    torch.save(model, file := io.BytesIO())

    y = torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x)

    assert runs_on_tilewright(y)
    assert torch.equal(y, model(x))


def test_a_subclass_keeps_its_own_forward():
    class Doubling(nn.Conv2d):
        def forward(self, x):
            return 2 * super().forward(x)

    assert type(twt.convert(Doubling(1, 1, 1))) is Doubling


def under_autocast(model, x):
    with torch.autocast("cpu"):
        return model(x)


def forward_derivative(model, x):
    duals = torch.autograd.forward_ad
    with duals.dual_level():
        return duals.unpack_dual(model(duals.make_dual(x, x))).tangent


@pytest.mark.parametrize(
    "use",
    [
        under_autocast,
        forward_derivative,
        lambda model, x: model.bfloat16()(x.bfloat16()),
        lambda model, x: model(x[:0]),
        lambda model, x: torch.tensor(model.to("meta")(x.to("meta")).shape),
        lambda model, x: torch.func.grad(lambda x: model(x).sum())(x),
        lambda model, x: torch.vmap(model)(x[:, None]),
        lambda model, x: nn.SyncBatchNorm.convert_sync_batchnorm(model)[1].running_var,
    ],
)
def test_what_the_operators_lack_is_left_to_pytorch(use):
    stock, x = small_model().eval(), torch.randn(3, 4, 8, 7)

    assert_close(use(converted(stock), x), use(stock, x), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("export", [torch.export.export, torch.jit.trace])
def test_exports_hold_only_the_operators_of_pytorch(export):
    exported = export(twt.convert(small_model().eval()), (torch.randn(3, 4, 8, 7),))

    graph = str(getattr(exported, "inlined_graph", exported.graph))
    assert "conv" in graph.lower()
    assert "tilewright::" not in graph
    assert "ops.tilewright" not in graph


def test_checkpoints_and_inference_mode():
    stock, x = small_model(), torch.randn(3, 4, 8, 7, requires_grad=True)
    ours = converted(stock)

    y = require_module("torch.utils.checkpoint").checkpoint(ours, x, use_reentrant=False)

    assert runs_on_tilewright(y)
    assert_close(*(torch.autograd.grad(z.square().sum(), x) for z in (y, stock(x))), **ROUNDING)
    with torch.inference_mode():
        assert_close(ours(x), stock(x), **ROUNDING)


def test_other_norms_and_output_sizes_are_left_to_pytorch():
    x, cubic, up = torch.rand(1, 4, 8), nn.LPPool1d(3, 2), nn.ConvTranspose1d(4, 2, 3, stride=2)

    assert torch.equal(converted(cubic)(x), cubic(x))
    assert torch.equal(converted(up)(x, output_size=[18]), up(x, output_size=[18]))


def test_mistakes_are_refused_as_pytorch_refuses_them():
    norm = twt.convert(nn.BatchNorm1d(4))
    with pytest.raises(ValueError, match="more than 1 value"):
        norm(torch.ones(1, 4))
    with pytest.raises(ValueError, match="2D or 3D"):
        norm(torch.ones(2, 4, 2, 2))
    with pytest.raises(RuntimeError, match="type"):
        twt.convert(nn.Conv1d(4, 1, 1))(torch.ones(1, 4, 2).double())


def test_a_gradient_penalty_has_stock_gradients():
    def penalty_gradients(model, x):
        (dx,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), list(model.parameters()))

    stock, x = small_model().double(), torch.randn(3, 4, 8, 7).double().requires_grad_()

    assert_close(penalty_gradients(converted(stock), x), penalty_gradients(stock, x))


def resnet_gradients(model, images, dtype):
    model = copy.deepcopy(model).to(dtype, memory_format=torch.channels_last)
    nn.functional.cross_entropy(model(images.to(dtype)), torch.arange(len(images))).backward()
    return {name: p.grad for name, p in model.named_parameters()}, dict(model.named_buffers())


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float64, 1e-11), (torch.float32, 1e-4)])
def test_a_resnet18_training_step_has_stock_gradients(dtype, bound):
    stock, images = ResNet18(), torch.randn(4, 3, 64, 64)
    for layer in stock.modules():
        # One ReLU that rounding tips the other way would outweigh every real fault in float32.
        if dtype == torch.float32 and hasattr(layer, "relu"):
            layer.relu = nn.Softplus()
    expected, expected_buffers = resnet_gradients(stock, images, torch.float64)

    torch.set_num_threads(2)
    actual, buffers = resnet_gradients(converted(stock), images, dtype)

    for name, wanted in expected.items():
        assert (actual[name] - wanted).norm() < bound * wanted.norm(), name
    assert_close(buffers, expected_buffers, check_dtype=False, rtol=bound, atol=bound)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Using padding=.same.")
def test_a_model_compiles_into_one_graph(backend):
    stock = nn.Sequential(
        *small_model(),
        nn.ConvTranspose2d(6, 2, 4, stride=2, padding=1),
        nn.Conv2d(2, 2, 2, padding="same"),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AdaptiveAvgPool2d((2, None)),
    ).to(memory_format=torch.channels_last)
    ours, is_dynamic = converted(stock), backend == "aot_eager"
    compiled = torch.compile(ours, backend=backend, fullgraph=True, dynamic=is_dynamic)
    for shape in [(3, 4, 12, 14), (5, 4, 17, 10)][: 1 + is_dynamic]:
        x = torch.randn(shape)

        assert_close(step(compiled, x), step(stock, x), **ROUNDING)
        assert_close(ours.state_dict(), stock.state_dict())
    with torch.profiler.profile() as profile:
        step(compiled, x)
    assert {"tilewright::conv", "tilewright::pool_backward"} <= {e.name for e in profile.events()}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: twt.batch_norm(x, post_ops="relu").y,
        lambda x: twt.elementwise(twt.pad(x, 1, mode="edge"), ["tanh"]),
        lambda x: twt.reduce(x, "max", -1) + twt.moments(x, -1).variance,
        lambda x: twt.pool(x, "max", 2, return_indices=True).y,
    ],
)
def test_the_functions_compile_into_one_graph(function):
    x = torch.randn(3, 4, 8, 7, requires_grad=True)

    ys = torch.compile(function, backend="aot_eager", fullgraph=True)(x), function(x)

    assert_close(*ys)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in ys))
