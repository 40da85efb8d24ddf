"""The same scripts on ONNX Runtime and on `tilewright.interop.onnxruntime`."""

import dataclasses
import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.support.onnx_files import onnx, parsed, parser
from tests.support.outside import require_module
from tilewright.interop import onnxruntime as ours

theirs = require_module("onnxruntime")

X = np.float32([[1, -2, 3], [-4, 5, 6]])
FEED = {"x": X, "keep": np.array(True)}
ORIGIN = "producer_name graph_name graph_description domain description version"


@pytest.fixture
def path(tmp_path):
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17], producer_name: "maker", domain: "org.example",
         model_version: 3, doc_string: "Two heads", metadata_props: ["character": "a b é"]>
        heads (float[batch, 3] x, bool keep, float[3] w = {1, 2, 3})
           => (double[batch, 3] scaled, int64[batch] best, bool kept) {
            product = Mul (x, w)  scaled = Cast <to = 11> (product)
            best = ArgMax <axis = 1, keepdims = 0> (x)  kept = Not (keep)
        }""")
    onnx.save(model, tmp_path / "heads.onnx")
    return tmp_path / "heads.onnx"


def described(session):
    meta = session.get_modelmeta()
    return (
        [(each.name, each.type, each.shape) for each in session.get_inputs()],
        [(each.name, each.type, each.shape) for each in session.get_outputs()],
        {name: getattr(meta, name) for name in ["custom_metadata_map", *ORIGIN.split()]},
        session.get_providers(),
        session.get_provider_options(),
    )


def script(runtime, source):
    options = runtime.SessionOptions()
    options.log_severity_level, options.enable_cpu_mem_arena = 4, False
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = runtime.ExecutionMode.ORT_SEQUENTIAL
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    assert "CPUExecutionProvider" in runtime.get_available_providers()
    providers = [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]
    session = runtime.InferenceSession(source, sess_options=options, providers=providers)
    runs = [
        session.run(None, FEED),
        session.run([], {**FEED, "speaker": None}, runtime.RunOptions()),
        session.run(output_names=["best", "scaled", "best"], input_feed={**FEED, "x": X.tolist()}),
    ]
    entry = session.get_session_options().get_session_config_entry(
        "session.intra_op.allow_spinning"
    )
    return described(session), entry, [[(y.dtype, y.tolist()) for y in run] for run in runs]


@pytest.mark.parametrize("form", [str, lambda path: path, lambda path: path.read_bytes()])
def test_a_script_gives_what_it_gives_on_onnx_runtime(form, path):
    assert script(ours, form(path)) == script(theirs, form(path))


def test_a_file_that_says_nothing_of_itself_is_described_alike():
    source = parsed("y = Relu (x)", "float[?, 3] x").SerializeToString()

    found, expected = (described(each.InferenceSession(source)) for each in (ours, theirs))

    assert (found[0], found[2]) == (expected[0], expected[2])
    assert found[1] == [("y", "tensor(float)", [None, None])]


def test_a_saved_or_pickled_model_is_described_as_its_source(path):
    session = ours.InferenceSession(path)
    session.model.save(saved := path.with_suffix(".twm"))

    for copy in (ours.InferenceSession(saved), pickle.loads(pickle.dumps(session))):
        assert described(copy) == described(session)


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_onnx_runtimes_names_and_defaults(name):
    options, real = getattr(ours, name)(), getattr(theirs, name)()

    for field in (each.name for each in dataclasses.fields(options) if each.init):
        default = getattr(real, field)
        assert getattr(options, field) == getattr(default, "value", default), field
    with pytest.raises(AttributeError):
        options.misspelt = 1


@pytest.mark.parametrize("name", ["GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"])
def test_enumerations_have_onnx_runtimes_members(name):
    members = {key: each.value for key, each in getattr(theirs, name).__members__.items()}

    assert dict(getattr(ours, name).__members__) == members


def test_a_provider_that_is_not_available_is_skipped_with_a_warning(path):
    with pytest.warns(UserWarning, match="DmlExecutionProvider"):
        session = ours.InferenceSession(
            path, None, ["DmlExecutionProvider", "CPUExecutionProvider"]
        )

    assert session.get_providers() == ["CPUExecutionProvider"]


def test_what_cannot_be_served_is_refused(path):
    session = ours.InferenceSession(path)

    with pytest.raises(tw.ArgumentError, match=r"not \['w'\].*cannot be overridden"):
        session.run(None, {**FEED, "w": X[0]})
    with pytest.raises(tw.ArgumentError, match=r"takes \['x', 'keep'\], got \['x'\]"):
        session.run(None, {"x": X})
    with pytest.raises(tw.UnsupportedError, match="optimized_model_filepath"):
        ours.InferenceSession(path, ours.SessionOptions(optimized_model_filepath="optimized.onnx"))


def test_a_seed_gives_each_new_session_one_series_of_runs(monkeypatch):
    monkeypatch.setattr(ours, "_seed", None)  # so that it is put back
    source = parsed("y = RandomNormalLike (x)", "float[2, 3] x").SerializeToString()

    def series():
        session = ours.InferenceSession(source)
        return [session.run(None, {"x": X})[0].tolist() for _ in range(2)]

    assert series() != series()
    ours.set_seed(0)
    first, second = series()
    assert series() == [first, second] != [first, first]
