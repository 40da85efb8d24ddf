"""Formulas for MPS's kernels in float64, written from the headers one pixel at a time."""

from types import SimpleNamespace

import numpy as np

from tilewright.compat import mps


def nans(*shape, dtype=np.float32):
    return np.full(shape, np.nan, dtype)


def run(device, encode):
    """What `encode(command_buffer)` returns, once that buffer is committed."""
    commands = device.make_command_queue().make_command_buffer()
    result = encode(commands)
    commands.commit()
    return result


def floats_in(buffer):
    return buffer.contents().view(np.float32)


def data_source(w, bias=None, kind=mps.MPSCNNConvolutionDescriptor, inputs=None, **settings):
    """For weights of (outputs, height, width, inputs of a group)."""
    outputs, height, width, depth = w.shape
    descriptor = kind(width, height, inputs or depth * settings.get("groups", 1), outputs)
    for name, value in settings.items():
        setattr(descriptor, name, value)
    return SimpleNamespace(descriptor=lambda: descriptor, weights=lambda: w, bias_terms=bias)


def pixel(x, row, column, edge_mode):
    """Of each image of an (N, H, W, C) array."""
    inside = np.clip(row, 0, x.shape[1] - 1), np.clip(column, 0, x.shape[2] - 1)
    is_zero = edge_mode == "zero" and inside != (row, column)
    return x[:, inside[0], inside[1]].astype(float) * (not is_zero)


def shifted(x, offset, sizes, edge_mode):
    """So many (rows, columns) from an (x, y) on."""
    y = np.zeros((len(x), *sizes, x.shape[3]))
    for row, column in np.ndindex(*sizes):
        y[:, row, column] = pixel(x, offset[1] + row, offset[0] + column, edge_mode)
    return y


def convolved(x, w, centre, sizes, strides=(1, 1), dilation=(1, 1), edge_mode="zero"):
    """Each pair is (y, x). The number of groups follows from the channels."""
    groups = x.shape[3] // w.shape[3]
    y, grouped = np.zeros((len(x), *sizes, len(w))), w.reshape(groups, -1, *w.shape[1:])
    corner = np.array(centre) - ((np.array(w.shape[1:3]) - 1) * dilation + 1) // 2
    for place in np.ndindex(*sizes):
        for tap in np.ndindex(*w.shape[1:3]):
            at = corner + np.multiply(place, strides) + np.multiply(tap, dilation)
            inputs = pixel(x, *at, edge_mode).reshape(len(x), groups, -1)
            sums = np.einsum("ngi,goi->ngo", inputs, grouped[:, :, *tap])
            y[:, *place] += sums.reshape(len(x), -1)
    return y


def with_zeros_between(x, strides):
    rows, columns = (np.array(x.shape[1:3]) - 1) * strides + 1
    spread = np.zeros((len(x), rows, columns, x.shape[3]))
    spread[:, :: strides[0], :: strides[1]] = x
    return spread


def assert_adjoint(gradient, forward, dy, rng):
    """That `gradient` is that of a linear function, by its products with some arguments."""
    for _ in range(3):
        argument = rng.integers(-9, 10, gradient.shape).astype(float)
        wanted = np.sum(forward(argument) * dy)
        np.testing.assert_allclose(np.sum(gradient * argument), wanted, rtol=1e-5, atol=1e-3)
