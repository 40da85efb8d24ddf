import numpy as np
import pytest

import tilewright as tw
import tilewright.compat.armnn as ann
from tests.support.armnn_networks import execute, make_info, optimize
from tilewright.compat.armnn import android

IMAGE = make_info(ann, (1, 7, 10, 2))


def read(*operands):
    return android.ReadPooling2dOperands(ann.PoolingAlgorithm_Average, operands)


def test_explicit_operands():
    descriptor, activation, output = read(IMAGE, 1, 2, 0, 3, 2, 1, 5, 4, android.FUSED_NONE)
    assert descriptor == ann.Pooling2dDescriptor(
        m_PoolType=ann.PoolingAlgorithm_Average,
        m_PadLeft=1,
        m_PadRight=2,
        m_PadTop=0,
        m_PadBottom=3,
        m_StrideX=2,
        m_StrideY=1,
        m_PoolWidth=5,
        m_PoolHeight=4,
        m_DataLayout=ann.DataLayout_NHWC,
    )
    assert activation is None
    assert output == make_info(ann, (1, 7, 5, 2))


@pytest.mark.parametrize(
    ("shape", "layout", "scheme", "pads", "result"),
    [
        ((1, 7, 10, 2), (), android.PADDING_SAME, (1, 2, 1, 1), (1, 3, 5, 2)),
        ((1, 7, 10, 2), (False,), android.PADDING_VALID, (0, 0, 0, 0), (1, 2, 3, 2)),
        ((1, 2, 7, 10), (True,), android.PADDING_SAME, (1, 2, 1, 1), (1, 2, 3, 5)),
        ((1, 9, 9, 2), (), android.PADDING_SAME, (2, 2, 0, 0), (1, 3, 5, 2)),
    ],
)
def test_a_scheme_stands_for_explicit_pads(shape, layout, scheme, pads, result):
    info, rest = make_info(ann, shape), (2, 3, 5, 3, android.FUSED_RELU, *layout)
    implicit = read(info, scheme, *rest)
    assert implicit == read(info, *pads, *rest)
    assert tuple(implicit.output.GetShape()) == result


@pytest.mark.parametrize(
    ("code", "expected"),
    [(0, [-4, 0.5, 3, 9]), (1, [0, 0.5, 3, 9]), (2, [-1, 0.5, 1, 1]), (3, [0, 0.5, 3, 6])],
)
def test_the_activation_follows_the_pooling(code, expected):
    x = np.array([-5, -3, 0, 1, 2, 4, 9], np.float32).reshape(1, 1, 7, 1)
    network = ann.INetwork()
    source = network.AddInputLayer(0).GetOutputSlot(0)
    source.SetTensorInfo(make_info(ann, x.shape))
    operands = [source, android.PADDING_SAME, 2, 1, 2, 1, code]
    last = android.ConvertPooling2d(network, ann.PoolingAlgorithm_Average, operands)
    last.GetOutputSlot(0).Connect(network.AddOutputLayer(0).GetInputSlot(0))
    assert execute(ann, optimize(ann, network)[0], x)[0].ravel().tolist() == expected


@pytest.mark.parametrize(
    ("operands", "reason"),
    [
        ((IMAGE, 1, 1, 1, 2, 2), "7 or 8 operands"),
        ((IMAGE, 0, 0, 0, 0, 1, 1, 2, 2), "7 or 8 operands"),
        ((IMAGE, 3, 1, 1, 2, 2, 0), "scheme must be 1"),
        ((IMAGE, 1, 0, 0, 2, 2, 0), "at least 1"),
        ((IMAGE, 1, 1, 1, 2, 2, 4), "activation must be from 0 to 3"),
        ((IMAGE, -1, 0, 0, 0, 1, 1, 2, 2, 0), "m_PadLeft"),
        ((IMAGE, 1, 1, 1, 2, 2, 0, "NCHW"), "layout operand"),
        ((make_info(ann, (7, 7)), 1, 1, 1, 2, 2, 0), "4 axes"),
        ((None, 1, 1, 1, 2, 2, 0), "input operand"),
    ],
)
def test_bad_operands(operands, reason):
    with pytest.raises(tw.Error, match=reason):
        read(*operands)


def test_a_refused_conversion_adds_nothing():
    network = ann.INetwork()
    source = network.AddInputLayer(0).GetOutputSlot(0)
    source.SetTensorInfo(IMAGE)
    with pytest.raises(tw.ShapeError, match="does not match"):
        android.ConvertPooling2d(network, 0, [source, 1, 2, 2, 2, 2, 1], outputInfo=IMAGE)
    with pytest.raises(tw.ArgumentError, match="another network"):
        android.ConvertPooling2d(ann.INetwork(), 0, [source, 1, 2, 2, 2, 2, 1])
    assert source.GetNumConnections() == 0
    optimize(ann, network)
