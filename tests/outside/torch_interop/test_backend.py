"""`torch.compile(backend="tilewright")`, beside eager PyTorch."""

import copy
import gc
import random
import weakref
from collections import Counter

import pytest

from tests.support.outside import require_module
from tests.support.processes import run_script

torch = require_module("torch")
twt = require_module("tilewright.interop.torch")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.filterwarnings("ignore:::torch")]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, backend="tilewright", fullgraph=True, **options)


def doubles(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def results_and_gradients(function, inputs, parameters=()):
    ys = function(*inputs)
    ys = [ys] if torch.is_tensor(ys) else list(ys)
    dys = [torch.arange(y.numel()).cos().view(y.shape).to(y.dtype) for y in ys]
    return ys, torch.autograd.grad(ys, [*inputs, *parameters], dys, materialize_grads=True)


def assert_as_eager(function, *inputs, ours=None):
    actual = results_and_gradients(compiled(function) if ours is None else ours, inputs)
    expected = results_and_gradients(function, inputs)

    assert_close(actual, expected)
    for y, wanted in zip(actual[0], expected[0], strict=True):
        assert y.is_contiguous() or not wanted.is_contiguous()


def activations(x, _):
    return [
        *(f(x * 3) for f in (F.relu, F.relu6, F.silu, F.mish, F.gelu, F.hardswish, F.hardsigmoid)),
        *(f(x + 1, inplace=True) for f in (F.relu, F.silu, F.hardswish, F.leaky_relu, F.elu)),
        *(F.gelu(x, approximate="tanh"), F.elu(x, 0.5), F.selu(x), F.hardtanh(x, -0.5, 2)),
        *(x.sigmoid(), x.tanh(), x.erf(), F.threshold(x, 0.5, 2), x.exp().log().abs().sqrt()),
    ]


def arithmetic(x, v):
    return [
        *(x + v, v - x, x * v, x / v, v / x, 2 - x, x / 3, -x, x.add(v, alpha=2), x[..., :1] * v),
        torch.mul(2, x),
        *(x**2, x**3, (x * x + 1).rsqrt(), x.float() * x, x.sum(), x.mean((0, -1), keepdim=True)),
        *(x.softmax(1), x.log_softmax(-1), x @ x.mT, x @ v, F.linear(x, x[0, 0], v[:4])),
    ]


def movement(x, v):
    y = x * v
    return [
        *(piece * 2 for piece in (*y.split([1, 2], 1), *y.unbind(0), *y.chunk(2, -1))),
        *(
            y[:, -1, 1::2, :-1] * 2,
            y[0, :1].squeeze().t() * 2,
            y.permute(3, 0, -2, 1).reshape(5, -1) * 2,
        ),
        *(
            torch.cat([y, x], -2),
            torch.stack([y, x], -1),
            v.expand(2, -1) * 2,
            F.pad(y, (1, -1, 0, 2)),
        ),
        *(y, y.view(-1), y.flip(0).cumsum(1) * y, y.roll(1, 2).relu(), y.contiguous().clone()),
    ]


def images(x, v):
    w = x.reshape(-1)[:54].view(2, 3, 3, 3)
    y = F.conv2d(x, w, v[:2], padding=1)
    return [
        *(y, y.view(2, -1), y.as_strided((3, 3), (5, 1)) * 2, F.conv_transpose2d(y, w, stride=2)),
        *(F.max_pool2d(y, 2), F.avg_pool2d(y, 3, 1, 1), F.adaptive_avg_pool2d(y, 1)),
        F.interpolate(y, scale_factor=2, mode="bilinear"),
        F.silu(F.group_norm(y, 2, v[:2], v[2:4])),
        F.gelu(F.layer_norm(y, [5], v, v)),
        F.rms_norm(x, [5], v),
        F.batch_norm(y, None, None, training=True).relu(),
        F.scaled_dot_product_attention(y, y * 2, y + 1, is_causal=True),
        twt.batch_norm(twt.conv(x, w, padding="same", padding_mode="reflect"), post_ops="mish").y,
    ]


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("function", [activations, arithmetic, movement, images])
def test_each_operator_gives_what_pytorch_does(function):
    assert_as_eager(function, *doubles((2, 3, 4, 5), (5,)))


STEPS = [
    lambda x, y: F.conv2d(x, y.reshape(-1)[:144].view(4, 4, 3, 3) / 6, padding=1),
    lambda x, y: F.batch_norm(x, None, None, y[0, 0, 0], y[1, 1, 1], True),
    lambda x, y: F.layer_norm(x, [4], y[0, 1, 2]),
    lambda x, y: x.relu() + y,
    lambda x, y: F.silu(x + y, inplace=True),
    lambda x, y: x * y.mean((2, 3), keepdim=True).sigmoid(),
    lambda x, y: x.permute(0, 2, 3, 1),
    lambda x, y: x.transpose(0, 1).reshape(x.shape),
    lambda x, y: torch.cat([x[:, :1], y[:, 1:]], 1),
    lambda x, y: x.softmax(-1) @ y,
    lambda x, y: x.flip(1).cumsum(2) / 2,
    lambda x, y: torch.where(y > 0, x, 0.5),
]


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("seed", range(6))
def test_random_programs(seed):
    draw = random.Random(seed)
    lines = [(draw.choice(STEPS), -1 - draw.randrange(2), draw.randrange(n)) for n in range(2, 14)]

    def program(*values):
        for step, first, second in lines:
            values += (step(values[first], values[second]),)
        return values[-3:]

    assert_as_eager(program, *doubles((3, 4, 4, 4), (3, 4, 4, 4)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.fc = nn.Conv2d(3, 8, 3, padding=1), nn.Linear(8, 4)
        self.body = nn.Sequential(
            *(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8), nn.SiLU(inplace=True)),
            *(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)),
        )

    def forward(self, x):
        x = self.stem(x).relu()
        return self.fc((self.body(x) + x).relu_().mean((2, 3)))


def test_a_step_is_two_networks_whose_elementwise_work_is_fused(planned, monkeypatch):
    monkeypatch.setattr("tilewright.interop.torch._backend.segments._FEW", 16)
    stock, x = Block(), torch.randn(2, 3, 6, 7, requires_grad=True)
    ours = compiled(model := copy.deepcopy(stock))

    actual = results_and_gradients(ours, [x], model.parameters())

    assert_close(actual, results_and_gradients(stock, [x], stock.parameters()))
    assert_close(model.state_dict(), stock.state_dict())
    steps = {(p.operation.name, *(s.kind for s in p.operation.post_ops)) for p in planned}
    assert steps >= {
        ("conv", "relu"),
        ("batch_norm", "silu"),
        ("batch_norm", "add", "relu"),
        ("batch_norm_backward", "silu"),
        ("conv_backward",),
        ("conv_backward_data", "add", "relu_gradient"),
    }
    with torch.profiler.profile() as profile:
        ours(x).sum().backward()
    names = Counter(event.name for event in profile.events())
    assert names["tilewright::network"] == 2
    assert not [name for name in names if "conv" in name or "norm" in name]


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("is_converted", [False, True])
def test_one_graph_serves_every_size(is_converted):
    stock = Block().double()
    model = copy.deepcopy(stock)
    ours = compiled(twt.convert(model) if is_converted else model, dynamic=True)
    for turn, shape in enumerate([(2, 3, 6, 7), (5, 3, 9, 4), (4, 3, 2, 2)]):
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            assert_as_eager(stock, *doubles(shape), ours=ours)
    assert_close(model.state_dict(), stock.state_dict())


def test_symbolic_sizes_reach_the_kernels():
    def function(x, w):
        y = F.avg_pool2d(F.conv2d(x, w, stride=2), 2, 1).flatten(2).transpose(1, 2)
        return F.layer_norm(y, [4]).reshape(len(x), -1)[:, len(x) :] / len(x)

    ours = compiled(function, dynamic=True)
    for shape in (2, 3, 9, 11), (6, 3, 12, 7):
        assert_as_eager(function, *doubles(shape, (4, 3, 3, 3)), ours=ours)


@pytest.mark.usefixtures("without_kernels")
def test_random_numbers_changed_inputs_and_checkpoints():
    checkpoint = require_module("torch.utils.checkpoint").checkpoint

    def function(x, count):
        before = count.clone()
        count.add_(1)
        y = F.dropout(F.gelu(x * before), 0.5) * torch.rand_like(x)
        return checkpoint(lambda y: F.silu(F.layer_norm(y, [5])), y, use_reentrant=False)

    def run(function):
        torch.manual_seed(1)
        y = function(x, count := torch.full((5,), 2.0).double())
        return y, count, torch.autograd.grad(y.sin().sum(), x)

    (x,) = doubles((4, 5))
    assert_close(run(compiled(function)), run(function))


@pytest.mark.usefixtures("without_kernels")
def test_a_saved_copy_outlasts_a_change_to_its_source():
    def function(x, w):
        y = (x @ w).t()
        return y, y.contiguous() @ w

    def gradients(function):
        y, z = function(*inputs)
        y.mul_(0)
        return torch.autograd.grad(z.sum(), inputs)

    inputs = doubles((3, 3), (3, 3))
    assert_close(gradients(compiled(function)), gradients(function))


@pytest.mark.usefixtures("without_kernels")
def test_transforms_and_sizes_that_depend_on_values_stay_with_pytorch():
    def function(x):
        return F.linear(x[x[:, 0] > 0], x), torch.vmap(lambda row: F.layer_norm(row, [4]))(x)

    assert_as_eager(function, *doubles((6, 4)))


@pytest.mark.usefixtures("without_kernels")
def test_autocast():
    require_module("ml_dtypes")
    stock, x = Block(), torch.randn(2, 3, 6, 7)

    with torch.autocast("cpu"):
        ys = compiled(copy.deepcopy(stock))(x), stock(x)

    assert_close(*ys, rtol=0.02, atol=0.02)


def test_frozen_weights_are_folded_and_follow_their_model(planned):
    models, x = [Block().eval() for _ in range(2)], torch.randn(2, 3, 6, 7)
    frozen = [compiled(model, options={"freeze": True}) for model in models]
    with torch.no_grad():
        assert_close([run(x) for run in frozen], [model(x) for model in models])
        assert "batch_norm" not in {plan.operation.name for plan in planned}

        models[0].train()(x)  # which leaves no trace in the versions of the statistics
        assert_close(frozen[0].eval()(x), models[0](x))
        models[0].load_state_dict(models[1].state_dict())
        assert_close(frozen[0](x), models[1](x))

    weight = weakref.ref(models.pop().stem.weight)
    del frozen[1]
    gc.collect()
    assert weight() is None


def test_weights_that_are_not_frozen_may_change_without_a_trace():
    model, x = Block().eval(), torch.randn(2, 3, 6, 7)
    with torch.no_grad():
        (ours := compiled(model))(x)
        model.stem.weight.data.mul_(2)

        assert_close(ours(x), model(x))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"options": {"frozen": True}}, "an option must be one of"),
        ({"options": {"freeze": "yes"}}, "freeze"),
        ({"mode": "max-autotune"}, "no mode 'max-autotune'"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(RuntimeError, match=words):
        compiled(lambda x: x + 1, **options)(torch.ones(1))


def test_it_needs_no_import_and_no_compiler():
    run_script(
        """
        import torch

        layer, x = torch.nn.Conv1d(2, 2, 3), torch.randn(1, 2, 9)
        torch.testing.assert_close(torch.compile(layer, backend="tilewright")(x), layer(x))
        """,
        CXX="/nonexistent",
        PATH="",
    )


def test_the_digits_are_learnt_alike_in_all_three_ways():
    digits = require_module("sklearn.datasets").load_digits()
    x, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
    order = torch.randperm(len(x))
    training, held_out = order[:1408].split(64), order[1408:]
    stock = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.SiLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(512, 10)),
    )

    def accuracy(prepare):
        run = prepare(model := copy.deepcopy(stock))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
        for batch in training * 5:
            optimizer.zero_grad()
            F.cross_entropy(run(x[batch]), labels[batch]).backward()
            optimizer.step()
        return float((model.eval()(x[held_out]).argmax(1) == labels[held_out]).float().mean())

    expected, *ours = map(accuracy, (lambda model: model, twt.convert, compiled))

    print("accuracies:", expected, *ours)
    assert expected > 0.97
    assert ours == pytest.approx([expected] * 2, abs=0.006)
