"""Seeded random uses of operators: beside other runtimes, saved, exported and given bad input."""

import math
from itertools import islice, pairwise, repeat
from typing import NamedTuple

import numpy as np
import pytest

import tilewright as tw
from tests.support.networks import onnxruntime_outputs
from tests.support.onnx_files import onnx, parsed
from tests.support.outside import require_module
from tests.support.tosa import run_tosa


class Use(NamedTuple):
    """A node. An input that is None is left out, and so is an attribute."""

    operator: str
    inputs: list
    attributes: dict
    results: int = 1
    opset: int = 22

    @property
    def feed(self):
        return {f"x{i}": np.asarray(x) for i, x in enumerate(self.inputs) if x is not None}

    def model(self, constants=()):
        helper, outputs = onnx.helper, [f"y{i}" for i in range(self.results)]
        names = ["" if x is None else f"x{i}" for i, x in enumerate(self.inputs)]
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feed.items()
            if name not in constants
        ]
        graph = helper.make_graph(
            [helper.make_node(self.operator, names, outputs, **self.attributes)],
            self.operator,
            declared,
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [onnx.numpy_helper.from_array(self.feed[name], name) for name in constants],
        )
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def run(self):
        return tw.load_model(self.model()).run(self.feed)

    def __str__(self):
        shown = [x if np.size(x) < 5 else x.shape for x in self.inputs]
        return f"{self.operator}-{self.opset} of {shown} with {self.attributes}"


class Draw:
    def __init__(self, rng):
        self.rng = rng

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def maybe(self, value):
        return self.pick(value, None)

    def size(self, least=1, most=5):
        return int(self.rng.integers(least, most + 1))

    def sizes(self, count, least=1, most=5):
        return [self.size(least, most) for _ in range(count)]

    def reals(self, *shape):
        return self.rng.standard_normal(shape, np.float32)


def attention(d, opset=24):
    batch, key_heads, queries, new = d.size(1, 2), d.size(1, 2), d.size(), d.size()
    heads, cache = key_heads * d.size(1, 2), d.pick("none", "inside", "outside")
    inputs = [d.reals(batch, *s, 8) for s in [(heads, queries), *[(key_heads, new)] * 2]]
    attributes = {
        "is_causal": d.size(0, 1),
        "scale": d.maybe(0.7),
        "softcap": d.pick(0.0, 0.0, 1.5),
    }
    if d.pick(False, True):
        inputs = [x.swapaxes(1, 2).reshape(batch, x.shape[2], -1) for x in inputs]
        attributes |= {"q_num_heads": heads, "kv_num_heads": key_heads}
    past = d.size(0, 4) if cache == "inside" else 0
    outer = d.pick((), (1, 1), (batch, 1), (batch, heads))
    mask = d.reals(*outer, queries, past + new)
    inputs.append(d.pick(None, mask, mask > -1))
    if cache == "inside":
        inputs += list(d.reals(2, batch, key_heads, past, 8))
    if cache == "outside":
        inputs += [None, None, np.int64(d.sizes(batch, 1, new))]
    return Use("Attention", inputs, attributes, 3 if cache == "inside" else 1, opset)


def rms_normalization(d):
    shape = d.sizes(d.size(1, 4), 1, 9)
    axis = d.size(-len(shape), len(shape) - 1)
    inputs = [d.reals(*shape), d.reals(*shape[axis:])]
    return Use("RMSNormalization", inputs, {"axis": axis, "epsilon": d.maybe(0.1)}, opset=23)


def rotary_embedding(d):
    (batch, heads, length), part = d.sizes(3, 1, 3), d.pick(0, 4)
    x = d.pick(d.reals(batch, heads, length, 8), d.reals(batch, length, heads * 8))
    places = d.maybe(d.rng.integers(0, 9, (batch, length)))
    tables = d.reals(2, *((batch, length) if places is None else (9,)), (part or 8) // 2)
    attributes = {"interleaved": d.size(0, 1), "rotary_embedding_dim": part}
    attributes["num_heads"] = heads if x.ndim == 3 else None
    return Use("RotaryEmbedding", [x, *tables, places], attributes, opset=23)


def einsum(d):
    equation = d.pick("bqhd,bkhd->bhqk", "ij,jk,kl", "i,j->ji", "iij,jk->k", "bi,bj,ijk->bk")
    sizes = {label: d.size(2, 4) for label in equation}
    terms = equation.split("->")[0].split(",")
    inputs = [d.reals(*map(sizes.get, term)) for term in terms]
    return Use("Einsum", inputs, {"equation": equation})


def grid_sample(d):
    batch, rank = d.size(1, 2), d.pick(2, 2, 3)
    inputs = [d.reals(batch, d.size(), *d.sizes(rank, 2)), d.reals(batch, *d.sizes(rank), rank)]
    attributes = {
        "mode": d.pick(*("nearest", "linear", "cubic")[: 5 - rank]),
        "padding_mode": d.pick("zeros", "border", "reflection"),
        "align_corners": d.size(0, 1),
    }
    return Use("GridSample", inputs, attributes)


def roi_align(d):
    count, opset = d.size(), d.pick(10, 16)
    boxes = np.sort(d.rng.uniform(-3, 14, (count, 2, 2)), 1).reshape(-1, 4).astype("f4")
    inputs = [d.reals(2, d.size(), *d.sizes(2, 1, 12)), boxes, d.rng.integers(0, 2, count)]
    attributes = {"output_height": d.size(), "output_width": d.size(), "mode": d.pick("avg", "max")}
    attributes |= {"sampling_ratio": d.size(0, 2), "spatial_scale": d.maybe(0.5)}
    if opset == 16:
        attributes["coordinate_transformation_mode"] = d.pick(None, "output_half_pixel")
    return Use("RoiAlign", inputs, attributes, opset=opset)


def col2im(d):
    rank = d.size(1, 3)
    block, strides, dilations = (np.int64(d.sizes(rank, 1, 3)) for _ in range(3))
    pads, reach = d.sizes(2 * rank, 0, 2), dilations * (block - 1) + 1
    size = reach + d.sizes(rank, 0, 3)
    places = (size + pads[:rank] + pads[rank:] - reach) // strides + 1
    inputs = [d.reals(2, d.size(1, 2) * block.prod(), places.prod()), size, block]
    attributes = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads}
    return Use("Col2Im", inputs, attributes)


def dft(d):
    inverse, onesided, axis = d.size(0, 1), d.size(0, 1), d.pick(1, 2, -2)
    x = d.reals(2, *d.sizes(2, 2, 9), 1 + inverse if onesided else d.size(1, 2))
    length = d.maybe(np.int64(d.size(2, 12)))
    if inverse and onesided and length:  # ONNX Runtime neither cuts nor pads half a spectrum
        length = np.int64(2 * x.shape[axis] - d.size(1, 2))
    attributes = {"inverse": inverse, "onesided": onesided}
    old = Use("DFT", [x, length], attributes | {"axis": axis}, opset=17)
    return d.pick(old, Use("DFT", [x, length, np.int64(axis)], attributes))


def stft(d):
    length, onesided = d.size(2, 16), d.size(0, 1)
    normal = d.rng.standard_normal  # in float32, ONNX Runtime's own error is too large
    window = d.maybe(normal(length))
    given = np.int64(length) if window is None or d.size(0, 1) else None
    inputs = [normal((2, d.size(16, 40), 1)), np.int64(d.size()), window, given]
    return Use("STFT", inputs, {"onesided": onesided})


def window(d):
    operator = d.pick("HannWindow", "HammingWindow", "BlackmanWindow")
    return Use(operator, [np.int64(d.size(2, 40))], {"periodic": d.size(0, 1)})


def mel_weight_matrix(d):
    sizes = np.int64([d.size(1, 80), d.pick(16, 400, 512), 16000])
    return Use("MelWeightMatrix", [*sizes, *np.float32([d.size(0, 200), d.size(4000, 8000)])], {})


def one_hot(d):
    indices = d.rng.integers(-7, 7, d.sizes(d.size(1, 3)))
    axis = d.size(-indices.ndim - 1, indices.ndim)
    return Use("OneHot", [indices, np.int64(d.size()), d.reals(2)], {"axis": axis})


def hardmax(d):
    x = d.reals(*d.sizes(3)).round()
    return Use("Hardmax", [x], {"axis": d.maybe(d.size(-3, 2))}, opset=d.pick(11, 13))


def eye_like(d):
    return Use(
        "EyeLike", [d.reals(*d.sizes(2))], {"k": d.size(-6, 6), "dtype": d.pick(None, 7, 11)}
    )


def is_inf(d):
    x = d.rng.choice([np.inf, -np.inf, np.nan, 0, 6e4], 20).astype(d.pick("f2", "f4", "f8"))
    return Use("IsInf", [x], {"detect_negative": d.size(0, 1), "detect_positive": d.size(0, 1)})


def bits(d):
    dtype = d.pick("uint8", "uint32", "uint64")
    inputs = [d.rng.integers(0, top, shape, dtype) for top, shape in ((256, (3, 4)), (8, 4))]
    shift = Use("BitShift", inputs, {"direction": d.pick("LEFT", "RIGHT")})
    both = Use(d.pick("BitwiseAnd", "BitwiseOr", "BitwiseXor"), inputs, {})
    return d.pick(shift, both, Use("BitwiseNot", inputs[:1], {}))


def trigonometry(d):
    return Use(d.pick("Acos", "Acosh", "Asin", "Asinh", "Atanh", "Cosh", "Sinh"), [d.reals(30)], {})


def compress(d):
    x, axis = d.reals(*d.sizes(3, 3)), d.maybe(d.size(-3, 2))
    return Use("Compress", [x, d.reals(d.size(1, 3)) > 0], {"axis": axis})


def unique(d):
    attributes = {"axis": d.maybe(d.size(-2, 1)), "sorted": d.size(0, 1)}
    return Use("Unique", [d.rng.integers(-1, 2, d.sizes(2))], attributes, results=4)


def reverse_sequence(d):
    x, time = d.reals(*d.sizes(3)), d.size(0, 1)
    lengths = np.int64(d.sizes(x.shape[1 - time], 0, x.shape[time]))
    return Use("ReverseSequence", [x, lengths], {"time_axis": time, "batch_axis": 1 - time})


def tensor_scatter(d):
    mode, count = d.pick("linear", "circular"), d.size(1, 3)
    starts = d.maybe(np.int64(d.sizes(2, 0, 6 - count if mode == "linear" else 20)))
    inputs = [d.reals(2, 3, 6, 4), d.reals(2, 3, count, 4), starts]
    return Use("TensorScatter", inputs, {"mode": mode}, opset=24)


def det(d):
    return Use("Det", [d.reals(*d.sizes(d.size(0, 2)), *[d.size()] * 2)], {})


def lstm(d):
    weights = [d.reals(1, 12, 2), d.reals(1, 12, 3), None, None, None, None, d.reals(1, 9)]
    attributes = {"activations": ["HardSigmoid", "Elu", "Softsign"], "activation_alpha": [0.3, 0.6]}
    attributes |= {"hidden_size": 3, "clip": d.maybe(0.8), "input_forget": d.size(0, 1)}
    return Use("LSTM", [d.reals(d.size(), 2, 2), *weights], attributes, results=3)


each_family = pytest.mark.parametrize(
    "family",
    [
        *(attention, rms_normalization, rotary_embedding, einsum, grid_sample, roi_align, col2im),
        *(dft, stft, window, mel_weight_matrix, one_hot, hardmax, eye_like, is_inf, bits, det),
        *(trigonometry, compress, unique, reverse_sequence, tensor_scatter, lstm),
    ],
)


def assert_close(actual, expected, use):
    for name, wanted in expected.items():
        np.testing.assert_allclose(actual[name], wanted, 1e-4, 3e-5, err_msg=str(use), strict=True)


def reference_outputs(model, inputs):
    evaluator = require_module("onnx.reference").ReferenceEvaluator(model)
    return dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))


def is_wrong_in_onnx_runtime(use):
    """Whether ONNX Runtime departs from the standard's own reference for such a use."""
    if use.operator == "Attention":  # it drops the causal mask of one query that follows a cache
        return use.results == 3 and use.inputs[0].shape[-2] == 1 < use.inputs[1].shape[-2]
    return use.operator == "Col2Im" and len(use.inputs[1]) != 2


@each_family
@pytest.mark.parametrize("count", [6, pytest.param(80, marks=pytest.mark.slow)])
def test_an_operator_agrees_with_onnx_runtime(family, count, rng):
    for _ in range(count):
        use = family(Draw(rng))
        outputs = reference_outputs if is_wrong_in_onnx_runtime(use) else onnxruntime_outputs

        assert_close(use.run(), outputs(use.model(), use.feed), use)


def test_attention_in_windows_agrees_with_onnxs_reference(rng):
    d = Draw(rng)
    for _ in range(20):
        use = attention(d, opset=25)
        use.attributes.update(left_window_size=d.size(-1, 2), right_window_size=d.size(-1, 2))
        if (mask := use.inputs[3]) is not None and mask.shape[-1] > 1:
            use.inputs[3] = d.pick(mask, mask[..., :-1])

        assert_close(use.run(), reference_outputs(use.model(), use.feed), use)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("height", [1, 9])
def test_a_large_grid_samples_as_in_pytorch(mode, padding, align_corners, height, rng):
    torch, d = require_module("torch"), Draw(rng)
    inputs = [d.reals(3, 70, height, 8), d.reals(3, 30, 25, 2)]
    options = {"mode": mode, "padding_mode": padding, "align_corners": align_corners}
    use = Use("GridSample", inputs, options, opset=16)

    expected = torch.nn.functional.grid_sample(*map(torch.from_numpy, inputs), **options)

    assert_close(use.run(), {"y0": expected.numpy()}, use)


def test_a_cache_that_grows_gives_what_the_whole_sequence_does(rng):
    inputs = "float[1, n, 32] x, int64[1, n] at, float[1, 4, p, 8] pk, float[1, 4, p, 8] pv"
    inputs += ", float[20, 4] table"
    body = """
        q = RotaryEmbedding <num_heads = 4> (x, table, table, at)
        y, k, v = Attention <is_causal = 1, q_num_heads = 4, kv_num_heads = 4> (q, q, x, , pk, pv)
    """
    source = parsed(body, inputs, opset=23)
    source.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, "kv"))
    model, d = tw.load_model(source), Draw(rng)
    x, table, nothing = d.reals(1, 20, 32), d.reals(20, 4), d.reals(1, 4, 0, 8)

    def step(start, end, k=nothing, v=nothing):
        places = np.arange(start, end)[None]
        return model.run({"x": x[:, start:end], "at": places, "pk": k, "pv": v, "table": table})

    whole, cache = step(0, 20)["y"], {}
    for start, end in pairwise([0, 7, 8, 9, 12, 13, 18, 20]):
        y = (cache := step(start, end, **cache)).pop("y")
        np.testing.assert_allclose(y, whole[:, start:end], atol=1e-5)


def test_attention_and_rms_norms_run_on_their_kernels(rng):
    d = Draw(rng)
    step = [d.reals(1, 1, 32), *d.reals(2, 1, 1, 16), None, *d.reals(2, 1, 2, 9, 8)]
    heads = {"q_num_heads": 4, "kv_num_heads": 2, "is_causal": 1}
    for use, kernel in [
        (Use("Attention", list(d.reals(3, 1, 2, 9, 8)), {"is_causal": 1}, 1, 23), "(causal=True)"),
        (Use("Attention", step, heads, 3, 23), " Attention()"),
        (Use("RMSNormalization", [d.reals(3, 8), d.reals(8)], {}, 1, 23), "Kernel(post_ops=mul"),
    ]:
        printed = str(tw.load_model(use.model()))

        assert kernel in printed
        assert "_VisibleKeys" not in printed


@each_family
def test_a_saved_model_gives_the_same_bits(family, rng, tmp_path):
    use = family(Draw(rng))
    tw.load_model(use.model()).save(tmp_path / "model.twm")

    outputs = tw.load_model(tmp_path / "model.twm").run(use.feed)

    np.testing.assert_equal(outputs, use.run())


@pytest.mark.parametrize("family", [attention, rms_normalization, rotary_embedding, einsum])
@pytest.mark.parametrize("count", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_an_export_to_tosa_gives_the_same(family, count, rng):
    uses = (family(Draw(rng)) for _ in repeat(None))
    for use in islice((use for use in uses if len(use.inputs) <= 4), count):  # with no cache
        first, *others = use.feed
        text = tw.load_model(use.model(constants=others)).to_tosa()

        (y,) = run_tosa(text, [use.feed[first]])

        expected = use.run()
        assert_close({"y0": y.reshape(expected["y0"].shape)}, expected, use)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *[(grid_sample, "GridSample"), (roi_align, "RoiAlign"), (col2im, "ColumnsToImage")],
        *[(dft, "Fourier"), (one_hot, "OneHot"), (hardmax, "OneHot"), (det, "Determinant")],
        *[(unique, "Unique"), (tensor_scatter, "UpdateCache"), (lstm, "Recurrence")],
    ],
)
def test_an_export_to_tosa_says_what_it_lacks(family, name, rng):
    use = family(Draw(rng))

    with pytest.raises(tw.UnsupportedError, match=name):
        tw.load_model(use.model(constants=list(use.feed)[1:])).to_tosa()


def damaged(use, d):
    """The use with one odd attribute, or with an input of an odd value, shape or type."""
    number = d.pick(-(1 << 63), -9, -2, -1, 0, 1, 7, 1 << 40, (1 << 63) - 1)
    real = d.pick(float(number), math.nan, math.inf, -math.inf)
    if use.attributes and d.size(0, 2) == 0:
        name = d.pick(*use.attributes)
        odd = d.pick(number, number, number, real, "odd", [number], [number] * 4)
        return use._replace(attributes=use.attributes | {name: odd})
    inputs, at = list(use.inputs), d.size(0, len(use.inputs) - 1)
    x = np.array(0.0 if inputs[at] is None else inputs[at])
    changed = x.copy()
    changed.flat[:1] = np.array(real if x.dtype.kind == "f" else number).astype(x.dtype)
    cuts = [x[0], x[:0], x[..., 1:], x.T] if x.ndim and x.size else []
    retyped = x.astype(d.pick("bool", "int8", "uint64", "float16"))
    inputs[at] = d.pick(changed, changed, changed, x[None], retyped, None, *cuts)
    return use._replace(inputs=inputs)


@each_family
@pytest.mark.parametrize("count", [20, pytest.param(200, marks=pytest.mark.slow)])
def test_bad_input_gives_a_result_or_one_of_our_errors(family, count, rng):
    d, refused = Draw(rng), 0
    for _ in range(count):
        with np.errstate(all="ignore"):
            use = damaged(family(d), d)
        try:
            use.run()
        except tw.Error:
            refused += 1
        except Exception as error:
            error.add_note(str(use))
            raise

    assert refused


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "message"),
    [
        ("OneHot", [[1], 1 << 40, [0.0, 1.0]], {}, "GiB of memory"),
        ("DFT", [np.ones((1, 4, 1)), 1 << 40], {}, "GiB of memory"),
        ("DFT", [np.ones((1, 4, 3))], {}, "must end in 1 or 2 parts"),
        ("STFT", [np.ones((1, 4, 1)), 0], {}, "the step must be"),
        ("STFT", [np.ones((1, 4, 1)), 1, np.ones(5)], {}, "longer than the signal"),
        ("MelWeightMatrix", [8, 16, 8000, 0.0, 9000.0], {}, "no range below half of 8000"),
        ("MelWeightMatrix", [1 << 30, 1, 8000, 0.0, 4000.0], {}, "over 67,108,864 weights"),
        ("RoiAlign", [np.ones((1, 1, 2, 2)), [[0, 0, 1e9, 1e9]], [0]], {}, "too many"),
        ("RoiAlign", [np.ones((1, 1, 2, 2)), [[0, 0, 1.0, 1]], [1]], {}, "not among 1"),
        ("GridSample", [np.ones((1, 1, 2, 2)), np.ones((1, 2, 2, 3))], {}, "does not fit"),
        ("Col2Im", [np.ones((1, 4, 5)), [3, 3], [2, 2]], {}, r"channels \* 4, 4\)"),
        ("ReverseSequence", [np.ones((2, 1)), [3]], {}, "3 does not fit 2 steps"),
        ("TensorScatter", [*np.ones((2, 1, 3, 1)), [1]], {}, "do not fit a cache of 3"),
        ("Attention", list(np.ones((3, 1, 2, 6))), {}, "number of heads"),
        ("BitShift", [[1], [1]], {"direction": "UP"}, "direction='UP'"),
        ("BitCast", [[1]], {"to": 1}, "differ in width"),
        ("EyeLike", [np.ones((2, 2))], {"dtype": 17}, "FLOAT8E4M3FN"),
        ("OneHot", [[1], 2, np.array(["off", "on"], object)], {}, "STRING"),
    ],
)
def test_an_error_names_its_cause(operator, inputs, attributes, message):
    with pytest.raises(tw.Error, match=message):
        Use(operator, inputs, attributes, opset=26).run()
