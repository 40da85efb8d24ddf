"""The walk that reads large tensors past Protocol Buffers, beside that library's own parser."""

import io
import sys

import numpy as np
import pytest

import tilewright as tw
from tests.support.fuzzing import damaged_copies
from tests.support.outside import require_module
from tests.support.processes import run_script

onnx = require_module("onnx")
parsing = require_module("tilewright.graph.onnx.parsing")
tensors = require_module("tilewright.graph.onnx.tensors")
DecodeError = require_module("google.protobuf.message").DecodeError


def with_tensors_everywhere(size):
    """y = x + w + c. It has a third tensor in an unused function's branch."""
    helper, rng = onnx.helper, np.random.default_rng(0)
    w, c, inner = (onnx.numpy_helper.from_array(rng.random(size, np.float32), n) for n in "wci")
    x, y = (helper.make_tensor_value_info(name, w.FLOAT, [size]) for name in "xy")
    branch = helper.make_graph([], "branch", [], [], [inner])
    body = [helper.make_node("If", ["a"], ["b"], then_branch=branch, alpha=0.5)]
    nodes = [
        helper.make_node("Constant", [], ["c"], value=c),
        helper.make_node("Sum", ["x", "w", "c"], ["y"], doc_string="long" * 50),
    ]
    return helper.make_model(
        helper.make_graph(nodes, "graph", [x], [y], [w]),
        opset_imports=[helper.make_opsetid("", 17)],
        functions=[helper.make_function("mine", "Unused", ["a"], ["b"], body, [])],
    )


def restored(message, payloads):
    if message.DESCRIPTOR.name == "TensorProto" and message.raw_data in payloads:
        message.raw_data = payloads[message.raw_data].tobytes()
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                restored(child, payloads)
    return message


def walked(data):
    return parsing.parse(io.BytesIO(data), len(data))


@pytest.mark.parametrize(("size", "taken"), [(4095, 0), (4096, 3), (70_000, 3)])
def test_large_tensors_are_taken_out_wherever_they_lie(size, taken):
    model = with_tensors_everywhere(size)

    message, payloads = walked(model.SerializeToString())

    assert len(payloads) == taken
    assert restored(message, payloads) == model


@pytest.mark.parametrize(("limit", "value"), [("_MOST_FIELDS", 5), ("_MOST_DEPTH", 2)])
def test_past_its_limits_the_walk_leaves_the_rest_to_the_parser(limit, value, monkeypatch):
    monkeypatch.setattr(parsing, limit, value)
    model = with_tensors_everywhere(5000)

    message, payloads = walked(model.SerializeToString())

    assert len(payloads) < 3
    assert restored(message, payloads) == model


def test_a_damaged_file_means_what_it_does_to_the_parser(rng, monkeypatch):
    monkeypatch.setattr(parsing, "_LARGE_BYTES", 24)
    whole, accepted = with_tensors_everywhere(8).SerializeToString(), 0
    for data in [*(whole[:end] for end in range(len(whole))), *damaged_copies(whole, rng, 2000)]:
        try:
            expected = onnx.ModelProto.FromString(data)
        except DecodeError:
            with pytest.raises(tw.FormatError, match="truncated or damaged"):
                walked(data)
        else:
            assert restored(*walked(data)).SerializeToString() == expected.SerializeToString()
            accepted += 1
    assert accepted > 100


def test_a_file_that_shrinks_while_it_is_read_is_refused():
    data = with_tensors_everywhere(5000).SerializeToString()

    with pytest.raises(tw.FormatError, match="truncated"):
        parsing.parse(io.BytesIO(data[:9000]), len(data))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_holds_the_weights_once(tmp_path):
    small, large = tmp_path / "small.onnx", tmp_path / "large.onnx"
    onnx.save(with_tensors_everywhere(1), small)
    onnx.save(with_tensors_everywhere(1 << 21), large)
    process = run_script(f"""
        import re
        import tilewright as tw
        for path in {str(small)!r}, {str(large)!r}:
            tw.load_model(path)
            print(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0])
    """)

    before, after = map(int, process.stdout.split())
    assert (after - before) * 1024 < 1.3 * large.stat().st_size


def test_a_model_runs_on_the_data_that_was_taken_out():
    source = with_tensors_everywhere(5000)

    model = tw.load_model(source.SerializeToString())

    w, c = source.graph.initializer[0], source.graph.node[0].attribute[0].t
    expected = onnx.numpy_helper.to_array(w) + onnx.numpy_helper.to_array(c)
    np.testing.assert_array_equal(model.run(np.zeros(5000, np.float32))["y"], expected)


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
@pytest.mark.parametrize("name", tensors._TYPES)
def test_listed_numbers_are_read_as_onnx_reads_them(name, shape, rng):
    code = onnx.TensorProto.DataType.Value(name)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
    numbers = rng.integers(-(1 << 63), 1 << 63, shape) if "INT" in name else rng.normal(size=shape)
    array = np.asarray(numbers > 0 if name == "BOOL" else numbers).astype(dtype)
    tensor = onnx.helper.make_tensor("t", code, shape, array.ravel())
    assert not tensor.HasField("raw_data")

    found = tensors.TensorReader().read(tensor)

    assert (found.dtype, found.shape) == (dtype, shape)
    assert found.tobytes() == onnx.numpy_helper.to_array(tensor).tobytes() == array.tobytes()
