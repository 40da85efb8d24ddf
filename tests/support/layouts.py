"""Hypothesis strategies for the ways that an array may lie in memory."""

from hypothesis import strategies as st

import tilewright as tw


@st.composite
def specs(draw, shape, dtype="float32", steps=(1, 1, 1, 1, 2, 5, -1)):
    """A view of this shape in any memory order, perhaps with gaps or reversed axes."""
    strides, reach = [0] * len(shape), 1
    for axis in draw(st.permutations(range(len(shape) - 1, -1, -1))):
        strides[axis] = reach * draw(st.sampled_from(steps))
        reach = abs(strides[axis]) * shape[axis]
    return tw.TensorSpec(shape, dtype, strides=strides)
