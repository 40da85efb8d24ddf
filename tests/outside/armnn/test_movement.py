"""The layers that move elements, on the real Arm NN and on ours. They agree bit for bit."""

import re

import numpy as np
import pytest

from tests.outside.armnn import problems
from tests.outside.armnn.comparing import assert_agree, on_both
from tests.support.armnn_networks import Layer, Typed, constant, draw_network, run_all
from tests.support.pooling import pick

SHAPE = (4, 8, 6, 4)
FIRST, LAST = ({"DataLayout": f"DataLayout_{layout}"} for layout in problems.LAYOUTS)
BLOCK, EDGES = {"BlockShape": [2, 2]}, [(1, 1), (0, 2)]
SPLITTER = Layer(
    "Splitter", {"origins": [(0, 0, 0, 0), (0, 3, 0, 0)], "sizes": [(4, 3, 6, 4), (4, 5, 6, 4)]}
)
LAYERS = [
    Layer("Reshape", {"TargetShape": (16, 48)}),
    Layer("Permute", {"DimMappings": (0, 2, 3, 1)}),
    Layer("Slice", {"Begin": [1, 0, 2, 1], "Size": [2, 8, 3, 2]}),
    Layer("Stack", {"Axis": 2, "NumInputs": 2, "InputShape": SHAPE}, sources=(0, 0)),
    Layer("Concat", {"origins": [(0, 0, 6, 0), (0, 0, 0, 0)], "axis": 2}, sources=(0, 0)),
    *(Layer("DepthToSpace", {"BlockSize": 2} | layout) for layout in (FIRST, LAST)),
    *(Layer("SpaceToDepth", {"BlockSize": 2} | layout) for layout in (FIRST, LAST)),
    *(Layer("SpaceToBatchNd", BLOCK | {"PadList": EDGES} | layout) for layout in (FIRST, LAST)),
    *(Layer("BatchToSpaceNd", BLOCK | {"Crops": EDGES} | layout) for layout in (FIRST, LAST)),
]
each_type = pytest.mark.parametrize("name", ["Float32", "QAsymmU8"])


@each_type
def test_each_layer_at_the_inputs_scale_and_at_another(rng, name):
    typed, other = problems.random_type(rng, name), problems.random_type(rng, name)
    x = problems.random_data(rng, SHAPE, typed)
    indices = constant(np.int32([[3, 0], [1, 1]]), Typed("Signed32"))
    lists = [*([layer] for layer in LAYERS), [indices, Layer("Gather", {}, sources=(0, 1))]]
    cases = [
        (x, [*before, last._replace(typed=result)], typed)
        for *before, last in lists
        for result in {typed, other}
    ]
    assert_agree(cases, steps=0)


@each_type
def test_splitter(rng, name):
    typed, other = problems.random_type(rng, name), problems.random_type(rng, name)
    x = problems.random_data(rng, SHAPE, typed)
    cases = [(x, [SPLITTER._replace(typed=result)], typed) for result in {typed, other}]
    for _, ours, theirs in on_both(run_all, cases):
        for found, wanted in zip(ours, theirs, strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)


def test_a_concatenation_of_tiles_at_three_scales(rng):
    types = [problems.random_type(rng, "QAsymmU8") for _ in range(3)]
    tiles = [constant(problems.random_data(rng, (2, 3), typed), typed) for typed in types[1:]]
    layer = Layer("Concat", {"origins": [(0, 0), (2, 4), (0, 4)]}, sources=(0, 1, 2))
    assert_agree([(problems.random_data(rng, (4, 4), types[0]), [*tiles, layer], types[0])], 0)


def test_strided_slices(rng):
    x, cases = np.arange(5 * 6 * 7, dtype=np.float32).reshape(5, 6, 7), []
    for _ in range(40):
        shrunk = pick(rng, 0, 0, 1, 2, 7)
        strides = [1 if shrunk >> axis & 1 else pick(rng, 1, 2, -1, -3) for axis in range(3)]
        pairs = [(pick(rng, 0, 1, -9, -4), pick(rng, 4, -1, 9))[:: np.sign(s)] for s in strides]
        begin, end = map(list, zip(*pairs, strict=True))
        end = [begin[axis] + 1 if shrunk >> axis & 1 else end[axis] for axis in range(3)]
        masks = {name: problems.between(rng, 0, 7) for name in ("BeginMask", "EndMask")}
        members = {"Begin": begin, "End": end, "Stride": strides, "ShrinkAxisMask": shrunk}
        cases.append((x, [Layer("StridedSlice", members | masks)]))
    assert_agree(cases)


def test_the_dot_file_has_arm_nns_text(rng):
    strided = {"Begin": [0, 1, 0, 0], "End": [2, -1, 6, 4], "Stride": [1, 2, 1, 1], "EndMask": 1}
    layers = [
        # Arm NN prints nothing of a slice, and reads past the end of a permutation.
        *(layer for layer in LAYERS if layer.kind not in ("Slice", "Permute")),
        SPLITTER,
        Layer("StridedSlice", strided),
        Layer("Softmax", {"Beta": 0.5}),
        Layer("L2Normalization", {}),
        Layer("Normalization", {"NormSize": 3, "K": 1.0}),
        Layer("Resize", {"TargetWidth": 3, "TargetHeight": 2, "AlignCorners": True}),
        problems.random_fully_connected(rng, Typed(), 8 * 6 * 4),
    ]
    cases = [(np.zeros(SHAPE, np.float32), [layer]) for layer in layers]
    for _, *texts in on_both(draw_network, cases):
        ours, theirs = (re.sub(r"(?m)^ *\d+( -> \d+)?", "", text) for text in texts)
        assert ours == theirs
