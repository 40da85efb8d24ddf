"""TFLite files as a whole: their names, what is refused, damage, and the command."""

import sys
from collections import Counter

import numpy as np
import pytest

import tilewright as tw
from tests.support.command import error_of, facts_of, text_of
from tests.support.fuzzing import damaged_copies, load_and_run
from tests.support.outside import require_module
from tests.support.pooling import pick
from tests.support.tflite_files import Builder, Element, assert_agrees, builder, run_litert

OPERATORS = require_module("tilewright.graph.tflite.importer").OPERATORS
PIXELS = Element("int8", 1 / 127.5, -1)
X = np.arange(-54, 54, dtype="i1").reshape(1, 6, 6, 3)


def network():
    """A quantised classifier of many operators, and the index of its output."""
    model, rng, steps = Builder(), np.random.default_rng(0), Element("int8", 0.05, -9)
    add, constant = model.add, model.constant
    w = constant(rng.integers(-99, 99, (4, 3, 3, 3), "i1"), [0.01, 0.02, 0.01, 0.03])
    bias = constant(np.int32([9, -99, 0, 500]), np.float32([0.01, 0.02, 0.01, 0.03]) / 127.5)
    window = {"stride_h": 1, "stride_w": 1}
    x = model.input((None, 6, 6, 3), PIXELS, "image")
    x = add("PAD", [x, constant([[0, 0], [1, 1], [1, 1], [0, 0]])], PIXELS)
    x = add("CONV_2D", [x, w, bias], steps, padding=1, fused_activation_function=3, **window)
    y = add("MAX_POOL_2D", [x], steps, filter_height=2, filter_width=2, **window)
    x = add("CONCATENATION", [add("HARD_SWISH", [x], steps), y], steps, axis=3)
    x = add("RESIZE_NEAREST_NEIGHBOR", [x, constant([8, 4])], steps)
    bounds = (constant(each) for each in ([0, 1], [0, 7], [1, 2]))
    x = add("STRIDED_SLICE", [x, *bounds], steps, end_mask=1)
    x = add("DEQUANTIZE", [add("MEAN", [x, constant([1, 2])], steps, keep_dims=False)])
    w = add("DEQUANTIZE", [constant(rng.normal(size=(5, 8)).astype("f2"))])
    x = add("SOFTMAX", [add("FULLY_CONNECTED", [x, w, -1])], beta=1)
    return model, add("QUANTIZE", [x], Element("uint8", 1 / 256), "scores")


@pytest.fixture(scope="module")
def whole():
    model, y = network()
    return model.build(y)


def test_a_file_is_told_by_its_content_and_keeps_its_names(whole, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(whole + b"PK, as when labels are appended")

    model = tw.load_model(path)

    assert {name: str(given) for name, given in model.inputs.items()} == {
        "image": "int8[?, 6, 6, 3]"
    }
    assert model.quantization == {"image": (np.float32(1 / 127.5), -1), "scores": (1 / 256, 0)}
    # One step of a mean moves the scores by several.
    assert_agrees(whole, {"image": np.concatenate([X, -X, X // 2])}, steps=4)
    with pytest.raises(tw.DTypeError, match="takes int8"):
        model.run(X / 127.5)


def test_names_that_are_empty_or_repeated_are_told_apart():
    model = Builder()
    a, b, c = (model.input((1,), name=name) for name in ("x", "x", ""))
    outputs = model.add("SUB", [a, b], name="x"), model.add("NEG", [c], name=""), b

    found = tw.load_model(model.build(*outputs)).run({"x": [5.0], "x_1": [3.0], "input": [1.0]})

    assert {name: y.item() for name, y in found.items()} == {"x_2": 2, "output": -1, "x_1": 3}


def test_weights_may_lie_after_the_flatbuffer_at_any_alignment():
    model, w = Builder(), np.float32([1, 2, 3])
    y = model.add("MUL", [model.input((3,), name="x"), model.constant(w)], name="y")
    model.model.buffers[1] = builder.table("Buffer", offset=2001, size=w.nbytes)
    data = model.build(y, infers_shapes=False).ljust(2001) + w.tobytes()

    assert tw.load_model(data).run(w)["y"].tolist() == [1, 4, 9]
    with pytest.raises(tw.FormatError, match="truncated"):
        tw.load_model(data[:-1])


def test_one_error_names_all_that_is_refused():
    model = Builder()
    x = model.input((2, 2))
    x = model.add("Acme", [model.add("RELU", [model.add("Acme", [x])])])
    x = model.add("GATHER", [model.add("SVDF", [x]), model.constant([[0], [1]])], batch_dims=1)
    x = model.add("ADD", [x, model.tensor((2,), is_variable=True)])
    x = model.add("ABS", [model.add("TANH", [x])])
    model.graph.tensors[x].type = builder.schema.TensorType.STRING
    model.model.operatorCodes[-2].builtinCode = 9999

    with pytest.raises(tw.UnsupportedError) as raised:
        tw.load_model(model.build(x, infers_shapes=False))

    assert str(raised.value).split(": ")[1].split(", ") == [
        "ABS with type string",
        "ADD with state that lasts from run to run",
        "GATHER with batch_dims",
        "SVDF",
        "an output with type string",
        "built-in operator number 9999",
        "custom operator 'Acme' (2 times)",
    ]


def test_the_missing_package_is_named(whole, monkeypatch):
    monkeypatch.setitem(sys.modules, "tflite", None)

    with pytest.raises(ModuleNotFoundError, match="pip install tflite"):
        tw.load_model(whole)


@pytest.mark.parametrize(
    ("place", "field", "value", "message"),
    [
        ("model", "version", 4, "schema version 4"),
        ("model", "subgraphs", [], "no subgraph"),
        ("graph", "outputs", [99], "refers to tensor 99"),
        ("conv", "opcodeIndex", 99, "refers to operator code 99"),
        ("conv", "inputs", [6, 0, 1], "nothing defines tensor 't6'"),
        ("conv", "outputs", [2], "'image' is defined twice"),
        ("conv", "builtinOptionsType", 0, "CONV_2D 't5' is invalid"),
        ("weights", "buffer", 99, "refers to buffer 99"),
        ("weights", "shape", [4, 3, 3, 1 << 30], "has only 108 bytes"),
        ("weights", "shape", [4, -3, 3, -3], "cannot have shape"),
        ("steps", "scale", [1, 1, np.nan, 1], "has a scale of nan"),
        ("steps", "zeroPoint", [0, 0, 0, 128], "do not fit its type int8"),
        ("steps", "quantizedDimension", 3, "cannot have 4 scales along axis 3"),
    ],
)
def test_damage_is_named(whole, place, field, value, message):
    model = builder.schema.ModelT.InitFromPackedBuf(whole)
    graph, weights = model.subgraphs[0], model.subgraphs[0].tensors[0]
    graph.tensors[graph.inputs[0]].shapeSignature = None  # so that each layer is checked at once
    places = {"model": model, "graph": graph, "conv": graph.operators[1], "weights": weights}
    setattr(places.get(place, weights.quantization), field, value)

    with pytest.raises(tw.FormatError, match=message):
        tw.load_model(builder.packed(model))


def test_a_file_that_is_cut_short_is_refused(whole):
    for length in range(0, len(whole) - 8, 37):
        with pytest.raises(tw.FormatError):
            tw.load_model(whole[:length])


def test_parts_that_are_shared_many_times_are_refused():
    flat, schema = require_module("flatbuffers").Builder(), builder.schema

    def repeated(offset, count):
        flat.StartVector(4, count, 4)
        for _ in range(count):
            flat.PrependUOffsetTRelative(offset)
        return flat.EndVector()

    tensors = repeated(builder.table("Tensor", name="x" * 100_000).Pack(flat), 10_000)
    schema.SubGraphStart(flat)
    schema.SubGraphAddTensors(flat, tensors)
    subgraphs = repeated(schema.SubGraphEnd(flat), 10_000)
    schema.ModelStart(flat)
    schema.ModelAddVersion(flat, 3)
    schema.ModelAddSubgraphs(flat, subgraphs)
    flat.Finish(schema.ModelEnd(flat), b"TFL3")

    with pytest.raises(tw.FormatError, match="far longer than the file"):
        tw.load_model(bytes(flat.Output()))


@pytest.mark.parametrize(("depth", "message"), [(0, "nest over 24"), (20, "over 100,000")])
def test_subgraphs_that_call_themselves_or_multiply_are_refused(depth, message):
    model, flag, inner = Builder(), Element("?"), 0

    def branching(x):
        return model.add("IF", [x, x], flag, then_subgraph_index=inner, else_subgraph_index=inner)

    for level in range(depth):
        with model.subgraph([((), flag)]) as (index, (x,), outputs):
            outputs.append(branching(x) if level else x)
        inner = index

    with pytest.raises(tw.FormatError, match=message):
        tw.load_model(model.build(branching(model.input((), flag)), infers_shapes=False))


def test_damaged_bytes_do_no_harm(whole, rng):
    outcomes = Counter(load_and_run(data, X) for data in damaged_copies(whole, rng, 400))

    assert outcomes["refused"] > 100
    assert outcomes["ran"] > 10


def with_an_odd_field(whole, rng):
    model = builder.schema.ModelT.InitFromPackedBuf(whole)
    graph, number = model.subgraphs[0], pick(rng, -(1 << 31), -9, -1, 0, 1, 2, 3, (1 << 31) - 1)
    operator, tensor = pick(rng, *graph.operators), pick(rng, *graph.tensors)
    match rng.integers(6):
        case 0:
            code = getattr(builder.schema.BuiltinOperator, pick(rng, *sorted(OPERATORS)))
            vars(model.operatorCodes[operator.opcodeIndex]).update(
                builtinCode=code, deprecatedBuiltinCode=min(code, 127)
            )
        case 1:
            operator.inputs = rng.integers(-1, operator.outputs[0], rng.integers(5)).tolist()
        case 2 if fields := vars(operator.builtinOptions or builder.table("NegOptions")):
            name = pick(rng, *fields)
            is_byte = any(word in name for word in ("padding", "fused", "Type"))
            fields[name] = type(fields[name])(number % 128 if is_byte else number)
        case 3:
            tensor.shape = rng.permutation([*tensor.shape, number])[: rng.integers(6)].tolist()
        case 4:
            tensor.type = int(rng.integers(20))
        case _:
            buffer = pick(rng, *model.buffers[1:])
            buffer.data = buffer.data.copy()
            buffer.data.view("i4")[rng.integers(buffer.data.size // 4)] = number
    return builder.packed(model)


def test_odd_fields_do_no_harm(whole, rng):
    outcomes = Counter(load_and_run(with_an_odd_field(whole, rng), X) for _ in range(150))

    assert outcomes["refused"] > 15
    assert outcomes["ran"] > 15


def test_the_command_quantises_an_image_and_ranks_real_scores(whole, tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.tflite").write_bytes(whole)
    pixels = rng.integers(0, 256, (6, 6, 3), np.uint8)
    require_module("PIL.Image").fromarray(pixels).save("picture.png")

    for options, q in [((), pixels - 128.0), (("--normalize", "unit"), pixels / 2 - 0.99)]:
        (expected,) = run_litert(whole, {"image": np.rint(q[None]).astype("i1")})["scores"]

        facts = facts_of("run", "model.tflite", "picture.png", "-o", "y.npy", *options)

        np.testing.assert_allclose(y := np.load("y.npy")[0], expected.astype(int), atol=4)
        scores = facts["runs"][0]["outputs"]["scores"]
        assert (scores["dtype"], y.dtype) == ("uint8", "uint8")
        assert (scores["top"][0][0]["class"], scores["max"]) == (y.argmax(), y.max() / 256)


def test_the_other_commands_read_it(whole, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(whole)

    assert "from and to quantised" in text_of("explain", path)
    for name in ("model.twm", "model.dot", "model.twm"):
        text_of("export", path, tmp_path / name)
    assert tw.load_model(tmp_path / "model.twm").outputs == ("scores",)
    assert "will not write over" in error_of("export", path, path, "--format", "twm")
