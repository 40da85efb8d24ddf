"""Converted layers and models, beside the stock ones."""

import copy
import inspect
import io
import pickle
import sys
import warnings

import pytest

import tilewright as tw
from tests.support.outside import require_module

torch = require_module("torch")
twt = require_module("tilewright.interop.torch")
ResNet18 = require_module("benchmarks.training.resnet").ResNet18
nn, assert_close = torch.nn, torch.testing.assert_close

pytestmark = pytest.mark.usefixtures("any_size")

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


class Attending(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, x):
        x = x.contiguous()
        return nn.functional.scaled_dot_product_attention(x, x.sin(), x.cos(), **self.options)


class AfterASum(nn.Sequential):
    """Gives layers that work in place an input that is no leaf, and reads that again."""

    def forward(self, x):
        return super().forward(x := x + 1) * x


ACTIVATIONS = nn.ReLU, nn.ReLU6, nn.Hardswish, nn.SiLU, nn.Mish, nn.LeakyReLU
ON_IMAGES = [
    nn.Linear(7, 5),
    nn.LayerNorm((8, 7)),
    nn.LayerNorm(7, bias=False),
    nn.GroupNorm(2, 4),
    nn.Upsample(scale_factor=(2, 1.5)),
    nn.Upsample((5, 9), mode="bilinear", align_corners=True),
    nn.Upsample(scale_factor=0.7, mode="bicubic"),
    Attending(is_causal=True, scale=0.3),
    Attending(attn_mask=torch.arange(64).view(8, 8) % 3 > 0),
    nn.GELU(),
    nn.GELU("tanh"),
    *(AfterASum(kind(inplace=is_in_place)) for kind in ACTIVATIONS for is_in_place in (0, 1)),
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


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("stock", LAYERS, ids=lambda layer: type(layer).__name__)
def test_a_layer_gives_what_the_stock_one_does(stock):
    ours = converted(stock)
    for training in (True, False):
        for x in inputs_for(stock):
            actual, expected = (step(layer.train(training), x) for layer in (ours, stock))

            is_left = "Pool1d" in type(stock).__name__ and not x.is_contiguous()
            assert runs_on_tilewright(first(actual[0])) != is_left
            assert_close(actual, expected, **ROUNDING)
            assert_close(ours.state_dict(), stock.state_dict())
            assert first(actual[0]).is_contiguous() or not first(expected[0]).is_contiguous()


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("stock", ON_IMAGES, ids=lambda layer: " ".join(str(layer).split())[:50])
def test_other_layers_give_what_the_stock_ones_do(stock, order):
    ours, x = converted(stock), (3 * torch.randn(3, 4, 8, 7)).to(memory_format=order)

    actual, expected = step(ours, x), step(stock, x)

    assert runs_on_tilewright(actual[0])
    assert_close(actual, expected, **ROUNDING)
    assert actual[0].is_contiguous() or not expected[0].is_contiguous()
    with torch.no_grad():
        assert_close(ours(x), stock(x), **ROUNDING)


@pytest.mark.parametrize("center", [True, False])
def test_norms_of_tokens(center):
    stock, x = (nn.LayerNorm if center else nn.RMSNorm)(7), torch.randn(3, 5, 7) / 1000

    actual = step(converted(stock), x)

    assert runs_on_tilewright(actual[0])
    assert_close(actual, step(stock, x), rtol=1e-3, atol=1e-3)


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
    assert list(map(type, model)) == list(map(type, small_model()))
    assert str(model).count("tilewright.") == 3
    assert [{*vars(m)} for m in twt.revert(model)] == [{*vars(m)} for m in small_model()]


def test_a_model_can_be_saved_whole():
    model, x = twt.convert(small_model()), torch.randn(3, 4, 8, 7)
    torch.save(model, file := io.BytesIO())

    y = torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x)

    assert runs_on_tilewright(y)
    assert torch.equal(y, model(x))


def test_a_model_that_was_saved_with_classes_of_its_own_opens(monkeypatch):
    home, x = "tilewright.interop.torch._modules", torch.randn(3, 4, 8, 7)
    former = type("Conv2d", (nn.Conv2d,), {"__module__": home})
    saved = former(4, 2, 3)
    saved._tilewright_algorithm = "direct"
    monkeypatch.setitem(vars(sys.modules[home]), "Conv2d", former)
    data = pickle.dumps(saved)
    monkeypatch.delitem(vars(sys.modules[home]), "Conv2d")

    layer = pickle.loads(data)

    assert type(layer) is nn.Conv2d and "algorithm='direct'" in repr(layer)
    assert runs_on_tilewright(layer(x))
    assert_close(layer(x), saved(x), **ROUNDING)


def test_a_shallow_copy_runs_itself_and_not_the_original():
    twin = copy.copy(layer := twt.convert(nn.Conv1d(1, 1, 1)))
    twin.stride, x = (2,), torch.ones(1, 1, 4)

    assert (layer(x).numel(), twin(x).numel()) == (4, 2)
    assert runs_on_tilewright(twin(x))


def test_a_clone_of_the_attributes_runs_its_own_weights():
    layer, x = twt.convert(nn.Linear(2, 2, bias=False)), torch.ones(1, 2)
    twin = layer._replicate_for_data_parallel()  # as libraries for meta-learning do too
    twin.weight, twin.bias = 2 * layer.weight, None

    assert_close(twin(x), 2 * layer(x))


def test_a_freed_storage_is_refused():
    layer, x = twt.convert(nn.Linear(2, 2)), torch.ones(1, 2)
    layer(x)
    layer.weight.untyped_storage().resize_(0)

    with pytest.raises(RuntimeError, match="storage"):
        layer(x)
    with pytest.raises(tw.ArgumentError, match="storage freed"):
        twt.softmax(layer.weight)


def test_a_linear_layer_saves_only_what_stock_does():
    layer, x = twt.convert(nn.Linear(2, 2).requires_grad_(False)), torch.ones(1, 2).requires_grad_()
    y = x * 1
    y += layer(y)

    assert_close(torch.autograd.grad(y.sum(), x)[0], 1 + layer.weight.sum(0, keepdim=True))


def test_a_batch_of_gradients():
    stock, x = nn.Sequential(nn.Conv1d(2, 2, 2), nn.LayerNorm(3)), torch.randn(2, 2, 4)
    jacobian = torch.autograd.functional.jacobian

    assert_close(jacobian(converted(stock), x, vectorize=True), jacobian(stock, x), **ROUNDING)


@pytest.mark.parametrize(("scale", "mode"), [(1.1, "bilinear"), (1.1, "nearest"), (2.1, "nearest")])
def test_scales_that_pytorch_rounds_to_a_ratio_of_the_sizes(scale, mode):
    stock, x = nn.Upsample(scale_factor=scale, mode=mode), torch.randn(1, 2, 8, 8)

    assert_close(converted(stock)(x), stock(x))


def test_a_subclass_keeps_its_own_forward_whose_calls_are_served():
    class Standardized(nn.Conv2d):
        def forward(self, x, *, gain=2):
            return self._conv_forward(x, self.weight - self.weight.mean(), None) * gain

    stock, x = Standardized(4, 2, 3, bias=False), torch.randn(3, 4, 8, 7)
    ours = converted(stock)

    assert runs_on_tilewright(ours(x, gain=3))
    assert_close(step(ours, x), step(stock, x), **ROUNDING)
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)


def test_a_forward_that_another_library_has_wrapped_stays_so():
    layer, x = nn.Linear(2, 2), torch.ones(1, 2)
    layer.forward = wrapped = lambda x: -nn.Linear.forward(layer, x)

    assert runs_on_tilewright(twt.convert(layer)(x))
    assert_close(layer(x), wrapped(x))
    assert twt.revert(layer).forward is wrapped


def test_weights_may_change_without_a_trace():
    layer, x = twt.convert(nn.Conv2d(4, 20, 3, bias=False)), torch.randn(3, 4, 8, 7)
    with torch.no_grad():
        before = layer(x)
        layer.weight.data.mul_(2)

        assert torch.equal(layer(x), 2 * before)


def test_an_error_leaves_no_mode_on():
    model = twt.convert(small_model())
    with pytest.raises(RuntimeError, match="channels"):
        model(torch.ones(1, 3, 8, 8))

    assert not torch.overrides.has_torch_function((torch.ones(1),))


@pytest.mark.parametrize("training", [True, False])
def test_autocast_gives_the_types_and_values_of_stock(training):
    require_module("ml_dtypes")
    stock = nn.Sequential(*small_model(), nn.Flatten(2), nn.Linear(12, 5), nn.LayerNorm(5))
    ours, x = converted(stock.train(training)), torch.randn(3, 4, 8, 7)

    actual, expected = (step(autocasting(model), x) for model in (ours, stock))

    assert_close(actual, expected, rtol=0.05, atol=0.1)
    assert_close(ours.state_dict(), stock.state_dict(), rtol=0.01, atol=0.01)
    reasons = {entry.call: entry.reason for entry in twt.report(ours)}
    assert reasons["batch_norm"] is None
    assert all("AMX" in (reasons[name] or "AMX") for name in ("conv2d", "linear"))


def autocasting(model):
    def run(x):
        return under_autocast(model, x)

    run.parameters = model.parameters
    return run


def under_autocast(model, x, dtype=torch.bfloat16):
    with torch.autocast("cpu", dtype):
        return model(x)


def forward_derivative(model, x):
    duals = torch.autograd.forward_ad
    with duals.dual_level():
        return duals.unpack_dual(model(duals.make_dual(x, x))).tangent


@pytest.mark.parametrize(
    "use",
    [
        lambda model, x: under_autocast(model, x, torch.float16),
        forward_derivative,
        lambda model, x: model.half()(x.half()),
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


def test_checkpoints_and_inference_mode():
    stock, x = small_model(), torch.randn(3, 4, 8, 7, requires_grad=True)
    ours = converted(stock)

    y = require_module("torch.utils.checkpoint").checkpoint(ours, x, use_reentrant=False)

    assert runs_on_tilewright(y)
    assert_close(*(torch.autograd.grad(z.square().sum(), x) for z in (y, stock(x))), **ROUNDING)
    with torch.inference_mode():
        assert_close(ours(x), stock(x), **ROUNDING)


def test_a_function_that_is_checkpointed_within_a_module_saves_the_same_tensors_twice():
    class Checkpointing(nn.Linear):
        def forward(self, x):
            checkpoint = require_module("torch.utils.checkpoint").checkpoint
            return checkpoint(
                lambda x: nn.functional.group_norm(self.norm(x), 2), x, use_reentrant=False
            )

    stock, x = Checkpointing(4, 4), torch.randn(3, 4, 8, 7, requires_grad=True)
    stock.norm = nn.LayerNorm(7)

    ys = converted(stock)(x), stock(x)

    assert runs_on_tilewright(ys[0])
    assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in ys), **ROUNDING)


def test_other_norms_are_left_to_pytorch_and_an_output_size_is_kept():
    x, cubic, up = torch.rand(1, 4, 8), nn.LPPool1d(3, 2), nn.ConvTranspose1d(4, 2, 3, stride=2)

    assert torch.equal(converted(cubic)(x), cubic(x))
    assert_close(converted(up)(x, output_size=[18]), up(x, output_size=[18]))


def test_a_transformer_and_the_zeros_of_its_fast_path():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    stock, x = nn.TransformerEncoder(layer, 1), torch.randn(3, 6, 16)
    ours, padding = converted(stock), torch.arange(6) >= torch.tensor([[6], [4], [2]])

    assert_close(step(ours, x), step(stock, x), **ROUNDING)
    served = {entry.call for entry in twt.report(ours) if entry.reason is None}
    assert served == {"linear", "scaled_dot_product_attention", "layer_norm", "relu"}
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        assert_close(*(model.eval()(x, None, padding) for model in (ours, stock)))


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

    stock = nn.Sequential(
        *small_model(), nn.Linear(3, 3), nn.SiLU(inplace=True), nn.GELU()
    ).double()
    x = torch.randn(3, 4, 8, 7).double().requires_grad_()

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
