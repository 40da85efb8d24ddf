"""A convolution of many spatial axes as an equal one of at most three, on views of its arrays.

An axis without a window is plain. Plain axes that nest in every array merge into a run, and each
run becomes the batch, a spare spatial axis, or the channels of a depthwise convolution.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import prod
from typing import Any, TypeAlias

from tilewright.operations.convolution import ConvBackwardWeights, Convolution
from tilewright.operations.layouts import MOST_WINDOWS
from tilewright.operations.post_ops import operands
from tilewright.operations.specs import TensorSpec
from tilewright.runtime.parts import Part, copying

_Run: TypeAlias = Sequence[int]  # axes that act as one, from the slowest to the fastest

# What the keywords that have an entry for each axis say of a plain one.
_PLAIN = {"stride": 1, "dilation": 1, "padding": (0, 0), "output_padding": 0}


def folded(operation: Convolution) -> tuple[list[Part], Part]:
    """The parts of a convolution in the "spatial" layout; and the folded convolution alone.

    The other parts copy those arrays whose plain axes make too many runs. No scale may vary.
    """
    slides, arrays = operation.geometry.slides, _data_arrays(operation)
    windowed = [axis for axis, slide in enumerate(slides) if slide.has_window]
    source = next(iter(arrays.values()))
    axes = [axis for axis in source.order if axis in windowed or slides[axis].size > 1]
    runs = _runs([axis for axis in axes if axis not in windowed], arrays)

    spare = MOST_WINDOWS - len(windowed)
    has_channels = not isinstance(operation, ConvBackwardWeights)  # which sums over plain axes
    slow = max(1, len(runs) - spare - has_channels)
    if spare and len(runs) == 1 and runs[0][-1] == axes[-1]:
        slow = 0  # as colours, which a kernel can take together with their rows
    batch, runs = [axis for run in runs[:slow] for axis in run], runs[slow:]
    channels = runs.pop(0) if len(runs) > spare else []
    space = sorted([*runs, *([axis] for axis in windowed)], key=lambda run: run[0]) or [[]]

    copies = {name: _copy(spec, batch) for name, spec in arrays.items() if not _nests(batch, spec)}
    convolution = _on_runs(operation, arrays | copies, batch, channels, space)
    main = Part(convolution, {name: _name_of_copy(name) for name in copies}, takes_views=True)
    before, after = [], []
    for name, copy in copies.items():
        if name in operation.inputs:
            before.append(copying(name, arrays[name], _name_of_copy(name), copy))
        else:
            after.append(copying(_name_of_copy(name), copy, name, arrays[name]))
    return [*before, main, *after], main


def _data_arrays(operation: Convolution) -> dict[str, TensorSpec]:
    """All but the weights and the bias, with the post-ops' arrays broadcast to the result."""
    specs = operation._specs
    arrays = {name: specs[name] for name in specs if name in ("x", "y", "dx", "dy")}
    result = next(iter(operation.outputs.values()))
    for name, spec in operands(operation.post_ops).items():
        strides = (*[0] * (result.ndim - spec.ndim), *spec.steps)
        arrays[name] = spec._changed(shape=result.shape, strides=strides)
    return arrays


def _runs(axes: Sequence[int], arrays: Mapping[str, TensorSpec]) -> list[_Run]:
    runs: list[_Run] = []
    for axis in axes:
        if runs and all(_nests([runs[-1][-1], axis], spec) for spec in arrays.values()):
            runs[-1] = [*runs[-1], axis]
        else:
            runs.append([axis])
    return runs


def _nests(run: _Run, spec: TensorSpec) -> bool:
    return all(spec.steps[a] == spec.steps[b] * spec.shape[b] for a, b in pairwise(run))


def _on_runs(
    operation: Convolution,
    arrays: Mapping[str, TensorSpec],
    batch: _Run,
    channels: _Run,
    space: Sequence[_Run],
) -> Convolution:
    """The channels-first convolution with an axis for each run. Its channels share one window."""
    geometry, arguments = operation.geometry, operation._arguments
    groups = prod(geometry.slides[axis].size for axis in channels)
    specs = {name: _view(spec, [batch, channels, *space]) for name, spec in arrays.items()}
    specs |= {name: _unrepeated(specs[name], ()) for name in operands(operation.post_ops)}

    name = "dw" if "dw" in operation.outputs else "w"
    w, layout = operation._specs[name], geometry.weights_layout
    sizes, steps = (layout.logical(row, 1)[2:] for row in (w.shape, w.steps))
    window = _view(w._changed(shape=sizes, strides=steps), space)
    specs[name] = w._changed(shape=(groups, 1, *window.shape), strides=(0, 0, *window.steps))
    if bias := operation.inputs.get("bias"):
        specs["bias"] = bias._changed(shape=(groups,), strides=(0,))

    changes: dict[str, Any] = {
        key: [arguments[key][run[0]] if len(run) == 1 else plain for run in space]
        for key, plain in _PLAIN.items()
        if key in arguments
    }
    shapes = {"x_shape": "dx", "w_shape": "dw"}
    changes |= {key: specs[result].shape for key, result in shapes.items() if key in arguments}
    return operation._with_specs(
        specs, layout="channels_first", weights_layout="oihw", groups=groups, **changes
    )


def _view(spec: TensorSpec, runs: Sequence[_Run]) -> TensorSpec:
    shape = [prod(spec.shape[axis] for axis in run) for run in runs]
    return spec._changed(shape=shape, strides=[spec.steps[run[-1]] if run else 0 for run in runs])


def _unrepeated(spec: TensorSpec, kept: _Run) -> TensorSpec:
    """The spec with a size of 1 along each axis where it repeats, other than the kept ones."""
    sizes = (n if spec.steps[axis] or axis in kept else 1 for axis, n in enumerate(spec.shape))
    return spec._changed(shape=tuple(sizes))


def _copy(spec: TensorSpec, batch: _Run) -> TensorSpec:
    """The spec of a copy in which the batch's axes nest. It repeats along others as before."""
    order = (*batch, *(axis for axis in spec.order if axis not in batch))
    return spec._changed(strides=_unrepeated(spec, batch)._changed(order=order).steps)


def _name_of_copy(name: str) -> str:
    return f"reordered {name}"
