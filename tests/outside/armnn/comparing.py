"""Runs the same networks on the real Arm NN and on ours."""

import itertools

import numpy as np
import pytest

import tilewright.compat.armnn as ann
from tests.outside.armnn import problems
from tests.support.armnn import call_with_real_armnn
from tests.support.armnn_networks import build, run_network
from tests.support.pooling import pick

TYPES = ["Float32", "Float16", "QAsymmU8", "QAsymmS8", "QSymmS16"]
each_type = pytest.mark.parametrize("name", TYPES)
each_family = pytest.mark.parametrize("name", TYPES[:3])  # for layers that treat all integers alike


def with_shapes(x, layers, typed=None, *options):
    _, slots = build(ann, x.shape, layers, typed)
    by_layer = itertools.groupby(slots[1:], ann.IOutputSlot.GetOwningLayerGuid)
    shapes = [[tuple(slot.GetTensorInfo().GetShape()) for slot in own] for _, own in by_layer]
    layers = [layer._replace(shape=shape) for layer, shape in zip(layers, shapes, strict=True)]
    return x, layers, typed, *options


def on_both(function, cases):
    cases = [with_shapes(*case) for case in cases]
    real = call_with_real_armnn(function, cases)
    return [(case, function(ann, *case), theirs) for case, theirs in zip(cases, real, strict=True)]


def assert_agree(cases, steps=1, is_half=False):
    """Integers may differ by so many steps, in 2% of places; floats by rounding."""
    differing = total = 0
    for case, ours, theirs in on_both(run_network, cases):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), case[1:]
        if ours.dtype.kind == "f":
            epsilon = 2 * 2.0**-10 if is_half or ours.dtype == np.float16 else 16 * 2.0**-23
            largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(ours, theirs, 0, epsilon * largest, err_msg=str(case[1:]))
        else:
            assert np.abs(ours.astype(int) - theirs).max() <= steps, case[1:]
            differing += np.count_nonzero(ours != theirs)
        total += ours.size
    assert differing <= 0.02 * total


def image_cases(rng, name, count, make_layers):
    """`make_layers(layout, typed)` gives the layers. The last has a scale of its own."""
    for _ in range(count):
        layout, typed = pick(rng, *problems.LAYOUTS), problems.random_type(rng, name)
        x = problems.random_data(rng, problems.random_image_shape(rng, layout), typed)
        *layers, last = make_layers(layout, typed)
        result = pick(rng, typed, problems.random_type(rng, name))
        yield x, [*layers, last._replace(typed=result)], typed
