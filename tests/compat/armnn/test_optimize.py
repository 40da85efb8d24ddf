import math

import numpy as np
import pytest

import tilewright as tw
import tilewright.compat.armnn as ann
from tests.support.armnn_networks import (
    Layer,
    Typed,
    build,
    dot_of,
    draw_network,
    execute,
    make_info,
    optimize,
    run_network,
)

X = -np.arange(1, 17, dtype=np.float32).reshape(1, 1, 4, 4)
AROUND = [(0, 0), (0, 0), (1, 0), (0, 1)]
WEIGHTS = [(np.ones((1, 1, 2, 2), np.float32), Typed())]


def pad(value=0.0, widths=AROUND, **members):
    return Layer("Pad", {"PadList": widths, "PadValue": value, **members})


def pooling(algorithm, **members):
    window = {"PoolWidth": 2, "PoolHeight": 2, "StrideX": 1, "StrideY": 1}
    return Layer("Pooling2d", {"PoolType": f"PoolingAlgorithm_{algorithm}", **window, **members})


def assert_folding(x, layers, typed, folds):
    """Reading the pad's result as an output too prevents the fold, and must change nothing."""
    assert ("folded-Pad1-into-" in draw_network(ann, x, layers, typed)) == folds
    unfolded, _ = optimize(ann, build(ann, x.shape, layers, typed, outputs=(2, 1))[0])
    assert "folded-" not in dot_of(unfolded)
    expected, _ = execute(ann, unfolded, x, outputs=2)
    np.testing.assert_array_equal(run_network(ann, x, layers, typed), expected)


@pytest.mark.parametrize(
    ("layers", "folds"),
    [
        ([pad(-math.inf), pooling("Max")], True),
        ([pad(), pooling("Average")], True),
        ([pad(), pooling("L2", PadLeft=1, PaddingMethod="PaddingMethod_IgnoreValue")], True),
        ([pad(), Layer("Convolution2d", {"StrideX": 1, "StrideY": 1, "PadTop": 1}, WEIGHTS)], True),
        ([pad(1.0), Layer("Convolution2d", {"StrideX": 1, "StrideY": 1}, WEIGHTS)], False),
        ([pad(), pooling("Max")], False),
        ([pad(float(np.finfo(np.float32).min)), pooling("Max")], False),
        ([pad(1.0), pooling("Average")], False),
        ([pad(), pooling("Average", PadLeft=1)], False),
        ([pad(0.0, [(0, 0), (0, 1), (1, 1), (1, 1)]), pooling("Average")], False),
        ([pad(PaddingMode="PaddingMode_Reflect"), pooling("Average")], False),
        ([pad(), pooling("Average", StrideX=0, StrideY=0)], False),
        ([pad(-math.inf, [(0, 0), (0, 0), (2, 0), (0, 0)]), pooling("Max")], False),
        ([pad(0.0, [(0, 0), (0, 0), (0, 2), (0, 0)]), pooling("Average")], False),
    ],
)
def test_which_pads_fold(layers, folds):
    assert_folding(X, layers, None, folds)


def test_a_fold_adds_the_pads_and_leaves_the_network_as_it_was():
    network, slots = build(
        ann,
        X.shape,
        [pad(-math.inf), pad(-math.inf), pooling("Max", PadLeft=1, PoolWidth=3, PoolHeight=3)],
    )
    before = slots[-1].GetOwningIConnectableLayer().GetParameters()
    for _ in range(2):
        text = dot_of(optimize(ann, network)[0])
        assert "{Pad|" not in text
        assert r"Padding(T,L,B,R) : (2,1,0,2)\l" in text
        assert r"PaddingMethod : IgnoreValue\l" in text
        assert r"LayerName : folded-Pad1-into-folded-Pad2-into-Pooling2d3\l" in text
    assert slots[-1].GetOwningIConnectableLayer().GetParameters() == before


@pytest.mark.parametrize("mode", ["Reflect", "Symmetric"])
def test_mirrored_pads(mode):
    members = {"PaddingMode": f"PaddingMode_{mode}"}
    y = run_network(ann, X, [pad(**members)])
    np.testing.assert_array_equal(y, np.pad(X, AROUND, mode.lower()))
    with pytest.raises(tw.ShapeError, match="pads an axis of 4 by at most"):
        run_network(ann, X, [pad(0.0, [(0, 0), (0, 0), (5, 0), (0, 0)], **members)])


def test_global_pooling_takes_the_whole_plane_whatever_the_window():
    y = run_network(ann, X, [pooling("Average", StrideX=0, StrideY=0)])
    assert y.tolist() == [[[[-8.5]]]]


def test_a_window_on_padding_alone_gives_zero():
    y = run_network(ann, X, [pooling("Max", PadTop=2, PadBottom=4)])
    assert y[0, 0, :, 0].tolist() == [0, -1, -1, -5, -9, -13, 0, 0]


def test_faults_of_a_network_name_the_layer():
    network, slots = build(ann, X.shape, [pooling("Max")])
    layer = slots[1].GetOwningIConnectableLayer()

    def assert_refused(reason):
        with pytest.raises(ann.LayerValidationException, match=f"'Pooling2d1'.*{reason}"):
            optimize(ann, network)

    layer.ValidateTensorShapesFromInputs()
    slots[1].SetTensorInfo(ann.TensorInfo())
    assert_refused(r"no TensorInfo.*\(1, 1, 3, 3\)")
    slots[1].SetTensorInfo(make_info(ann, X.shape))
    assert_refused("does not match")
    slots[0].Disconnect(layer.GetInputSlot(0))
    assert_refused("not connected")
    slots[1].Connect(layer.GetInputSlot(0))
    assert_refused("cycle")


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (Layer("Convolution2d", {}, WEIGHTS), "m_StrideX and m_StrideY must be at least 1"),
        (Layer("Convolution2d", {"BiasEnabled": True}, WEIGHTS), "biases cannot be empty"),
        (Layer("BatchNormalization", {}, [(np.ones(2, np.float32), Typed())] * 4), "channels"),
        (Layer("Mean", {"Axis": [4]}), "no axis 4"),
        (pad(0.0, [(1, 1)]), "a pair for each axis"),
        (pad(0.0, [(0, 0), (0, 0), (0, 2**20), (0, 2**20)]), "GiB"),
    ],
)
def test_bad_layers(layer, reason):
    with pytest.raises(RuntimeError, match=reason) as caught:
        run_network(ann, X, [layer])
    assert isinstance(caught.value, tw.Error)


def test_misuse_of_layers_and_slots():
    network = ann.INetwork()
    source = network.AddInputLayer(0)
    with pytest.raises(TypeError, match="must be of type Pooling2dDescriptor"):
        network.AddPooling2dLayer(ann.PadDescriptor())
    with pytest.raises(TypeError, match="must be of type ConstTensor"):
        network.AddConvolution2dLayer(ann.Convolution2dDescriptor(), X)
    with pytest.raises(tw.ArgumentError, match="Invalid output slot index: 1"):
        source.GetOutputSlot(1)
    with pytest.raises(tw.ArgumentError, match="different networks"):
        source.GetOutputSlot(0).Connect(ann.INetwork().AddOutputLayer(0).GetInputSlot(0))
    with pytest.raises(tw.ShapeError, match="Input layer"):
        optimize(ann, network)


def test_options_that_change_nothing_say_so():
    network, _ = build(ann, X.shape, [])
    _, messages = optimize(ann, network, options=(False, True, True))
    assert [message.split()[1] for message in messages] == ["m_ReduceFp32ToBf16", "m_Debug"]
    with pytest.raises(tw.ArgumentError, match="cannot both be set"):
        optimize(ann, network, options=(True, False, True))


def test_a_name_stays_text_in_the_dot_file():
    network = ann.INetwork()
    source = network.AddInputLayer(0, 'a"]; {b|<c>}\\\n&')
    source.GetOutputSlot(0).SetTensorInfo(make_info(ann, (1,)))
    text = dot_of(optimize(ann, network)[0])
    assert r"LayerName : a\"]; \{b\|\<c\>\}\\\\\\n&amp;\l" in text


def test_a_network_becomes_a_model_and_tosa(tmp_path):
    layers = [pad(), pooling("Average")]
    optimized, _ = optimize(ann, build(ann, X.shape, layers)[0])
    optimized.to_model().save(tmp_path / "network.twm")
    results = tw.load_model(tmp_path / "network.twm").run({"input_0": X})
    np.testing.assert_array_equal(results["output_0"], run_network(ann, X, layers))
    text = optimized.to_tosa()
    assert text.index("tosa.pad") < text.index("tosa.avg_pool2d")
