"""Products, norms, arithmetic and detection, on the real Arm NN and on ours."""

import numpy as np
import pytest

from tests.outside.armnn import problems
from tests.outside.armnn.comparing import assert_agree, each_family, image_cases, on_both
from tests.support.armnn_networks import Layer, Typed, constant, run_all
from tests.support.pooling import pick

BINARY = ["Addition", "Subtraction", "Multiplication", "Division", "Maximum", "Minimum"]


def tensor_cases(rng, name, layers, shape=(2, 3, 4, 5), reach=4.0, positive=False):
    """Each layer alone, with a result that spans about -reach to reach."""
    for layer in layers:
        typed = problems.random_type(rng, name)
        result = layer.typed or problems.random_type(rng, name, reach)
        x = problems.random_data(rng, shape, typed, positive)
        yield x, [layer._replace(typed=result)], typed


@each_family
def test_fully_connected(rng, name):
    cases = []
    for shape in [(1, 30), (3, 30), (2, 2, 3, 5), (5, 30)]:
        typed, result = problems.random_type(rng, name), problems.random_type(rng, name)
        layer = problems.random_fully_connected(rng, typed, 30)._replace(typed=result)
        cases.append((problems.random_data(rng, shape, typed), [layer], typed))
    assert_agree(cases)


@each_family
def test_transposed_convolution(rng, name):
    cases = []
    for layout in (*problems.LAYOUTS, "NHWC"):
        typed, result = problems.random_type(rng, name), problems.random_type(rng, name)
        # Arm NN 20.08 infers the wrong number of channels for several images.
        x = problems.random_data(rng, problems.arranged(layout, 1, 3, 6, 7), typed)
        layer = problems.random_transposed_convolution(rng, layout, typed)
        cases.append((x, [layer._replace(typed=result)], typed))
    layer.members.update(OutputShapeEnabled=True, OutputShape=[1, 15, 5, 4])
    assert_agree(cases)


@each_family
def test_resize(rng, name):
    def layers(layout, _):
        members = {
            "TargetWidth": problems.between(rng, 1, 20),
            "TargetHeight": problems.between(rng, 1, 20),
            "Method": pick(rng, "ResizeMethod_Bilinear", "ResizeMethod_NearestNeighbor"),
            "DataLayout": f"DataLayout_{layout}",
            pick(rng, "AlignCorners", "HalfPixelCenters"): pick(rng, True, True, False),
        }
        return [Layer("Resize", members)]

    assert_agree(image_cases(rng, name, 8, layers))


@each_family
def test_softmax(rng, name):
    members = [{}, {"Axis": 1, "Beta": 0.5}, {"Axis": -2, "Beta": 2.0}]
    assert_agree(tensor_cases(rng, name, [Layer("Softmax", each) for each in members], reach=1))
    if name.startswith("Float"):
        assert_agree(tensor_cases(rng, name, [Layer("LogSoftmax", each) for each in members]))


@each_family
def test_norms(rng, name):
    local = {"NormSize": 3, "Alpha": 0.3, "Beta": 0.75, "K": 1.5}
    within = local | {"NormChannelType": "NormalizationAlgorithmChannel_Within"}
    last, cases = {"DataLayout": "DataLayout_NHWC"}, []
    for members in (local, local | last | {"NormSize": 4}, within):
        typed = problems.random_type(rng, name)  # Arm NN writes these at the input's scale
        x = problems.random_data(rng, (2, 6, 4, 5), typed)
        cases.append((x, [Layer("Normalization", members)], typed))
    l2 = [Layer("L2Normalization", members) for members in ({}, last, {"Eps": 6.0})]
    cases += tensor_cases(rng, name, l2, reach=1)
    cases += tensor_cases(rng, name, l2[:2], (4, 7), reach=1.5)
    if name.startswith("Float"):
        members = {"Gamma": 1.5, "Beta": -0.25, "Eps": 0.01}
        instance = [Layer("InstanceNormalization", each) for each in (members, members | last)]
        cases += tensor_cases(rng, name, instance)
    assert_agree(cases)


@each_family
def test_arithmetic_with_a_constant_that_broadcasts(rng, name):
    cases = []
    for kind in (*BINARY, "Prelu"):
        typed, other, result = (problems.random_type(rng, name) for _ in range(3))
        x = problems.random_data(rng, (2, 3, 1, 50), typed, positive=kind == "Division")
        operand = problems.random_data(rng, pick(rng, (1, 3, 1, 1), (2, 1, 4, 50)), other, True)
        layer = Layer(kind, typed=result, sources=pick(rng, (0, 1), (1, 0)))
        cases.append((x, [constant(operand, other), layer], typed))
    assert_agree(cases)


def test_arithmetic_on_integers(rng):
    typed, x = Typed("Signed32"), rng.integers(-99, 99, (4, 9), np.int32)
    operand = constant(np.int32([[-7], [3], [11], [-2]]), typed)
    assert_agree([(x, [operand, Layer(kind, sources=(0, 1))], typed) for kind in BINARY], steps=0)


@each_family
def test_unary_functions(rng, name):
    operations = ("Abs", "Exp", "Sqrt", "Rsqrt", "Neg")
    layers = [Layer("ElementwiseUnary", {"Operation": f"UnaryOperation_{o}"}) for o in operations]
    cases = list(tensor_cases(rng, name, layers, (3, 100), positive=True))
    if name.startswith("Float"):
        cases += tensor_cases(rng, name, [Layer("Floor")])
    assert_agree(cases)


@pytest.mark.parametrize("name", ["Float32", "QAsymmU8"])
def test_positions_of_extremes(rng, name):
    layers = [
        Layer("ArgMinMax", {"Function": f"ArgMinMaxFunction_{f}", "Axis": axis}, typed=integers)
        for integers in [Typed("Signed32")]
        for f, axis in (("Min", 0), ("Max", -1))
    ]
    cases = [*tensor_cases(rng, name, layers, (40, 90)), *tensor_cases(rng, name, layers, (9,))]
    assert_agree(cases, steps=0)


def test_fill():
    layer = Layer("Fill", {"Value": 2.5}, typed=Typed(), shape=(2, 3))
    assert_agree([(np.int32([2, 3]), [layer], Typed("Signed32"))])


@pytest.mark.parametrize("is_regular", [False, True])
@pytest.mark.parametrize("threshold", [0.1, 0.9])
def test_detection(rng, is_regular, threshold):
    """Boxes overlap only in pairs, since in Arm NN 20.08 a suppressed box suppresses others."""
    anchors = np.float32([[10 * (box // 2), 5, 2, 3] for box in range(16)])
    members = {
        **{"MaxDetections": 7, "DetectionsPerClass": 3, "NumClasses": 3},
        **{"NmsScoreThreshold": threshold, "NmsIouThreshold": 0.6, "UseRegularNms": is_regular},
        **{"ScaleY": 10.0, "ScaleX": 8.0, "ScaleH": 5.0, "ScaleW": 4.0},
    }
    layers = [
        constant(rng.random((1, 16, 4), np.float32)),
        Layer("DetectionPostProcess", members, [(anchors, Typed())], sources=(0, 1)),
    ]
    ((_, ours, theirs),) = on_both(run_all, [(rng.normal(size=(1, 16, 4)).astype("f4"), layers)])
    assert theirs[3] > 1
    for found, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, wanted, 1e-6, 1e-6, strict=True)
