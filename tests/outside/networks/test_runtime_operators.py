"""ONNX Runtime's own operators, one node at a time, beside ONNX Runtime."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.networks import assert_agrees_with_onnxruntime
from tests.support.onnx_files import one_operator

BATCH, LENGTH, HEADS, SIZE = 3, 5, 2, 8
WIDTH = HEADS * SIZE


def runtime_operator(operator, x, *constants, **options):
    return one_operator(operator, x, *constants, **{"domain": "com.microsoft"} | options)


def assert_agrees(operator, x, *constants, **options):
    model = runtime_operator(operator, x, *constants, **options)
    for expected in assert_agrees_with_onnxruntime(model, x, f"{operator} {options}").values():
        assert np.isfinite(expected).all()


@pytest.fixture
def random(rng):
    return lambda *shape: rng.standard_normal(shape, np.float32) / 2


def quantised(rng, shape, along, dtype):
    """Bytes, scales and zero points. ONNX Runtime's sums may saturate with more than 7 bits."""
    least, zero = (0, 61) if dtype == "uint8" else (-64, 0)
    scales = np.asarray(rng.uniform(0.004, 0.01, along), np.float32)
    return rng.integers(least, least + 128, shape, dtype), scales, np.full(along, zero, dtype)


def random_mask(rng, form, keys):
    """Each query keeps a key: the first, or the second if the sequences have starts."""
    ends = rng.integers(2, keys + 1, BATCH, np.int32)
    if form in ("ends", "starts"):
        return ends if form == "ends" else np.concatenate([ends, np.int32([1, 0, 1])])
    shape = {"keys": (BATCH, keys), "pairs": (BATCH, LENGTH, keys), "column": (BATCH, 1)}[form]
    return np.int32((rng.random(shape) < 0.6) | (np.arange(shape[-1]) == 0))


@pytest.mark.parametrize("form", [None, "ends", "starts", "keys", "pairs", "column"])
def test_attention_with_each_form_of_mask(form, rng, random):
    for _ in range(8):
        past = int(rng.choice([0, 0, 3]))
        options = {"num_heads": HEADS, "unidirectional": int(rng.random() < 0.5)}
        options |= {"scale": 0.7} if rng.random() < 0.5 else {}
        options |= {"mask_filter_value": -2.0} if rng.random() < 0.5 else {}
        sizes = [WIDTH, WIDTH, WIDTH if past else int(rng.choice([WIDTH, 6]))]
        options |= {"qkv_hidden_sizes": sizes} if sizes[2] != WIDTH else {}
        mask = form and random_mask(rng, form, past + LENGTH)
        if form == "starts" and options["unidirectional"]:
            options["mask_filter_value"] = -2.0  # scores lose their digits beside -10000
        bias = random(*rng.choice([1, BATCH], 1), *rng.choice([1, HEADS], 1), LENGTH, LENGTH)
        others = [random(2, BATCH, HEADS, past, SIZE)] if past else [None, bias][: rng.integers(3)]
        weights = random(7, sum(sizes)), random(sum(sizes))
        x = random(BATCH, LENGTH, 7)
        assert_agrees("Attention", x, *weights, mask, *others, results=1 + bool(past), **options)


@pytest.mark.parametrize("form", [None, "ends", "keys", "pairs"])
@pytest.mark.parametrize("source", ["self", "past", "cross", "heads apart"])
def test_multi_head_attention(source, form, rng, random):
    new, past = LENGTH if source in ("self", "past") else 7, 4 * (source == "past")
    shape = (BATCH, HEADS, new, SIZE) if source == "heads apart" else (BATCH, new, WIDTH)
    inputs = [random(*shape), random(*shape), random(3 * WIDTH)]
    inputs += [form and random_mask(rng, form, past + new), random(1, HEADS, LENGTH, past + new)]
    inputs += [random(BATCH, HEADS, past, SIZE) for _ in range(2 * bool(past))]
    for causal in (0, 1) if new == LENGTH else (0,):
        options = {"num_heads": HEADS, "unidirectional": causal, "results": 3 if past else 1}
        assert_agrees("MultiHeadAttention", random(BATCH, LENGTH, WIDTH), *inputs, **options)


@pytest.mark.parametrize(("dtype", "along"), [("int8", ()), ("uint8", ()), ("int8", (3 * WIDTH,))])
def test_quantised_products(dtype, along, rng, random):
    w, w_scale, w_zero = quantised(rng, (9, 3 * WIDTH), along, dtype)
    x, bias = rng.integers(0, 256, (BATCH, LENGTH, 9), np.uint8), random(3 * WIDTH)
    scale, zero, mask = np.float32(0.01), np.uint8(120), random_mask(rng, "ends", LENGTH + 2)
    past = random(2, BATCH, HEADS, 2, SIZE)

    assert_agrees("DynamicQuantizeMatMul", random(BATCH, LENGTH, 9), w, w_scale, w_zero, bias)
    assert_agrees("DynamicQuantizeMatMul", random(9), w, w_scale)
    assert_agrees("MatMulIntegerToFloat", x, w, scale, w_scale, zero, w_zero, bias)
    assert_agrees("MatMulIntegerToFloat", x, w, scale, w_scale)
    inputs = w, bias, scale, w_scale, mask, zero, w_zero, past
    assert_agrees("QAttention", x, *inputs, results=2, num_heads=HEADS, unidirectional=1)


@pytest.mark.parametrize("has_options", [False, True])
def test_embeddings(has_options, rng, random):
    words, segments, places = (rng.integers(n, size=(BATCH, LENGTH), dtype="i4") for n in (9, 2, 7))
    shapes = (9, WIDTH), (7, WIDTH), (2, WIDTH), (WIDTH,), (WIDTH,)
    arrays, mask = [random(*shape) for shape in shapes], random_mask(rng, "keys", LENGTH)
    tables = (quantised(rng, shape, (), "uint8") for shape in shapes)
    integers, scales, zeros = map(list, zip(*tables, strict=True))
    if not has_options:
        segments = mask = places = arrays[2] = integers[2] = scales[2] = zeros[2] = None

    assert_agrees("EmbedLayerNormalization", words, segments, *arrays, mask, places, results=3)
    inputs = segments, *integers, mask, *scales, *zeros
    assert_agrees("QEmbedLayerNormalization", words, *inputs, results=2, epsilon=0.01)


@pytest.mark.parametrize("skip", [(BATCH, LENGTH, WIDTH), (LENGTH, WIDTH)])
def test_norms(skip, random):
    x, skip, (scale, shift, bias) = random(BATCH, LENGTH, WIDTH), random(*skip), random(3, WIDTH)
    options = {"results": 4, "epsilon": 0.1}

    assert_agrees("SkipLayerNormalization", x, skip, scale)
    assert_agrees("SkipLayerNormalization", x, skip, scale, shift, bias, **options)
    assert_agrees("SkipSimplifiedLayerNormalization", x, skip, scale, bias, **options)
    options = {"domain": "", "version": 11, "epsilon": 0.1}
    assert_agrees("LayerNormalization", x, scale, shift, results=3, **options)
    assert_agrees("SimplifiedLayerNormalization", x, scale, results=2, **options)
    assert_agrees("SimplifiedLayerNormalization", x, random(LENGTH, WIDTH), axis=1, **options)


def test_activations(random):
    x, bias = 6 * random(BATCH, LENGTH, WIDTH), random(WIDTH)

    for operator in ("Gelu", "FastGelu", "QuickGelu"):
        assert_agrees(operator, x)
    for operator in ("BiasGelu", "FastGelu"):
        assert_agrees(operator, x, bias)
    assert_agrees("QuickGelu", x, alpha=-0.5)


@pytest.mark.parametrize("flags", range(16))
def test_products_with_transposes(flags, random):
    names = "transA", "transB", "transBatchA", "transBatchB"
    options = {name: flags >> i & 1 for i, name in enumerate(names)}

    def lying(x, letter):
        x = x.mT if options[f"trans{letter}"] else x
        return np.ascontiguousarray(np.moveaxis(x, -2, 0) if options[f"transBatch{letter}"] else x)

    a, b = lying(random(2, 3, 4, 5), "A"), lying(random(2, 3, 5, 6), "B")
    assert_agrees("FusedMatMul", a, b, alpha=1 + flags % 3 / 2, **options)


@pytest.mark.parametrize(
    ("activation", "numbers"),
    [
        ("Relu", {}),
        ("Tanh", {}),
        ("Sigmoid", {}),
        ("LeakyRelu", {"alpha": 0.3}),
        ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
        ("Clip", {"min": -0.5, "max": 0.25}),
        ("Selu", {"alpha": 0.3, "gamma": 1.5}),
    ],
)
def test_products_with_activations(activation, numbers, random):
    if activation != "Clip":
        options = {f"activation_{name}": number for name, number in numbers.items()}
        inputs = random(4, 5), random(6, 5), random(6)
        assert_agrees("FusedGemm", *inputs, transB=1, alpha=2.0, activation=activation, **options)
    if activation != "Selu":
        options = {"activation_params": [*numbers.values()]} if numbers else {}
        inputs = random(2, 3, 5, 5), random(4, 3, 3, 3), random(4), random(2, 4, 5, 5)
        assert_agrees("FusedConv", *inputs, pads=[1] * 4, activation=activation, **options)


@pytest.mark.parametrize(("dtype", "per_gate"), [("int8", True), ("uint8", False)])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_a_quantised_lstm_rounds_its_input_and_its_state(direction, dtype, per_gate, rng, random):
    count = 1 + (direction == "bidirectional")
    along = (count, 4 * SIZE) if per_gate else (count,)
    (w, *for_w), (r, *for_r) = (
        quantised(rng, (count, n, 4 * SIZE), along, dtype) for n in (6, SIZE)
    )
    others = random(count, 8 * SIZE), None, *random(2, count, 1, SIZE), random(count, 3 * SIZE)

    inputs = random(LENGTH, 1, 6), w, r, *others, *for_w, *for_r
    assert_agrees("DynamicQuantizeLSTM", *inputs, results=3, hidden_size=SIZE, direction=direction)


X, W = np.ones((BATCH, LENGTH, WIDTH), "f4"), np.ones((WIDTH, 3 * WIDTH), "f4")


@pytest.mark.parametrize(
    ("operator", "inputs", "options", "message"),
    [
        ("Attention", [W], {"do_rotary": 1}, "do_rotary=1"),
        ("Attention", [W], {"past_present_share_buffer": 1}, "past_present_share_buffer=1"),
        ("Attention", [W, None, np.ones((BATCH, 1, 9, 9), "i4")], {}, "only for GPUs"),
        ("Attention", [W, None, np.ones(3 * BATCH + 2, "i4")], {}, "only for GPUs"),
        ("MultiHeadAttention", [], {}, "packed keys and values"),
        ("MultiHeadAttention", [X, X, *[None] * 5, np.int32(2)], {}, "a shared buffer"),
        ("MultiHeadAttention", [X, X], {"results": 4}, "the scores as a result"),
        ("FusedGemm", [W], {"activation": "ScaledTanh"}, "activation='ScaledTanh'"),
    ],
)
def test_forms_that_are_not_served_are_refused_by_name(operator, inputs, options, message):
    options = options | ({"num_heads": HEADS} if "Attention" in operator else {})
    model = runtime_operator(operator, X, *inputs, **options)

    with pytest.raises(tw.UnsupportedError, match=f"{operator}.*{message}"):
        tw.load_model(model).run(X)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([W, None, np.ones((BATCH, 4), "i4")], {}, r"mask of shape \(3, 4\) does not fit"),
        ([W, None, np.ones(BATCH, "f4")], {}, "must be integers"),
        ([W], {"num_heads": 3}, "does not divide into 3 heads"),
        ([W], {"num_heads": 0}, "number of heads"),
        ([W], {"qkv_hidden_sizes": [24, 24]}, "must be 3 numbers"),
    ],
)
def test_an_attention_that_does_not_fit_its_inputs_is_refused(inputs, options, message):
    model = runtime_operator("Attention", X, *inputs, **{"num_heads": HEADS} | options)

    with pytest.raises(tw.Error, match=message):
        tw.load_model(model).run(X)
