"""What the real Arm NN 20.08 cannot check: the forms of 24.02, its faults, and bad descriptors."""

import pickle

import numpy as np
import pytest

import tilewright as tw
import tilewright.compat.armnn as ann
from tests.support.armnn_networks import (
    Layer,
    Typed,
    build,
    constant,
    draw_network,
    execute,
    make_descriptor,
    make_info,
    optimize,
    run_all,
    run_network,
)

X = np.arange(-24, 24, dtype=np.float32).reshape(2, 3, 4, 2)
NHWC = {"DataLayout": "DataLayout_NHWC"}
STRIDES = {"StrideX": 1, "StrideY": 1}
DETECTION = {
    **{"MaxDetections": 3, "NumClasses": 1, "NmsIouThreshold": 0.3, "NmsScoreThreshold": 0.5},
    **dict.fromkeys(["ScaleX", "ScaleY", "ScaleW", "ScaleH"], 1.0),
}


def small(rng, *shape, dtype=np.float32):
    return rng.integers(-4, 5, shape).astype(dtype)


def on_slots(layer):
    """The layer as 24.02 has it, after a constant layer for its weights and one for its bias."""
    sources = range(-len(layer.constants) - 1, 0)
    return [*(constant(*c) for c in layer.constants), layer._replace(constants=(), sources=sources)]


@pytest.mark.parametrize("typed", [Typed(), Typed("QAsymmS8", 0.5, 3)], ids=lambda t: t.name)
@pytest.mark.parametrize(
    ("kind", "members", "shape"),
    [
        ("FullyConnected", {"TransposeWeightMatrix": True}, (5, 24)),
        ("Convolution2d", STRIDES | NHWC, (5, 2, 2, 2)),
    ],
)
def test_weights_on_slots_give_what_weights_as_arguments_do(kind, members, shape, typed, rng):
    dtype, of_bias = (np.int8, Typed("Signed32", 0.25)) if typed.scale else (np.float32, typed)
    bias = small(rng, 5, dtype=np.int32 if typed.scale else dtype)
    constants = [(small(rng, *shape, dtype=dtype), typed), (bias, of_bias)]
    layer = Layer(kind, members | {"BiasEnabled": True}, constants, typed._replace(scale=8.0))
    x = X.astype(dtype)

    expected = run_network(ann, x, [layer], typed)

    assert len(np.unique(expected)) > 5
    np.testing.assert_array_equal(run_network(ann, x, on_slots(layer), typed), expected)


@pytest.mark.parametrize(("layout", "channels"), [("NHWC", 2), ("NCHW", 3)])
def test_depthwise_weights_on_a_slot_have_their_channels_last(layout, channels, rng):
    weights, members = small(rng, 4, channels, 2, 2), {"DataLayout": f"DataLayout_{layout}"}
    old = Layer("DepthwiseConvolution2d", members | STRIDES, [(weights, Typed())])
    last = weights.transpose(2, 3, 1, 0).reshape(1, 2, 2, -1)
    new = Layer("DepthwiseConvolution2d", members, [(last, Typed())])  # its strides are 1

    np.testing.assert_array_equal(run_network(ann, X, on_slots(new)), run_network(ann, X, [old]))
    with pytest.raises(tw.ShapeError, match=r"must be \[1, H, W, I \* M\]"):
        run_network(ann, X, on_slots(old))


def test_a_pad_folds_into_a_convolution_with_weights_on_a_slot(rng):
    weights, widths = small(rng, 2, 3, 2, 2), [(0, 0), (0, 0), (1, 0), (0, 1)]
    layers = [
        Layer("Pad", {"PadList": widths}),
        *on_slots(Layer("Convolution2d", {}, [(weights, None)])),
    ]
    assert "folded-" in draw_network(ann, X, layers)
    np.testing.assert_array_equal(run_network(ann, X, layers), tw.conv(np.pad(X, widths), weights))


def test_a_name_may_stand_where_the_weights_did_and_weights_may_be_computed():
    added = ann.INetwork().AddFullyConnectedLayer(ann.FullyConnectedDescriptor(), "dense")
    assert (added.GetName(), added.GetNumInputSlots()) == ("dense", 2)
    assert ann.TensorInfo(ann.TensorInfo((1,), ann.DataType_Float32, 0, 0, True)).IsConstant()
    x, layer = X[0, 0], Layer("FullyConnected", {"TransposeWeightMatrix": True}, sources=(0, 0))
    np.testing.assert_array_equal(run_network(ann, x, [layer]), x @ x.T)


@pytest.mark.parametrize(
    ("operation", "compare"),
    [
        ("Equal", np.equal),
        ("NotEqual", np.not_equal),
        ("Greater", np.greater),
        ("GreaterOrEqual", np.greater_equal),
        ("Less", np.less),
        ("LessOrEqual", np.less_equal),
    ],
)
def test_comparisons(operation, compare):
    x, members = np.float32([1, 2, 3, np.nan]), {"Operation": f"ComparisonOperation_{operation}"}
    layer = Layer("Comparison", members, typed=Typed("Boolean"), sources=(0, 1))
    y = run_network(ann, x, [constant(np.uint8([7]), Typed("QAsymmU8", 0.5, 3)), layer])
    np.testing.assert_array_equal(y, compare(x, 2), strict=True)


def test_a_transpose_and_a_gather_along_any_axis():
    y = run_network(ann, X, [Layer("Transpose", {"DimMappings": (0, 2, 3, 1)})])
    np.testing.assert_array_equal(y, X.transpose(0, 2, 3, 1))
    gather = Layer("Gather", {"Axis": -2}, sources=(0, 1))
    y = run_network(ann, X, [constant(np.int32([3, 0]), Typed("Signed32")), gather])
    np.testing.assert_array_equal(y, X[:, :, [3, 0]])


def test_a_norm_within_channels_follows_the_layout():
    members = {"NormSize": 3, "Alpha": 0.1, "Beta": 0.5, "K": 1.0}
    members["NormChannelType"] = "NormalizationAlgorithmChannel_Within"
    first = run_network(ann, X.transpose(0, 3, 1, 2), [Layer("Normalization", members)])
    last = run_network(ann, X, [Layer("Normalization", members | NHWC)])
    np.testing.assert_allclose(last, first.transpose(0, 2, 3, 1), 1e-6)


def test_a_suppressed_box_suppresses_no_other():
    """Three boxes in a row, each overlapping the next, and one with the threshold's own score."""
    anchors = np.float32([[0, 0, 2, 2], [0, 0.8, 2, 2], [0, 1.6, 2, 2], [9, 9, 2, 2]])
    layers = [
        constant(np.float32([[[0.9], [0.8], [0.7], [0.5]]])),
        Layer("DetectionPostProcess", DETECTION, [(anchors, None)], sources=(0, 1)),
    ]
    boxes, _, scores, count = run_all(ann, np.zeros((1, 4, 4), np.float32), layers)
    np.testing.assert_allclose(boxes[0, :, 1], [-1, 0.6, 8], 1e-6)
    np.testing.assert_allclose([*scores[0], *count], [0.9, 0.7, 0.5, 3], 1e-6)


def test_a_constant_may_be_an_output_and_several_results_may_be_halved():
    views = {"origins": [(0, 0), (1, 0)], "sizes": [(1, 2), (3, 2)]}
    layers = [constant(np.float32([0.1])), Layer("Splitter", views, sources=(0,))]
    network, _ = build(ann, (4, 2), layers, outputs=(1, 2, 3))
    results = execute(ann, optimize(ann, network, options=(True,))[0], X[0, 0], 3)
    for found, wanted in zip(results, [np.float16([0.1]), X[0, 0, :1], X[0, 0, 1:]], strict=True):
        np.testing.assert_array_equal(found, wanted.astype(np.float32), strict=True)


def concat(*origins):
    return Layer("Concat", {"origins": origins}, sources=(0,) * len(origins))


BAD_LAYERS = [
    (Layer("Reshape", {}), "m_TargetShape has not been set"),
    (Layer("Reshape", {"TargetShape": (7,)}), r"cannot become \(7,\)"),
    (Layer("Permute", {"DimMappings": (1, 0)}), "a number for each axis"),
    (Layer("Permute", {"DimMappings": (1, 1)}), "each of 0 to 1 once"),
    (Layer("Slice", {"Begin": [0, 0, 3, 0], "Size": [1, 1, 2, 1]}), "does not lie in"),
    (Layer("StridedSlice", dict.fromkeys(["Begin", "End", "Stride"], (0,) * 4)), "cannot be 0"),
    (concat((0, 0, 0, 0), (0, 2, 0, 0)), "overlap"),
    (concat((0, 0, 0, 0), (0, 4, 0, 0)), "leave gaps"),
    (concat((0, 0, 0, 0), (2, 3, 0, 0)), "leave gaps"),
    (Layer("Stack", {}), "needs 1 to 4096 slots"),
    (Layer("Stack", {"NumInputs": 1, "InputShape": (2,)}), r"m_InputShape is \(2,\)"),
    (Layer("SpaceToDepth", {"BlockSize": 2}), "do not divide into blocks"),
    (Layer("DepthToSpace", {"BlockSize": 0}), "do not divide into blocks"),
    (Layer("BatchToSpaceNd", {"BlockShape": [2]}), "for 2 axes"),
    (Layer("Resize", {}), "m_TargetWidth and m_TargetHeight must be at least 1"),
    (Layer("Softmax", {"Axis": 4}), "no axis 4"),
    (Layer("Normalization", {"NormMethodType": 1}), "only method is LocalBrightness"),
    (Layer("FullyConnected", {}, [(np.ones((5, 2), np.float32), None)]), "24"),
    (Layer("ArgMinMax", {}), "output has type Float32, but must be Signed32"),
    (Layer("Gather", {}, sources=(0, 0)), "limit of 5"),
    (Layer("DetectionPostProcess", DETECTION, [(X, None)], sources=(0, 0)), "do not fit"),
]


@pytest.mark.parametrize(("layer", "reason"), BAD_LAYERS, ids=[x.kind for x, _ in BAD_LAYERS])
def test_a_bad_layer_is_refused_with_its_reason(layer, reason):
    with pytest.raises(RuntimeError, match=reason) as caught:
        run_network(ann, X, [layer])
    assert isinstance(caught.value, tw.Error)


def test_empty_weights_are_refused_when_the_network_is_optimised():
    network, (source,) = build(ann, X.shape, [])
    layer = network.AddFullyConnectedLayer(ann.FullyConnectedDescriptor(), ann.ConstTensor())
    source.Connect(layer.GetInputSlot(0))
    layer.GetOutputSlot(0).SetTensorInfo(make_info(ann, (2, 2)))
    with pytest.raises(tw.ShapeError, match="has not been set"):
        optimize(ann, network)


def test_a_descriptor_for_concatenation():
    shapes = [ann.TensorShape(shape) for shape in [(2, 3), (2, 1), (2, 5)]]
    descriptor = ann.CreateDescriptorForConcatenation(shapes, 1)
    assert list(map(descriptor.GetViewOrigin, range(3))) == [[0, 0], [0, 3], [0, 4]]
    with pytest.raises(RuntimeError, match="differ off axis 0"):
        ann.CreateDescriptorForConcatenation(shapes, 0)
    with pytest.raises(RuntimeError, match="over the limit"):
        ann.SplitterDescriptor(2**31)


def test_a_layer_keeps_its_own_views():
    descriptor = ann.SplitterDescriptor(2, 1)
    layer = ann.INetwork().AddSplitterLayer(splitterDescriptor=descriptor)
    descriptor.SetViewSize(1, 0, 7)
    assert descriptor.GetViewSizes(0) == descriptor.GetViewOrigin(1) == [0]
    assert layer.GetParameters() == ann.SplitterDescriptor(2, 1) != descriptor


def test_every_descriptor_is_saved_and_pickled():
    kinds = [getattr(ann, name) for name in ann.__all__ if name.endswith("Descriptor")]
    descriptors = [kind() for kind in kinds if kind is not ann.BaseDescriptor] + [
        make_descriptor(ann, "Splitter", {"origins": [(0, 1), (2, 3)], "sizes": [(4, 5), (6, 7)]}),
        make_descriptor(ann, "Concat", {"origins": [(0,), (2,)], "axis": 0}),
        ann.PermuteDescriptor(ann.PermutationVector((2, 0, 1))),
        ann.StackDescriptor(1, 2, ann.TensorShape((3, 4))),
    ]
    for descriptor in descriptors:
        assert (
            tw.loads(tw.dumps(descriptor)) == pickle.loads(pickle.dumps(descriptor)) == descriptor
        )
