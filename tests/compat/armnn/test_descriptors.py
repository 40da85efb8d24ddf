import copy
import json
import math
import pickle
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
import tilewright.compat.armnn as ann
from tests.support.armnn_networks import Typed, make_info
from tests.support.processes import run_script

SAVED = Path(__file__).with_name("saved_version_1.jsonl")
POOLING = ann.Pooling2dDescriptor(
    m_PoolType=ann.PoolingAlgorithm_L2,
    m_PadLeft=1,
    m_PadRight=2,
    m_PadTop=3,
    m_PadBottom=4,
    m_PoolWidth=5,
    m_PoolHeight=6,
    m_StrideX=7,
    m_StrideY=8,
    m_OutputShapeRounding=ann.OutputShapeRounding_Ceiling,
    m_PaddingMethod=ann.PaddingMethod_IgnoreValue,
    m_DataLayout=ann.DataLayout_NHWC,
)
DESCRIPTORS = [
    POOLING,
    ann.PadDescriptor([(0, 1), (2, 3)], -math.inf, ann.PaddingMode_Reflect),
    ann.Convolution2dDescriptor(m_StrideX=2, m_DilationY=3, m_BiasEnabled=True),
    ann.DepthwiseConvolution2dDescriptor(m_PadTop=1),
    ann.BatchNormalizationDescriptor(m_Eps=0.1),
    ann.MeanDescriptor([2, 3], True),
    ann.ActivationDescriptor(ann.ActivationFunction_BoundedReLu, 6, -0.3),
    ann.NullDescriptor(),
]


def window(size, stride, **members):
    return ann.Pooling2dDescriptor(
        m_PoolWidth=size, m_PoolHeight=size, m_StrideX=stride, m_StrideY=stride, **members
    )


def test_a_pooling_has_twelve_members_with_arm_nns_defaults():
    members = asdict(ann.Pooling2dDescriptor())
    assert len(members) == 12
    assert {name: value for name, value in members.items() if value} == {
        "m_PaddingMethod": ann.PaddingMethod_Exclude,
        "m_DataLayout": ann.DataLayout_NCHW,
    }


@pytest.mark.parametrize("name", asdict(POOLING))
def test_each_member_counts_in_equality(name):
    changed = copy.copy(POOLING)
    assert changed == POOLING
    setattr(changed, name, getattr(ann.Pooling2dDescriptor(), name))
    assert changed != POOLING


def test_descriptors_of_two_classes_differ():
    assert ann.Convolution2dDescriptor() != ann.DepthwiseConvolution2dDescriptor()


def test_only_a_layer_without_parameters_has_a_null_descriptor():
    network = ann.INetwork()
    assert network.AddInputLayer(0).GetParameters().IsNull()
    assert not network.AddPooling2dLayer(ann.Pooling2dDescriptor()).GetParameters().IsNull()


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("m_PadLeft", -1, OverflowError),
        ("m_StrideX", 2**32, OverflowError),
        ("m_PoolWidth", 2.0, TypeError),
        ("m_PoolType", 3, ValueError),
        ("m_DataLayout", "NHWC", TypeError),
    ],
)
def test_a_member_refuses_what_it_cannot_hold(name, value, error):
    descriptor = copy.copy(POOLING)
    with pytest.raises(error, match=name) as caught:
        setattr(descriptor, name, value)
    assert isinstance(caught.value, tw.ArgumentError)
    assert descriptor == POOLING


def test_members_take_numpys_numbers():
    descriptor = ann.PadDescriptor(np.array([[1, 2]]), np.float16(0.5))
    assert descriptor == ann.PadDescriptor([(1, 2)], 0.5)


def test_a_misspelt_member_warns():
    with pytest.warns(UserWarning, match="m_Stride has no effect"):
        ann.Pooling2dDescriptor().m_Stride = 2


def test_stringified_parameters():
    assert list(ann.StringifyLayerParameters(POOLING).items()) == [
        ("Type", "L2"),
        ("Padding(T,L,B,R)", "(3,1,4,2)"),
        ("(Width,Height)", "(5,6)"),
        ("Stride(X,Y)", "(7,8)"),
        ("OutputShapeRounding", "Ceiling"),
        ("PaddingMethod", "IgnoreValue"),
        ("DataLayout", "NHWC"),
    ]


def test_gpu_attributes():
    attributes = ann.CreatePool2dAttributes(POOLING)
    assert attributes == ("L2", (1, 2, 3, 4), (5, 6), (7, 8), False)
    assert (attributes.pad.top, attributes.pool_size.height) == (3, 6)
    other = ann.CreatePool2dAttributes(window(2, 2, m_PoolType=ann.PoolingAlgorithm_Average))
    assert (other.pool_type, other.exclude_padding) == ("AVG", True)


@pytest.mark.parametrize("descriptor", DESCRIPTORS, ids=lambda value: type(value).__name__)
def test_saving_and_pickling(descriptor):
    assert tw.loads(tw.dumps(descriptor)) == descriptor
    assert pickle.loads(pickle.dumps(descriptor)) == descriptor


def test_the_first_saved_format_loads():
    assert list(map(tw.loads, SAVED.read_text().splitlines())) == DESCRIPTORS


def test_loading_needs_no_import_of_the_interface():
    source = f"import tilewright as tw; print(tw.loads({tw.dumps(POOLING)!r}).m_StrideY)"
    assert run_script(source).stdout == "8\n"


@pytest.mark.parametrize(
    "damage",
    [
        lambda saved: saved["value"].pop("m_PadTop"),
        lambda saved: saved["value"].update(m_PadTop=-1),
        lambda saved: saved["value"].update(m_PoolType=9),
        lambda saved: saved["value"].update(m_Dilation=2),
        lambda saved: saved.update(version=1000),
    ],
)
def test_a_damaged_descriptor_is_refused(damage):
    saved = json.loads(tw.dumps(POOLING))
    damage(saved)
    with pytest.raises(tw.FormatError):
        tw.loads(json.dumps(saved))


@given(*[st.integers(1, 9)] * 3, *[st.integers(0, 9)] * 2, st.booleans())
def test_the_output_shape_follows_the_formula(size, taps, stride, before, after, ceil):
    descriptor = replace(
        window(1, 1, m_PadTop=before, m_PadBottom=after, m_OutputShapeRounding=ceil),
        m_PoolHeight=taps,
        m_StrideY=stride,
    )
    if (room := size + before + after - taps) < 0:
        with pytest.raises(tw.ShapeError, match="larger than the input"):
            ann.InferPooling2dOutputShape((2, 3, size, 4), descriptor)
        return
    height = (math.ceil if ceil else math.floor)(room / stride) + 1
    height -= (height - 1) * stride >= size + before
    assert list(ann.InferPooling2dOutputShape((2, 3, size, 4), descriptor)) == [2, 3, height, 4]


def test_global_pooling_gives_planes_of_one():
    nhwc = ann.Pooling2dDescriptor(m_DataLayout=ann.DataLayout_NHWC)
    assert list(ann.InferPooling2dOutputShape((2, 5, 6, 3), nhwc)) == [2, 1, 1, 3]
    layer = ann.INetwork().AddPooling2dLayer(ann.Pooling2dDescriptor())
    shapes = layer.InferOutputShapes([ann.TensorShape((2, 3, 5, 6))])
    assert shapes == [ann.TensorShape((2, 3, 1, 1))]


X, Y = (1, 1, 4, 4), (1, 1, 2, 2)


@pytest.mark.parametrize(
    ("x", "y", "descriptor", "reason"),
    [
        ([(4, 4)], [(2, 2)], window(2, 2), "must have 4 axes"),
        ([X], [X], window(2, 2), r"does not match the inferred shape \(1, 1, 2, 2\)"),
        ([X], [Y], replace(window(2, 2), m_StrideX=0), "only be 0 in global pooling"),
        ([X], [Y], window(0, 2), "m_PoolWidth and m_PoolHeight must be at least 1"),
        ([X], [Y], window(5, 2), "larger than the input"),
        ([X], [Y], window(2**31, 1, m_PadTop=2**31, m_PadLeft=2**31), "over the limit"),
        ([X, Typed("Signed32")], [Y, Typed("Signed32")], window(2, 2), "input has type Signed32"),
        ([X, Typed("QSymmS8", 1)], [Y, Typed("QSymmS8", 1)], window(2, 2), "type QSymmS8"),
        ([X], [Y, Typed("Float16")], window(2, 2), "output has type Float16, but must be Float32"),
        *(
            ([X, Typed("QAsymmU8", 1)], [Y, Typed("QAsymmU8", scale)], window(2, 2), "positive")
            for scale in (0, -1, math.inf, math.nan)
        ),
    ],
)
def test_validation_and_the_support_query_give_the_reason(x, y, descriptor, reason):
    arguments = make_info(ann, *x), make_info(ann, *y), descriptor
    with pytest.raises(RuntimeError, match=reason) as caught:
        ann.ValidatePooling2d(*arguments)
    assert isinstance(caught.value, tw.Error)
    answer = ann.GetILayerSupportByBackendId("CpuAcc").IsPooling2dSupported(*arguments)
    assert not answer
    assert answer.reason == str(caught.value)
