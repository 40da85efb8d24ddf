"""Where x holds integers, a forward stage can often do without the real numbers behind them."""

from __future__ import annotations

import numpy as np

from tilewright.cpu.ops.pooling.cursors import Data
from tilewright.cpu.ops.pooling.finalizers import Override, Result
from tilewright.cpu.ops.pooling.reducers import Max, Sum
from tilewright.cpu.ops.pooling.stage import Stage
from tilewright.kernels.views import View
from tilewright.language.module import BOOL, BYTE, DType
from tilewright.language.values import Number
from tilewright.operations.elements import is_float
from tilewright.operations.specs import TensorSpec


def on_integers(stage: Stage, x: TensorSpec, y: TensorSpec) -> Stage:
    """A stage with the same result as the given one on real numbers, but exact, or faster."""
    reducer, result = stage.reducer, stage.finalizer
    assert isinstance(result, Result)
    if isinstance(reducer, Sum):
        if x.quantization is None or reducer.is_strict:
            return stage
        return Stage(stage.axes, *_sum_steps(reducer, result, x.quantization.scales[0], y))
    if is_float(y.dtype) or (x.dtype, x.quantization) != (y.dtype, y.quantization):
        return stage
    if y.quantization is None:
        result = _within(result, y.dtype)
    elif result.epilogue.stages or result.initial is not None or result.padding or result.empty:
        return stage
    if not isinstance(reducer, Max):
        return stage._replace(finalizer=result)
    # A max keeps the integers as they are, and so fits the most of them in a vector.
    dtype = BYTE if x.dtype == BOOL else x.dtype
    reducer = reducer._replace(source=_raw(reducer.source), dtype=dtype)
    return Stage(stage.axes, reducer, result._replace(y=_raw(result.y), dtype=dtype))


def _sum_steps(reducer: Sum, result: Result, scale: float, y: TensorSpec) -> tuple[Sum, Result]:
    """Sums of steps are exact, so an average that lies halfway between two rounds by the rule."""
    reducer = reducer._replace(source=_in_steps(reducer.source))
    if y.quantization is None or result.epilogue.stages:
        return reducer, result._replace(factor=scale)
    (step,), empty = y.quantization.scales, result.empty
    return reducer, result._replace(
        y=_in_steps(result.y),
        dtype=reducer.dtype,
        factor=min(scale / step, float(np.finfo(np.float32).max)),
        empty=empty and empty._replace(number=empty.number / step),
    )


def _within(result: Result, dtype: DType) -> Result:
    """The same finalizer, with the nearest numbers that an integer type can hold."""
    low, high = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)

    def nearest(number: Number) -> int:
        assert isinstance(number, float)
        whole = np.array(round(min(max(number, low), high)), dtype)
        return int(whole.astype(np.int64))  # which is how integers reach a kernel

    def where(old: Override | None) -> Override | None:
        return old and old._replace(number=nearest(old.number))

    initial = None if result.initial is None else nearest(result.initial)
    return result._replace(
        initial=initial, padding=where(result.padding), empty=where(result.empty)
    )


def _raw(data: Data | None) -> View:
    assert isinstance(data, View)
    return data._replace(base=data.base.quantized(None))


def _in_steps(data: Data | None) -> View:
    assert isinstance(data, View)
    assert data.base.quantizer is not None
    return data._replace(base=data.base.quantized(data.base.quantizer._replace(scale=None)))
