"""Where x holds integers, a forward stage can often do without the real numbers behind them."""

from __future__ import annotations

import numpy as np

from tilewright.cpu.ops.pooling.cursors import Data
from tilewright.cpu.ops.pooling.stage import Stage
from tilewright.kernels.finalizers import Result
from tilewright.kernels.reducers import Dot, Extreme, Sum
from tilewright.kernels.views import View
from tilewright.language.module import BOOL, BYTE
from tilewright.operations.elements import is_float
from tilewright.operations.specs import TensorSpec


def on_integers(stage: Stage, x: TensorSpec, y: TensorSpec, is_strict: bool) -> Stage:
    """A stage with the same result as the given one on real numbers, but exact, or faster."""
    reducer, result = stage.reducer, stage.finalizer
    assert isinstance(result, Result)
    if isinstance(reducer, Sum | Dot):
        if x.quantization is None or is_strict:
            return stage
        return _sum_steps(stage, result, x.quantization.scales[0], y)
    if is_float(y.dtype) or (x.dtype, x.quantization) != (y.dtype, y.quantization):
        return stage
    if result.epilogue.stages:
        return stage
    if y.quantization is None:
        result = result.within(y.dtype)
    elif result.initial is not None or result.padding or result.empty:
        return stage
    if not isinstance(reducer, Extreme):
        return stage._replace(finalizer=result)
    # An extreme keeps the integers as they are, and so fits the most of them in a vector.
    dtype = BYTE if x.dtype == BOOL else x.dtype
    result = result._replace(y=_raw(result.y), dtype=dtype)
    return Stage(stage.axes, _raw(stage.source), reducer._replace(dtype=dtype), result)


def _sum_steps(stage: Stage, result: Result, scale: float, y: TensorSpec) -> Stage:
    """Sums of steps are exact, so an average that lies halfway between two rounds by the rule."""
    stage = stage._replace(source=_in_steps(stage.source))
    if y.quantization is None or result.epilogue.stages:
        return stage._replace(finalizer=result._replace(factor=scale))
    (step,), empty = y.quantization.scales, result.empty
    result = result._replace(
        y=_in_steps(result.y),
        dtype=stage.reducer.dtype,
        factor=min(scale / step, float(np.finfo(np.float32).max)),
        empty=empty and empty._replace(number=empty.number / step),
    )
    return stage._replace(finalizer=result)


def _raw(data: Data | None) -> View:
    assert isinstance(data, View)
    return data._replace(base=data.base.quantized(None))


def _in_steps(data: Data | None) -> View:
    assert isinstance(data, View)
    assert data.base.quantizer is not None
    return data._replace(base=data.base.quantized(data.base.quantizer._replace(scale=None)))
