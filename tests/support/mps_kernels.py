"""One of each MPS kernel, with settings that differ from the defaults, and a way to run any."""

import hashlib
import re
from types import SimpleNamespace

import numpy as np

from tests.support.mps_formulas import data_source, floats_in, run
from tilewright.compat import mps

SETTINGS = {
    "label": 'a "label" \N{SNOWMAN}',
    "options": mps.MPSKernelOptions.allow_reduced_precision,
    "offset": (1, -1, 0),
    "edge_mode": "clamp",
    "clip_rect": ((1, 0, 0), (5, 4, 1)),
    "clip_rect_source": ((0, 1, 0), (4, 9, 1)),
    "primary_source_clip_rect": ((0, 1, 0), (4, 3, 1)),
    "secondary_source_clip_rect": ((1, 0, 0), (4, 3, 1)),
    "primary_offset": (1, 0, 0),
    "in_source_coordinates": True,
    "source_size": (3, 4, 1),
    "source_feature_channel_offset": 4,
    "destination_feature_channel_offset": 4,
    "zero_pad_size_x": 1,
    "weight": 0.1,
    "epsilon": 0.01,
    "compute_statistics": True,
    "source_matrix_origin": (1, 2, 0),
    "secondary_source_matrix_origin": (1, 2, 0),
    "result_matrix_origin": (0, 1, 0),
    "source_number_of_feature_vectors": 4,
    "kernel_offset_x": 1,
    "secondary_scale": 0.5,
    "scale_transform": (0.75, 1.5, -0.25, 0.5),
    "source_columns": 5,
}


def every_kernel():
    classes = [getattr(mps, name) for name in mps.__all__]
    return [_configured(kind) for kind in classes if "_kind" in getattr(kind, "__dict__", ())]


def digest(kernel):
    return hashlib.sha256(result_of(kernel).tobytes()).hexdigest()


def result_of(kernel):
    """On fixed data."""
    first, second = np.random.default_rng(0).standard_normal((2, 6, 7, 8), np.float32)
    name = type(kernel).__name__
    if name.startswith("MPSCNNBatchNormalization") and not hasattr(kernel, "offset"):
        result = _over_batch(kernel, [first[..., :4]], [second[..., :4]])
    elif isinstance(kernel, mps.MPSMatrixVectorMultiplication):
        result = first[1, 0]
        run(kernel.device, lambda commands: kernel.encode(commands, first[0], second[0, 0], result))
    elif isinstance(kernel, mps.MPSMatrixMultiplication | mps.MPSMatrixSoftMaxGradient):
        result = kernel(first[0], second[0])
    elif isinstance(kernel, mps.MPSMatrixBinaryKernel):
        result = kernel(first[0], second[0], first[1, 0], abs(first[1, 1])).dx
    elif isinstance(kernel, mps.MPSMatrixUnaryKernel):
        result = kernel(first[0])
    else:
        is_binary = isinstance(kernel, mps.MPSCNNBinaryKernel | mps.MPSBinaryImageKernel)
        result = kernel(first, second) if is_binary else kernel(first)
    assert result.any()
    return result


def _over_batch(kernel, dy, x):
    source = SimpleNamespace(number_of_feature_channels=4)
    state = mps.MPSCNNBatchNormalization(kernel.device, source).result_state()
    if isinstance(kernel, mps.MPSCNNBatchNormalizationStatistics):
        run(kernel.device, lambda commands: kernel.encode_batch(commands, x, state))
        return floats_in(state.variance())
    dx = run(kernel.device, lambda commands: kernel.encode_batch(commands, dy, x, state))
    return dx[0].array if dx else floats_in(state.gradient_for_gamma())


def _arguments(name):
    """What follows the device, for the first class whose name has one of these words."""
    numbers = np.random.default_rng(1).uniform(0.5, 1, (4, 6, 7, 4))
    neuron, vector = mps.MPSNNNeuronDescriptor("tanh", 0.25, 1.75), numbers[0, 0, 0]
    normalizing = SimpleNamespace(number_of_feature_channels=4, mean=vector, variance=vector)
    window = {"stride_in_pixels_x": 2, "fused_neuron_descriptor": neuron}
    table = {
        "DilatedPooling": [3, 2, 3, 2, 2, 1],
        "Pooling": [3, 2, 2, 1],
        "AndWeightsSum": [True],
        "Convolution": [data_source(numbers[:, :2, :3], vector, **window)],
        "FullyConnected": [data_source(numbers, vector)],
        "Upsampling": [2, 3],
        "MatrixMultiplication": [True, False, 3, 4, 5, 0.5, 0],
        "VectorMultiplication": [True, 3, 4, 0.5, 2],
        "CNNBatchNormalization$": [normalizing, neuron],
        "CNNBatchNormalization.*Gradient|Neuron$|NeuronGradient": [neuron],
        "PReLU": [vector],
        "Power|Exponential|Logarithm": [0.25, 2, 1.5],
        "ReLUN|Linear|HardSigmoid|TanH|SoftPlus": [0.25, 0.5],
        "ReLU|ELU": [0.25],
    }
    return next((given for words, given in table.items() if re.search(words, name)), [])


def _configured(kind):
    kernel, settings = kind(mps.default_device(), *_arguments(kind.__name__)), SETTINGS.copy()
    if "Transpose" in kind.__name__:
        del settings["edge_mode"]
    if "FullyConnected" in kind.__name__:
        settings |= {"source_size": (1, 1, 1), "clip_rect": mps.MPSRectNoClip}
    if "Vector" in kind.__name__:
        settings |= dict.fromkeys(
            ["secondary_source_matrix_origin", "result_matrix_origin"], (1, 0)
        )
    for name, value in settings.items():
        if hasattr(kernel, name):
            setattr(kernel, name, value)
    if hasattr(kernel, "set_neuron_type"):
        kernel.set_neuron_type("tanh", 0.25, 1.75)
    return kernel
