"""One of each MPS kernel, with settings that differ from the defaults, and a way to run any."""

import hashlib

import numpy as np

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
}


def every_kernel():
    classes = [getattr(mps, name) for name in mps.__all__]
    return [_configured(kind) for kind in classes if "_kind" in getattr(kind, "__dict__", ())]


def digest(kernel):
    return hashlib.sha256(result_of(kernel).tobytes()).hexdigest()


def result_of(kernel):
    """On fixed data."""
    first, second = np.random.default_rng(0).standard_normal((2, 6, 7, 8), np.float32)
    if isinstance(kernel, mps.MPSMatrixBinaryKernel):
        result = kernel(first[0], second[0], first[1, 0], abs(first[1, 1])).dx
    elif isinstance(kernel, mps.MPSMatrixUnaryKernel):
        result = kernel(first[0])
    else:
        result = (
            kernel(first, second) if isinstance(kernel, mps.MPSCNNBinaryKernel) else kernel(first)
        )
    assert result.any()
    return result


def _configured(kind):
    arguments = []
    if hasattr(kind, "kernel_width"):
        arguments = [3, 2, 3, 2, 2, 1] if hasattr(kind, "dilation_rate_x") else [3, 2, 2, 1]
    elif kind is mps.MPSNNReduceFeatureChannelsAndWeightsSum:
        arguments = [True]
    kernel = kind(mps.default_device(), *arguments)
    for name, value in SETTINGS.items():
        if hasattr(kernel, name):
            setattr(kernel, name, value)
    if hasattr(kernel, "neuron_type"):
        kernel.set_neuron_type("tanh", 0.25, 1.75)
    return kernel
