"""Convolution layers, and the check of their plans against the reference."""

from dataclasses import dataclass, field
from unittest import mock

from hypothesis import strategies as st

import tilewright as tw
from tests.support.checks import assert_matches_reference, normal, small_integers
from tests.support.problems import three_directions
from tilewright.cpu.engine import CpuEngine
from tilewright.cpu.machine.processor import Caches
from tilewright.cpu.ops.convolution.fft import blocks

DIRECTIONS = ("forward", "backward_data", "backward_weights")
HOST = CpuEngine()


@dataclass(frozen=True)
class Layer:
    x: tuple  # channels first, like w
    w: tuple
    window: dict = field(default_factory=dict)

    def operation(self, direction="forward", order="channels_last", dtype="float32", **more):
        """`order` is the data's in memory. `more` replaces arguments of the operation."""
        x, w = laid_out(self.x, order, dtype), tw.TensorSpec(self.w, dtype)
        operation = three_directions(x, w, **self.window)[DIRECTIONS.index(direction)]
        return operation._replace(**{"out": None, **more}) if more else operation

    def __str__(self):
        options = " ".join(f"{name}={value}" for name, value in self.window.items())
        return f"{self.x} * {self.w} {options}".strip()


def layer(x, w, **window):
    return Layer(x, w, window)


def laid_out(shape, order, dtype="float32"):
    """A channels-first shape whose memory is "channels_first" or "channels_last"."""
    is_last = order == "channels_last"
    return tw.TensorSpec(shape, dtype, **({"order": order} if is_last else {}))


def cramped(engine):
    """With caches so small that a small layer is cut into many boxes, blocks and chunks."""
    return CpuEngine(engine.target, Caches(2 << 10, 16 << 10, 256 << 10))


@st.composite
def window_axes(draw, least_taps=1, most_taps=6):
    """One axis of a convolution: its size, taps, stride, dilation and padding."""
    taps, dilation = draw(st.integers(least_taps, most_taps)), draw(st.integers(1, 3))
    size, before = draw(st.integers(1, 17)), draw(st.integers(-2, 9))
    after = max(draw(st.integers(-2, 9)), (taps - 1) * dilation + 1 - size - before)
    return size, taps, draw(st.integers(1, 3)), dilation, (before, after)


def small_blocks(stack_bytes=1 << 14):
    """So that the FFT cuts small problems into many blocks, stacks and splits."""
    return mock.patch.multiple(blocks, _RATIOS=(1.5,), _STACK_BYTES=stack_bytes)


def plans_named(operation, engine, *names):
    """The plans whose names start with one of these. There must be one."""
    plans = [plan for plan in engine.plans(operation) if plan.name.startswith(names)]
    assert plans, f"none of {names} serves {operation}"
    return plans


def check_plans(operation, engine, rng, *names, error=0.0, values=None):
    """Exactly on small integers, or else within a relative error on normal values."""
    values = values or (normal if error else small_integers)
    arrays = [values(rng, spec) for spec in operation.inputs.values()]
    for plan in plans_named(operation, engine, *names):
        assert_matches_reference(plan, *arrays, error=error)
