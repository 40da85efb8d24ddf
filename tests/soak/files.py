"""Cases that damage what `loads` and `load_model` read. What still loads must also run."""

import json
import math
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import tilewright as tw
from tests.soak.kernels import check_operation, random_engine
from tests.soak.operations import MOST_ELEMENTS, is_small, random_operation
from tests.support.fuzzing import change_a_value, damaged_copies, load_and_run, redescribed
from tests.support.graphs import DEFINITIONS, random_graph
from tests.support.pooling import pick
from tilewright.graph import Model
from tilewright.operations.attention import DotProductAttention
from tilewright.operations.resize import Resizing
from tilewright.operations.specs import overlaps_itself

_COPIES = 25
_MOST_TAPS = 2000  # the reference takes them one at a time


def loads_case(rng, tally):
    text = tw.dumps(random_operation(rng)) if rng.random() < 0.6 else pick(rng, *_archives())
    document, survivors = json.loads(text), []
    if "out" in document["value"] and rng.random() < 0.2:
        wrapped = {"type": "Plan", "operation": document["value"], "constant": []}
        text = json.dumps(document | {"value": wrapped})
    for _ in range(_COPIES):
        tally.note(data := _damaged_text(rng, text))
        try:
            value = tw.loads(data)
        except (tw.FormatError, tw.UnsupportedError):
            tally["loads refused"] += 1
            continue
        tally["loads took"] += 1
        assert tw.dumps(tw.loads(saved := tw.dumps(value))) == saved
        if isinstance(value, tw.Operation) and _is_quick(value) and _is_served(value):
            survivors.append(value)
    if survivors:
        check_operation(rng, tally, pick(rng, *survivors))


def saved_model_case(rng, tally):
    graph, inputs = random_graph(rng.integers(1 << 32), motifs=pick(rng, 1, 3, 6))
    with tempfile.TemporaryDirectory() as folder:
        Model(graph, DEFINITIONS).save(path := Path(folder, "model.twm"))
        whole = path.read_bytes()
    copies = [redescribed(whole, lambda d: change_a_value(rng, d)) for _ in range(_COPIES)]
    _load_each(rng, tally, [*copies, *damaged_copies(whole, rng, 3)], inputs["x"])


def onnx_case(rng, tally):
    if not find_spec("onnx"):
        tally["cases skipped for want of onnx"] += 1
        return
    from tests.support.onnx_files import NETWORK, X, parsed, with_an_odd_node

    copies = [with_an_odd_node(rng).SerializeToString() for _ in range(_COPIES // 2)]
    copies += damaged_copies(parsed(NETWORK).SerializeToString(), rng, _COPIES)
    _load_each(rng, tally, copies, X)


def _load_each(rng, tally, copies, x):
    with random_engine(rng, tally, emulated=False) as engine:
        for data in copies:
            tally.note(data)
            outcome = load_and_run(data, x, engine if rng.random() < 0.15 else DEFINITIONS)
            tally[f"load_model {outcome}"] += 1


@cache
def _archives():
    """What the tests keep of earlier releases' saved text, descriptors and kernels included."""
    paths = sorted(Path(__file__).parents[1].rglob("*_version_*.jsonl"))
    lines = [line for path in paths for line in path.read_text().splitlines()]
    return [line for line in lines if line.startswith('{"format"')]


def _damaged_text(rng, text):
    if rng.random() < 0.3:
        return next(damaged_copies(text.encode(), rng, 1))
    document = json.loads(text)
    for _ in range(pick(rng, 1, 1, 1, 2)):
        change_a_value(rng, document)
    return json.dumps(document)


def _is_served(operation):
    """Damage may change the types under an algorithm that was asked for by name."""
    try:
        return operation.algorithm == "auto" or bool(tw.plans(operation))
    except tw.UnsupportedError:
        return False


def _is_quick(operation):
    """Whether the reference is, and whether guarded arrays can lie as the inputs do."""
    axes = getattr(getattr(operation, "geometry", None), "axes", ())
    specs = operation._settled().inputs.values()
    if not is_small(operation) or any(map(overlaps_itself, specs)):
        return False
    if isinstance(operation, Resizing):
        reach = operation.geometry.filter.reach
        return all(reach(axis) * axis.outputs < MOST_ELEMENTS for axis in axes)
    if isinstance(operation, DotProductAttention):
        return math.prod(operation.sizes.rows) * operation.sizes.keys < 40 * MOST_ELEMENTS
    return all(axis.taps < _MOST_TAPS for axis in axes)
