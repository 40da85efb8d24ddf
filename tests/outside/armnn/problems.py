"""Seeded random layers and data, within what the real Arm NN computes without a fault."""

import numpy as np

from tests.support.armnn_networks import NUMPY_TYPES, Layer, Typed
from tests.support.pooling import pick

LAYOUTS = ("NCHW", "NHWC")
ALGORITHMS = ("Max", "Average", "L2")
FUNCTIONS = [
    "Sigmoid",
    "TanH",
    "Linear",
    "ReLu",
    "BoundedReLu",
    "SoftReLu",
    "LeakyReLu",
    "Abs",
    "Sqrt",
    "Square",
]
ELU, HARD_SWISH = 10, 11  # Arm NN 20.08 computes them, but PyArmNN has no names for them


def between(rng, low, high):
    return int(rng.integers(low, high + 1))


def arranged(layout, batch, channels, height, width):
    return (
        (batch, channels, height, width) if layout == "NCHW" else (batch, height, width, channels)
    )


def random_image_shape(rng, layout, channels=3):
    return arranged(layout, between(rng, 1, 2), channels, between(rng, 5, 12), between(rng, 5, 12))


def random_type(rng, name, reach=4.0):
    """One whose values span about -reach to reach."""
    if name.startswith("Float"):
        return Typed(name)
    limits = np.iinfo(NUMPY_TYPES[name])
    scale = float(np.float32(2 * reach * rng.uniform(0.7, 1.3) / (limits.max - limits.min)))
    middle = (limits.min + limits.max + 1) // 2
    return Typed(name, scale, 0 if name.startswith("QSymm") else middle + between(rng, -30, 30))


def random_data(rng, shape, typed, positive=False):
    dtype = np.dtype(NUMPY_TYPES[typed.name])
    if dtype.kind == "f":
        return (rng.uniform(0.2, 2, shape) if positive else rng.normal(size=shape)).astype(dtype)
    low = typed.offset + 10 if positive else np.iinfo(dtype).min
    return rng.integers(low, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def random_pooling(rng, layout, algorithm=None, padded=True):
    height, width = between(rng, 1, 4), between(rng, 1, 4)
    sides = {"Top": height, "Bottom": height, "Left": width, "Right": width}
    members = {
        "PoolType": f"PoolingAlgorithm_{algorithm or pick(rng, *ALGORITHMS)}",
        "PoolHeight": height,
        "PoolWidth": width,
        "StrideX": between(rng, 1, 3),
        "StrideY": between(rng, 1, 3),
        **{f"Pad{side}": padded * between(rng, 0, size - 1) for side, size in sides.items()},
        "OutputShapeRounding": f"OutputShapeRounding_{pick(rng, 'Floor', 'Ceiling')}",
        "PaddingMethod": f"PaddingMethod_{pick(rng, 'Exclude', 'IgnoreValue')}",
        "DataLayout": f"DataLayout_{layout}",
    }
    return Layer("Pooling2d", members)


def random_image_pad(rng, layout, value):
    rows, columns = ((between(rng, 0, 2), between(rng, 0, 2)) for _ in range(2))
    widths = list(arranged(layout, (0, 0), (0, 0), rows, columns))
    return Layer("Pad", {"PadList": widths, "PadValue": float(value)})


def random_convolution(rng, layout, typed, channels=3, filters=4, depthwise=False):
    height, width = between(rng, 1, 3), between(rng, 1, 3)
    members = {
        **{f"Pad{side}": between(rng, 0, 2) for side in ("Top", "Bottom", "Left", "Right")},
        **{name: between(rng, 1, 2) for name in ("StrideX", "StrideY", "DilationX", "DilationY")},
        "BiasEnabled": pick(rng, True, False),
        "DataLayout": f"DataLayout_{layout}",
    }
    shape = arranged("NCHW" if depthwise else layout, filters, channels, height, width)
    is_byte = typed.name.endswith("8")
    of_weights = random_type(rng, pick(rng, typed.name, "QSymmS8") if is_byte else typed.name, 0.3)
    constants = [(random_data(rng, shape, of_weights), of_weights)]
    count = filters * channels if depthwise else filters
    if members["BiasEnabled"] and typed.scale:
        of_bias = Typed("Signed32", float(np.float32(typed.scale * of_weights.scale)))
        constants.append(((rng.normal(size=count) / of_bias.scale).astype(np.int32), of_bias))
    elif members["BiasEnabled"]:
        constants.append((random_data(rng, count, typed), typed))
    return Layer("DepthwiseConvolution2d" if depthwise else "Convolution2d", members, constants)


def random_transposed_convolution(rng, layout, typed):
    _, members, constants, *_ = random_convolution(rng, layout, typed)
    del members["DilationX"], members["DilationY"]
    return Layer("TransposeConvolution2d", members, constants)


def random_fully_connected(rng, typed, inputs):
    _, members, ((_, of_weights), *bias), *_ = random_convolution(rng, "NCHW", typed, filters=4)
    is_transposed = pick(rng, True, False)
    of_weights = of_weights._replace(name=typed.name, offset=typed.offset)
    weights = random_data(rng, (4, inputs) if is_transposed else (inputs, 4), of_weights)
    members = {"BiasEnabled": members["BiasEnabled"], "TransposeWeightMatrix": is_transposed}
    return Layer("FullyConnected", members, [(weights, of_weights), *bias])


def random_batch_norm(rng, layout, typed, channels=3):
    members = {"Eps": float(rng.uniform(0, 0.1)), "DataLayout": f"DataLayout_{layout}"}
    of_vectors = random_type(rng, typed.name, 1.0)
    vectors = [random_data(rng, channels, of_vectors, positive=i == 1) for i in range(4)]
    return Layer("BatchNormalization", members, [(vector, of_vectors) for vector in vectors])


def random_mean(rng, rank):
    axes = [int(axis) for axis in rng.permutation(rank)[: between(rng, 0, rank)]]
    return Layer("Mean", {"Axis": axes, "KeepDims": pick(rng, True, False)})


def random_activation(rng, function):
    name = f"ActivationFunction_{function}" if isinstance(function, str) else function
    members = {"Function": name, "A": float(rng.uniform(0, 2)), "B": float(rng.uniform(-1, 1))}
    return Layer("Activation", members)
