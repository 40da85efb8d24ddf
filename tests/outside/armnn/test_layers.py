"""The same calls on the real Arm NN and on ours, over seeded random descriptors.

Arm NN checks every shape that we inferred against its own rule.
"""

import itertools
import re

import numpy as np
import pytest

import tilewright.compat.armnn as ann
from tests.outside.armnn import problems
from tests.outside.armnn.comparing import (
    TYPES,
    assert_agree,
    each_family,
    each_type,
    image_cases,
    on_both,
    with_shapes,
)
from tests.support.armnn import call_with_real_armnn
from tests.support.armnn_networks import (
    Layer,
    Typed,
    build,
    convert_number,
    draw_network,
    execute,
    optimize,
    run_network,
)
from tests.support.pooling import pick
from tests.support.tosa import run_tosa


@each_type
def test_pooling(rng, name):
    count = 60 if name in ("Float32", "QAsymmU8") else 16
    cases = image_cases(rng, name, count, lambda layout, _: [problems.random_pooling(rng, layout)])
    assert_agree(cases, steps=0)


@each_family
def test_global_pooling(rng, name):
    cases = []
    for algorithm, layout in zip(problems.ALGORITHMS, ("NCHW", "NHWC", "NHWC"), strict=True):
        typed = problems.random_type(rng, name)
        x = problems.random_data(rng, problems.arranged(layout, 2, 3, 5, 7), typed)
        members = {"PoolType": f"PoolingAlgorithm_{algorithm}", "PoolHeight": 5, "PoolWidth": 7}
        cases.append(
            (x, [Layer("Pooling2d", members | {"DataLayout": f"DataLayout_{layout}"})], typed)
        )
    assert_agree(cases, steps=0)


@pytest.mark.parametrize("name", [name for name in TYPES if name.startswith("Float")])
def test_pooling_of_nan_and_infinities(rng, name):
    cases = list(image_cases(rng, name, 9, lambda at, _: [problems.random_pooling(rng, at)]))
    for x, _, _ in cases:
        x[rng.random(x.shape) < 0.6] = pick(rng, np.nan, -np.inf)
    assert_agree(cases)


@each_family
def test_folding_a_pad_keeps_what_arm_nn_computes_without_folding(rng, name):
    def layers(layout, typed):
        algorithm = pick(rng, *problems.ALGORITHMS)
        lowest = np.iinfo(problems.NUMPY_TYPES[name]).min if typed.scale else -np.inf
        neutral = lowest if algorithm == "Max" else typed.offset
        pad = problems.random_image_pad(rng, layout, pick(rng, neutral, neutral, neutral, 3))
        return [pad, problems.random_pooling(rng, layout, algorithm, pick(rng, True, False))]

    cases = list(image_cases(rng, name, 24, layers))
    assert 3 <= sum("folded-" in draw_network(ann, *case) for case in cases) < len(cases)
    assert_agree(cases, steps=0)


@each_type
def test_pad(rng, name):
    cases = []
    for rank in (1, 2, 3, 4):
        typed = problems.random_type(rng, name)
        x = problems.random_data(rng, rng.integers(1, 5, rank), typed)
        widths = [tuple(pair) for pair in rng.integers(0, 3, (rank, 2)).tolist()]
        members = {"PadList": widths, "PadValue": pick(rng, 0.0, 2.5, -7.0, 1000.0)}
        result = pick(rng, typed, problems.random_type(rng, name))
        cases.append((x, [Layer("Pad", members, typed=result)], typed))
    assert_agree(cases, steps=0)


@each_type
@pytest.mark.parametrize("depthwise", [False, True])
def test_convolution(rng, name, depthwise):
    def layers(layout, typed):
        filters = pick(rng, 1, 2) if depthwise else 4
        return [problems.random_convolution(rng, layout, typed, 3, filters, depthwise)]

    assert_agree(image_cases(rng, name, 6 if name == "Float32" else 3, layers))


@each_family
def test_batch_normalization(rng, name):
    cases = image_cases(rng, name, 4, lambda *image: [problems.random_batch_norm(rng, *image)])
    assert_agree(cases)


@each_family
def test_mean(rng, name):
    assert_agree(image_cases(rng, name, 8, lambda *_: [problems.random_mean(rng, 4)]))


@each_family
def test_activations(rng, name):
    cases = []
    for function in (*problems.FUNCTIONS, problems.ELU, problems.HARD_SWISH):
        typed, result = problems.random_type(rng, name), problems.random_type(rng, name)
        x = problems.random_data(rng, (3, 100), typed, positive=function == "Sqrt")
        cases.append((x, [problems.random_activation(rng, function)._replace(typed=result)], typed))
    assert_agree(cases)


def residual_block(rng, layout):
    """Its layers fold and fuse, and one result is read twice."""
    convolution = problems.random_convolution(rng, layout, Typed())
    # When Arm NN 20.08 folds a pad, it overwrites the convolution's own.
    convolution.members.update(PadTop=0, PadBottom=0, PadLeft=0, PadRight=0)
    return [
        problems.random_image_pad(rng, layout, 0),
        convolution,
        problems.random_batch_norm(rng, layout, Typed(), 4),
        problems.random_activation(rng, "BoundedReLu"),
        Layer("Mean", {"Axis": [2, 3] if layout == "NCHW" else [1, 2], "KeepDims": True}),
        Layer("Addition", sources=(-2, -1)),
        Layer("Pooling2d", problems.random_pooling(rng, layout).members | WIDE_PADS),
    ]


WIDE_PADS = {"PoolWidth": 3, "PoolHeight": 3, **dict.fromkeys(["PadTop", "PadLeft"], 2)} | {
    "PadBottom": 1,
    "PadRight": 0,
}


def test_whole_networks(rng):
    assert_agree(image_cases(rng, "Float32", 4, lambda layout, _: residual_block(rng, layout)))


def test_a_quantized_network_between_floats(rng):
    def layers(layout, _):
        first, second = (problems.random_type(rng, name) for name in ("QAsymmU8", "QAsymmS8"))
        return [
            Layer("Quantize", typed=first),
            Layer("Addition", sources=(-1, -1), typed=first._replace(scale=first.scale * 3)),
            Layer("Quantize", typed=second),
            problems.random_pooling(rng, layout),
            Layer("Dequantize"),
        ]

    assert_agree(image_cases(rng, "Float32", 3, layers))


@pytest.mark.parametrize("name", ["Float32", "QAsymmU8"])
def test_tosas_reference_model_agrees(rng, name):
    typed, layout = problems.random_type(rng, name), pick(rng, *problems.LAYOUTS)
    x = problems.random_data(rng, problems.random_image_shape(rng, layout), typed)
    layers = [problems.random_pooling(rng, layout, kind) for kind in problems.ALGORITHMS]
    for layer in layers:
        layer.members["OutputShapeRounding"] = "OutputShapeRounding_Floor"
    layers += (
        problems.random_image_pad(rng, layout, 3),
        problems.random_convolution(rng, layout, typed),
    )
    layers = [layer._replace(sources=(0,)) for layer in layers]
    optimized, _ = optimize(ann, build(ann, x.shape, layers, typed, range(1, 6))[0])
    shift, tolerance = (128, 1) if typed.scale else (0, 1e-5)  # TOSA divides by a reciprocal

    exported = run_tosa(optimized.to_tosa(), [(x - shift).view(np.int8) if shift else x], 5)

    for actual, wanted in zip(exported, execute(ann, optimized, x, 5), strict=True):
        np.testing.assert_allclose(actual.astype(float) + shift, wanted, 0, tolerance)


def test_tosa_rounds_halves_away_from_zero(rng):
    x, typed = rng.integers(-128, 128, (1, 2, 8, 8), np.int8), Typed("QAsymmS8", 0.5, 3)
    members = dict.fromkeys(["PoolWidth", "PoolHeight", "StrideX", "StrideY"], 2)
    layer = Layer("Pooling2d", members | {"PoolType": "PoolingAlgorithm_Average"})
    (expected,) = call_with_real_armnn(run_network, [with_shapes(x, [layer], typed)])

    (y,) = run_tosa(optimize(ann, build(ann, x.shape, [layer], typed)[0])[0].to_tosa(), [x])

    np.testing.assert_array_equal(y, expected)


def test_reducing_float32_to_float16(rng):
    cases = image_cases(rng, "Float32", 4, lambda layout, _: [problems.random_pooling(rng, layout)])
    cases = [(*case, (True, False)) for case in cases]
    assert_agree(cases, is_half=True)
    for case in cases:
        y = run_network(ann, *case)
        np.testing.assert_array_equal(y, y.astype(np.float16))


def test_a_layer_may_change_between_float32_and_float16(rng):
    x, layer = rng.normal(size=(2, 3, 6, 6)), problems.random_pooling(rng, "NCHW")
    single, half = Typed("Float32"), Typed("Float16")
    assert_agree(
        [
            (x.astype(np.float32), [layer._replace(typed=half)], single),
            (x.astype(np.float16), [layer._replace(typed=single)], half),
        ],
        is_half=True,
    )


def test_quantize_and_dequantize(rng):
    values = [2.5, -2.5, 0.5, -0.49999997, 1e20, -1e20, np.inf, *rng.normal(0, 40, 20).tolist()]
    values += [1.0, 1e9, *rng.normal(0, 1e7, 9).tolist()]
    types = ("uint8", "int8", "int16", "int32")
    calls = list(itertools.product(values, (1.0, 0.3, -0.02), (0, -3, 101, 128, 70_000), types))
    # Where the integer less the offset overflows an int32, Arm NN wraps.
    calls = [call for call in calls if abs(ann.quantize(*call) - call[2] + 0.5) < 2**31]
    ours = [convert_number(ann, *call) for call in calls]
    assert ours == call_with_real_armnn(convert_number, calls)


def test_the_dot_file_has_arm_nns_text(rng):
    def layers(layout, typed):
        return [
            problems.random_convolution(rng, layout, typed),
            problems.random_batch_norm(rng, layout, typed, 4),
            problems.random_image_pad(rng, layout, 1.5),
            problems.random_activation(rng, pick(rng, *problems.FUNCTIONS)),
            Layer("Pooling2d", problems.random_pooling(rng, layout).members | WIDE_PADS),
            problems.random_mean(rng, 4),
        ]

    def without_guids(text):
        return re.sub(r"(?m)^ *\d+( -> \d+)?", "", text)

    for _, ours, theirs in on_both(draw_network, image_cases(rng, "Float32", 12, layers)):
        assert without_guids(ours) == without_guids(theirs)
