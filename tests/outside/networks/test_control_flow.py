"""If, Loop and Scan, beside ONNX Runtime."""

import pickle
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

import tilewright as tw
from tests.support.fuzzing import change_a_value, damaged_copies, load_and_run, redescribed
from tests.support.graphs import calls_of
from tests.support.networks import onnxruntime_outputs
from tests.support.onnx_files import onnx, parser
from tests.support.outside import require_program
from tests.support.processes import run_script
from tilewright.graph import rewrites
from tilewright.graph.limits import DEEPEST_NESTING

X = np.sin(np.arange(12.0)).reshape(4, 3).astype("f4")
WEIGHTS = np.cos(np.arange(9.0)).reshape(3, 3).astype("f4")


def network(signature, body, opset=17, **weights):
    header = f'<ir_version: 8, opset_import: ["" : {opset}]>'
    model = parser.parse_model(f"{header} network {signature} {{ {body} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    return model


def assert_as_onnx_runtime(model, source, inputs):
    outputs, expected = model.run(inputs), onnxruntime_outputs(source, inputs)
    for name, wanted in expected.items():
        np.testing.assert_allclose(outputs[name], wanted, atol=1e-5, strict=True, err_msg=name)


def kinds(graph):
    return [type(node.layer).__name__ for node in graph.nodes]


def nested(w=WEIGHTS):
    """A loop around a conditional, whose branches read from both outer graphs."""
    return network(
        "(float[n, m] x, int64 count) => (float[n, m] y, float[?, n] sums)",
        """
        half = Constant <value_float = 0.5> ()  bias = Mul (x, half)  first = MatMul (x, w)
        y, sums = Loop (count, , first) <body = step (int64 i, bool on, float[n, m] h)
                                               => (bool again, float[n, m] next, float[n] sum) {
            two = Constant <value_int = 2> ()  rest = Mod (i, two)  odd = Cast <to = 9> (rest)
            next = If (odd) <
                then_branch = a () => (float[n, m] p) { q = MatMul (h, w)  p = Tanh (q) },
                else_branch = b () => (float[n, m] r) { s = MatMul (bias, w)  r = Add (h, s) }>
            sum = ReduceMax <axes = [1], keepdims = 0> (next)
            again = Identity (on)
        }>
        """,
        w=w,
    )


SQUEEZE = network(
    "(float[n, 3] x) => (float[] y)",
    """
    rows = Shape <end = 1> (x)  one = Constant <value_ints = [1]> ()  single = Equal (rows, one)
    y = If (single) <
        then_branch = a () => (float[] p) { z = Sub (one, one)  p = Squeeze (x, z) },
        else_branch = b () => (float[] q) { q = Neg (x) }>
    """,
)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_nested_subgraphs_read_from_the_graphs_around_them(count):
    assert_as_onnx_runtime(tw.load_model(nested()), nested(), {"x": X, "count": np.array(count)})


def test_a_conditional_on_shapes_is_folded():
    model = tw.load_model(SQUEEZE)

    assert kinds(model.graph({"x": (1, 3)})) == ["Squeeze"]
    assert kinds(model.graph({"x": (4, 3)})) == ["Arithmetic"]
    for x in (X, X[:1], X[:2]):
        assert_as_onnx_runtime(model, SQUEEZE, {"x": x})


def test_a_branch_is_only_at_fault_when_it_is_taken():
    source = network(
        "(float[4, 3] x, bool c) => (float[] y)",
        """y = If (c) <then_branch = a () => (float[] p) { p = Reshape (w, five) },
                       else_branch = b () => (float[] q) { q = Neg (x) }>""",
        w=WEIGHTS,
        five=np.int64([5]),
    )
    model = tw.load_model(source)

    np.testing.assert_array_equal(model.prepare().run({"x": X, "c": False})["y"], -X)
    with pytest.raises(tw.ShapeError, match=r"'p'.*\(3, 3\) cannot become \(5,\)"):
        model.run({"x": X, "c": True})


def test_nodes_are_ordered_by_what_their_subgraphs_read():
    source = network(
        "(float[4, 3] x, bool c) => (float[] y)",
        """y = If (c) <then_branch = a () => (float[] later) {},
                       else_branch = b () => (float[] q) { q = Neg (later) }>
           later = Relu (x)""",
    )
    model = tw.load_model(source)

    for c, sign in ((True, 1), (False, -1)):
        np.testing.assert_array_equal(model.run({"x": X, "c": c})["y"], sign * X.clip(0))


def test_a_loop_ends_on_its_condition_and_its_state_may_grow():
    source = network(
        "(float[1] x, bool[1] go) => (float[?] y, int64[?, 1] steps)",
        """y, steps = Loop (, go, x) <body = step (int64[1] i, bool[1] on, float[?] h)
                                             => (bool[1] again, float[?] next, int64[1] number) {
            total = ReduceSum (h)  next = Concat <axis = 0> (h, total)
            again = Less (total, limit)  number = Identity (i)
        }>""",
        limit=np.float32(10),
    )

    assert_as_onnx_runtime(tw.load_model(source), source, {"x": X[0, 1:2], "go": np.array([True])})


def test_with_no_iteration_the_stacked_outputs_are_empty_and_rightly_shaped():
    outputs = tw.load_model(nested()).run({"x": X, "count": 0})

    np.testing.assert_allclose(outputs["y"], X @ WEIGHTS, atol=1e-6)
    # The conditional hides its shape, so this one is as declared.
    np.testing.assert_array_equal(outputs["sums"], np.empty((0, 0), "f4"), strict=True)

    model = tw.load_model(scan(""))
    outputs = model.run({"start": X[0], "a": X[:0], "b": X[:0]})

    np.testing.assert_array_equal(outputs["last"], X[0])
    np.testing.assert_array_equal(outputs["all"], np.empty((0, 3), "f4"), strict=True)


def scan(attributes):
    return network(
        "(float[k] start, float[?, ?] a, float[?, ?] b) => (float[k] last, float[?, ?] all)",
        f"""last, all = Scan (start, a, b) <num_scan_inputs = 2, {attributes}
            body = step (float[k] h, float[k] p, float[k] q) => (float[k] next, float[k] out) {{
                m = MatMul (h, w)  next = Add (m, p)  out = Mul (next, q)
            }}>""",
        w=WEIGHTS,
    )


def test_a_scan_follows_its_axes_and_directions():
    source = scan(
        "scan_input_axes = [0, -1], scan_input_directions = [1, 0], "
        "scan_output_axes = [1], scan_output_directions = [1],"
    )
    model = tw.load_model(source)

    assert_as_onnx_runtime(model, source, {"start": X[0], "a": X, "b": X.T.copy()})
    with pytest.raises(tw.ShapeError, match=r"one length, got \[4, 3\]"):
        model.run({"start": X[0], "a": X, "b": WEIGHTS})


def test_outputs_to_stack_must_keep_their_shape():
    source = network(
        "(float[?] x, int64 count) => (float[] y, float[] all)",
        """y, all = Loop (count, , x) <body = step (int64 i, bool on, float[?] h)
            => (bool on, float[?] next, float[?] h) { next = Concat <axis = 0> (h, h) }>""",
    )

    with pytest.raises(tw.ShapeError, match=r"\[\(3,\)\] at first, and then \[\(6,\)\]"):
        tw.load_model(source).run({"x": X[0], "count": 2})


def test_a_body_is_compiled_once():
    model = tw.load_model(nested())
    model.run({"x": X, "count": 2})

    with calls_of(rewrites, "optimize") as compiled:
        model.run({"x": X, "count": 9})

    assert not compiled.called


def test_an_endless_loop_loads_is_prepared_and_stops_at_ctrl_c():
    source = network(
        "() => (float y)",
        """y = Loop (, , start) <body = step (int64 i, bool on, float h)
                                        => (bool on, float next) { next = Neg (h) }>""",
        start=np.float32(1),
    )
    run_script(
        f"""
        import signal, threading
        import tilewright as tw
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model = tw.load_model({source.SerializeToString()!r}).prepare()
        try:
            threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
            model.run({{}})
        except KeyboardInterrupt:
            raise SystemExit(0)
        raise SystemExit(1)
        """,
        timeout=50,
    )


def test_subgraphs_are_saved_and_pickled_with_one_copy_of_a_shared_weight(tmp_path, rng):
    w = rng.standard_normal((200, 200), "f4") / 20
    model, inputs = tw.load_model(nested(w)), {"x": w[:2], "count": 3}
    model.save(path := tmp_path / "nested.twm")
    pickled = pickle.dumps(tw.load_model(path))

    assert w.nbytes < path.stat().st_size < 1.1 * w.nbytes
    assert w.nbytes < len(pickled) < 1.1 * w.nbytes
    for copy in (tw.load_model(path), pickle.loads(pickled)):
        np.testing.assert_equal(copy.run(inputs), model.run(inputs))


def test_control_flow_is_printed_and_drawn_but_not_exported():
    model = tw.load_model(nested())
    command = [require_program("dot"), "-Tsvg"]

    drawn = subprocess.run(command, input=model.to_dot().encode(), capture_output=True, check=True)

    frames = ElementTree.fromstring(drawn.stdout).findall(".//{*}g[@class='cluster']/{*}text")
    assert sorted(frame.text for frame in frames) == ["otherwise", "step", "then"]
    assert "Loop(step=4 layers)" in str(model)
    with pytest.raises(tw.UnsupportedError, match="control flow, here Loop,"):
        model.to_tosa({"x": X.shape})


def conditionals(depth):
    inner = "y0 = Neg (x)"
    for n in range(depth):
        inner = f"""y{n + 1} = If (c) <then_branch = a () => (float[] y{n}) {{ {inner} }},
                                       else_branch = b () => (float[] x) {{}}>"""
    return network(f"(float[4, 3] x, bool c) => (float[] y{depth})", inner)


def test_subgraphs_nest_up_to_the_limit(tmp_path):
    tw.load_model(conditionals(DEEPEST_NESTING)).save(path := tmp_path / "deep.twm")

    (y,) = pickle.loads(pickle.dumps(tw.load_model(path))).run({"x": X, "c": True}).values()

    np.testing.assert_array_equal(y, -X)
    with pytest.raises(tw.FormatError, match="nest over 24 deep"):
        tw.load_model(conditionals(DEEPEST_NESTING + 1))


def test_damaged_subgraphs_run_or_are_refused(rng, tmp_path):
    source, inputs = nested(), {"x": X, "count": 2}
    tw.load_model(source).save(path := tmp_path / "nested.twm")
    copies = [
        *damaged_copies(source.SerializeToString(), rng, 200),
        *(redescribed(path.read_bytes(), lambda d: change_a_value(rng, d)) for _ in range(300)),
    ]

    assert {load_and_run(data, inputs) for data in copies} == {"refused", "failed", "ran"}
