"""The operators that move, select or count, and those of signals and control flow."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.graphs import DEFINITIONS
from tests.support.outside import CHECKOUT
from tests.support.pooling import pick
from tests.support.tflite_files import (
    Builder,
    Element,
    Fed,
    Steps,
    assert_agrees,
    builder,
    one_operator,
    run_litert,
)
from tilewright.compat import armnn

RANDOM = np.random.default_rng(0)
IMAGE = RANDOM.normal(0, 3, (2, 4, 6, 8)).astype("f4")
X, POSITIVE, ROW = Fed(IMAGE), Fed(abs(IMAGE) + 1), Fed(IMAGE[0, 0, 0])
WHOLE, MASK = Fed(np.rint(IMAGE).astype("i4")), Fed(IMAGE > -4)
DIVISORS = np.int32([1, -1, 2, -2, 3, -3, 7, -7])
F32, I32, I64, BOOL = map(Element, ("f4", "i4", "i8", "?"))
WIDTHS = [[0, 1], [2, 0], [1, 3], [0, 0]]

# Each is an operator, the inputs after x, and its options.
MOVES = [
    ("BATCH_TO_SPACE_ND", [[2, 1], [[1, 2], [0, 1]]], {}),
    ("BROADCAST_TO", [[3, 2, 4, 6, 8]], {}),
    ("DEPTH_TO_SPACE", [], {"block_size": 2}),
    ("EXPAND_DIMS", [-2], {}),
    ("GATHER", [[[3, 0], [5, 5]]], {"axis": -2}),
    ("GATHER_ND", [[[1, 3], [0, 2]]], {}),
    ("MIRROR_PAD", [WIDTHS], {"mode": 0}),
    ("MIRROR_PAD", [WIDTHS], {"mode": 1}),
    ("PAD", [WIDTHS], {}),
    ("RESHAPE", [[4, -1, 3]], {}),
    ("RESHAPE", [], {"new_shape": [-1, 2]}),
    ("REVERSE_V2", [[1, 2]], {}),
    ("SLICE", [[1, 0, 2, 3], [1, -1, 3, -1]], {}),
    ("SPACE_TO_BATCH_ND", [[3, 2], [[1, 1], [0, 2]]], {}),
    ("SPACE_TO_DEPTH", [], {"block_size": 2}),
    ("TILE", [[1, 2, 3, 1]], {}),
    ("TRANSPOSE", [[3, 0, 2, 1]], {}),
]
# Each is an operator, its inputs, and its options or its `result`.
OTHERS = [
    *[(kind, [X], {}) for kind in ("CEIL", "COS", "FLOOR", "NEG", "SIGN", "SIN", "SQUARE")],
    *[(kind, [POSITIVE], {}) for kind in ("LOG", "RSQRT", "SQRT")],
    *[(kind, [ROW, POSITIVE], {}) for kind in ("DIV", "FLOOR_DIV", "MAXIMUM", "MINIMUM")],
    *[(kind, [WHOLE, DIVISORS], {}) for kind in ("ADD", "DIV", "FLOOR_DIV", "FLOOR_MOD", "MUL")],
    *[(kind, [WHOLE, abs(DIVISORS)], {}) for kind in ("BITWISE_XOR", "POW", "RIGHT_SHIFT")],
    *[
        (kind, [WHOLE, DIVISORS], {"result": BOOL})
        for kind in ("EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "NOT_EQUAL")
    ],
    *[(kind, [MASK, Fed(ROW.value > 0)], {}) for kind in ("LOGICAL_AND", "LOGICAL_OR")],
    *[(kind, [MASK, [0, 3]], {"keep_dims": False}) for kind in ("REDUCE_ALL", "REDUCE_ANY")],
    *[(kind, [X, [-1]], {"keep_dims": True}) for kind in ("REDUCE_MIN", "REDUCE_PROD")],
    ("ADD_N", [X, POSITIVE, X], {}),
    ("ARG_MAX", [X, [2]], {"result": I32, "output_type": 2}),
    ("ARG_MIN", [WHOLE, -1], {"result": I64, "output_type": 4}),
    ("CAST", [X], {"result": I32}),
    ("CAST", [WHOLE], {"result": BOOL}),
    ("CONCATENATION", [X, IMAGE[:, :1], POSITIVE], {"axis": -3}),
    (
        "CONCATENATION",
        [Fed(Steps(IMAGE.astype("i1").view("u1"), s, 9)) for s in (1, 0.3)],
        {"axis": 3},
    ),
    (
        "CONV_3D",
        [Fed(IMAGE[None]), IMAGE.reshape(2, 2, 3, 8, 4)],
        {f"stride_{a}": 2 for a in "dhw"},
    ),
    ("CUMSUM", [X, 2], {"exclusive": True, "reverse": True}),
    ("DEQUANTIZE", [Fed(IMAGE.astype("f2"))], {"result": F32}),
    (
        "DEQUANTIZE",
        [Fed(Steps(IMAGE.astype("i1"), [1, 2, 3, 4], [0, 1, 2, 3], 1))],
        {"result": F32},
    ),
    ("EMBEDDING_LOOKUP", [Fed(np.int32([3, 0, 3])), IMAGE[0, 0]], {"result": F32}),
    ("FILL", [[2, 3], Fed(np.array(1.5, "f4"))], {}),
    ("FLOOR_MOD", [X, DIVISORS.astype("f4")], {}),
    ("LOGICAL_NOT", [MASK], {}),
    ("ONE_HOT", [WHOLE, 3, np.float32(5), np.float32(-1)], {"result": F32, "axis": 1}),
    ("PACK", [X, POSITIVE], {"axis": -2, "values_count": 2}),
    ("PADV2", [X, WIDTHS, np.float32(-2.5)], {}),
    ("POW", [POSITIVE, ROW], {}),
    ("QUANTIZE", [X], {"result": Element("i1", 0.03, -7)}),
    ("QUANTIZE", [Fed(Steps(IMAGE.astype("i1"), 0.5, 3))], {"result": Element("u1", 0.5, 131)}),
    ("RANGE", [Fed(np.array(7, "i4")), -4, -3], {}),
    ("RANK", [X], {"result": I32}),
    ("REVERSE_SEQUENCE", [X, [2, 5]], {"seq_dim": 2, "batch_dim": 0}),
    ("ROUND", [Fed(np.float32([0.5, 1.5, -2.5, 2.6]))], {}),
    ("SCATTER_ND", [[[1], [3], [1]], Fed(IMAGE[0, 0, :3]), [5, 8]], {}),
    ("SELECT", [np.array([True, False]), X, POSITIVE], {}),
    ("SELECT_V2", [ROW.value > 0, X, np.float32(3)], {}),
    ("SHAPE", [X], {"result": I32, "out_type": 2}),
    ("SPLIT", [-2, X], {"result": [F32] * 3, "num_splits": 3}),
    ("SPLIT_V", [X, [1, -1, 4], -1], {"result": [F32] * 3, "num_splits": 3}),
    ("SQUEEZE", [Fed(IMAGE[:1, :, :1])], {"squeeze_dims": [-2]}),
    ("SQUEEZE", [Fed(IMAGE[:1, :, :1])], {"squeeze_dims": []}),
    ("TOPK_V2", [WHOLE, 3], {"result": [I32, I32]}),
    ("UNPACK", [X], {"result": [F32] * 4, "num": 4, "axis": 1}),
    ("WHERE", [MASK], {"result": I64}),
    ("ZEROS_LIKE", [WHOLE], {}),
]


@pytest.mark.parametrize("x", [IMAGE, Steps(IMAGE.astype("i1"), 0.1, 5)], ids=["float32", "int8"])
@pytest.mark.parametrize(("kind", "others", "options"), MOVES, ids=[case[0] for case in MOVES])
def test_elements_are_moved_exactly(kind, others, options, x):
    assert_agrees(*one_operator(kind, Fed(x), *others, **options), error=0)


@pytest.mark.parametrize(("kind", "inputs", "options"), OTHERS, ids=[case[0] for case in OTHERS])
def test_other_operators(kind, inputs, options):
    assert_agrees(*one_operator(kind, *inputs, **options), DEFINITIONS)


@pytest.mark.parametrize("is_computed", [False, True])
def test_strided_slices_are_those_of_python(is_computed, rng):
    for _ in range(60):
        index, axes = [], rng.integers(1, 5)
        for size in (2, 4, 6, 8)[:axes]:
            start, end = (pick(rng, None, int(rng.integers(-size, size + 2))) for _ in range(2))
            index.append(pick(rng, slice(start, end, pick(rng, 1, 1, 2, -1, -3)), size // 2, -1))
        for extra in (None, ...):
            if rng.random() < 0.4:
                index.insert(rng.integers(len(index) + 1), extra)
        parts = [
            i if isinstance(i, slice) else slice(i if type(i) is int else 0, 0, 1) for i in index
        ]
        lists = [np.int32([getattr(p, a) or 0 for p in parts]) for a in ("start", "stop", "step")]
        marks = {
            "begin": [part.start is None for part in parts],
            "end": [part.stop is None for part in parts],
            "ellipsis": [each is ... for each in index],
            "new_axis": [each is None for each in index],
            "shrink_axis": [type(each) is int for each in index],
        }
        masks = {f"{name}_mask": sum(b << i for i, b in enumerate(m)) for name, m in marks.items()}
        given = [*map(Fed if is_computed else np.array, lists[:2]), lists[2]]
        data, arrays = one_operator("STRIDED_SLICE", X, *given, **masks)

        (y,) = tw.load_model(data, DEFINITIONS).run(arrays).values()

        np.testing.assert_array_equal(y, IMAGE[*index], str(index), strict=True)
        # LiteRT cannot return an empty array, and misreads an ellipsis that stands for no axis.
        if y.size and not (... in index and axes == IMAGE.ndim):
            assert_agrees(data, arrays, DEFINITIONS, error=0)


@pytest.mark.parametrize("length", [(1, 16), (1, 4), (8, 8)])
@pytest.mark.parametrize("kind", ["COMPLEX_ABS", "REAL", "IMAG", "CAST"])
def test_spectra(kind, length):
    model, complex64, x = Builder(), Element("c8"), IMAGE[0, :, : length[0]]
    y = model.add("RFFT2D", [model.input(x.shape, name="x"), model.constant(length)], complex64)
    y = model.add("RESHAPE", [y, model.constant([2, 1, -1])], complex64)
    y = model.add("SQUEEZE", [y], complex64, squeeze_dims=[-2])

    assert_agrees(model.build(model.add(kind, [y])), {"x": x}, DEFINITIONS)


@pytest.mark.parametrize(
    ("time_major", "has_peepholes", "cell_clip"), [(False, False, 10), (True, True, 0.3)]
)
def test_each_run_of_an_lstm_is_like_the_first_in_litert(time_major, has_peepholes, cell_clip, rng):
    model, x, hidden = Builder(), IMAGE[0], 5

    def weights(count, *shape):
        return [model.constant(rng.normal(0, 0.5, shape).astype("f4")) for _ in range(count)]

    inputs = [model.input(x.shape, name="x"), *weights(4, hidden, 8), *weights(4, hidden, hidden)]
    inputs += [*(weights(3, hidden) if has_peepholes else [-1] * 3), *weights(4, hidden), -1, -1]
    inputs += [model.tensor((x.shape[time_major], hidden), is_variable=True) for _ in "hc"]
    options = {"time_major": time_major, "cell_clip": cell_clip, "fused_activation_function": 4}
    data = model.build(model.add("UNIDIRECTIONAL_SEQUENCE_LSTM", [*inputs, *[-1] * 4], **options))
    loaded, (expected,) = tw.load_model(data), run_litert(data, {"x": x}).values()

    for _ in range(2):
        np.testing.assert_allclose(*loaded.run(x).values(), expected, atol=1e-5)


@pytest.mark.parametrize("count", [0, 1, 3])
def test_a_loop_with_a_branch_in_it(count, tmp_path):
    model, states = Builder(), [((), I32), ((8,), F32)]
    with model.subgraph(states[1:]) as (then, (x,), outputs):
        outputs.append(model.add("TANH", [x]))
    with model.subgraph(states[1:]) as (otherwise, (x,), outputs):
        outputs.append(model.add("MUL", [x, model.constant(np.float32(3))]))
    with model.subgraph(states) as (condition, (left, _), outputs):
        outputs.append(model.add("GREATER", [left, model.constant(0)], BOOL))
    with model.subgraph(states) as (body, (left, x), outputs):
        is_second = model.add("EQUAL", [left, model.constant(2)], BOOL)
        outputs.append(model.add("SUB", [left, model.constant(1)], I32))
        branches = {"then_subgraph_index": then, "else_subgraph_index": otherwise}
        outputs.append(model.add("IF", [is_second, x], **branches))
    inputs = [model.input(*state, name) for state, name in zip(states, "nx", strict=True)]
    loop = {"cond_subgraph_index": condition, "body_subgraph_index": body}
    data = model.build(*model.add("WHILE", inputs, [I32, F32], **loop))
    arrays = {"n": np.array(count, "i4"), "x": ROW.value}

    assert_agrees(data, arrays)
    tw.load_model(data).save(saved := tmp_path / "loop.twm")
    np.testing.assert_equal(tw.load_model(saved).run(arrays), tw.load_model(data).run(arrays))
    (path := tmp_path / "loop.tflite").write_bytes(data)
    with pytest.raises(RuntimeError, match="it has IF and WHILE"):
        armnn.ITfLiteParser().CreateNetworkFromBinaryFile(path)


@pytest.mark.parametrize("is_blocked", [False, True])
def test_sparse_weights(is_blocked, rng):
    block = 4 if is_blocked else 1
    blocks = rng.normal(size=(6, 8 // block, block)) * (rng.random((6, 8 // block, 1)) < 0.4)
    is_kept, table, model = blocks.any(-1), builder.table, Builder()
    rows = table(
        "DimensionMetadata",
        format=1,
        array_segments_type=1,
        array_segments=table("Int32Vector", values=[0, *is_kept.sum(1).cumsum().tolist()]),
        array_indices_type=3,
        array_indices=table("Uint8Vector", values=is_kept.nonzero()[1].tolist()),
    )
    outer, inner = (table("DimensionMetadata", dense_size=size) for size in (6, block))
    stored = model.graph.tensors[w := model.constant(blocks[is_kept].astype("f4"))]
    stored.shape, stored.sparsity = (
        [6, 8],
        table(
            "SparsityParameters",
            traversal_order=list(range(2 + is_blocked)),
            block_map=[1] * is_blocked,
            dim_metadata=[outer, rows, inner][: 2 + is_blocked],
        ),
    )
    y = model.add("ADD", [model.input((8,), name="x"), model.add("DENSIFY", [w])])

    assert_agrees(model.build(y), {"x": ROW.value}, DEFINITIONS, error=0)


def test_the_manual_lists_every_operator():
    from tilewright.graph.tflite.importer import OPERATORS

    section = (CHECKOUT / "docs/tflite.md").read_text().split("## Operators")[1].split("\n\n")[1]
    cells = (row.split("|")[2] for row in section.splitlines()[2:])

    assert sorted(name.strip() for cell in cells for name in cell.split(",")) == sorted(OPERATORS)
