"""Pooling and its gradient."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike

from tilewright.functions.dispatch import call
from tilewright.functions.shortcut import shortcut
from tilewright.operations.pooling import Pool, PoolBackward
from tilewright.operations.post_ops import PostOps
from tilewright.operations.quantization import Quantize, Tensor
from tilewright.operations.windows import Padding, PerAxis
from tilewright.planning.lookup import EngineLike


@shortcut(Pool)
def pool(
    x: Tensor,
    kind: str,
    size: PerAxis | None = None,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil: bool = False,
    output_size: PerAxis | None = None,
    convention: str | None = None,
    divisor: str | None = None,
    l2: str | None = None,
    drop_last: str | None = None,
    nan: str | None = None,
    empty: float | str | None = None,
    return_indices: bool = False,
    post_ops: PostOps = (),
    layout: str = "channels_first",
    windows: PerAxis | None = None,
    padding_mode: str = "ignore",
    divisor_padding: Padding | None = None,
    initial: float | str | None = None,
    quantize: Quantize = None,
    rounding: str | None = None,
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """Reduce each window of `x` to one number, channel by channel.

    Args:
        x: Data with 1 to 3 spatial axes. It decides the type and the memory order of the result.
            A max or a min without post-ops keeps an integer type, and its scale.
        kind: "max", "min", "average" or "l2".
        size: The window: one integer, or one per axis. With none, pooling is global.
        stride: The distance between windows. By default, their size.
        padding: One amount, one per axis, a (before, after) pair per axis, "valid", or "same"
            for ceil(size / stride) outputs. Negative amounts crop.
        dilation: The distance between a window's taps.
        ceil: Whether a last window that hangs over the padding gives an output.
        output_size: In place of `size`: split each axis into this many adaptive windows.
        convention: "armnn", "mps", "onednn", "onnx" or "pytorch": that system's defaults for
            `divisor`, `l2`, `drop_last`, `nan`, `empty` and `initial`.
        divisor: The taps that an average counts: those on data ("valid", the default), on data
            or padding ("padded"), or all ("kernel").
        l2: What an L2 pool takes the root of: the "sum" of squares (the default), their "mean" by
            the divisor, or that mean "rescaled" by the window's area.
        drop_last: When a last window that starts past the data is left out: under "ceil" (the
            default), "always" or "never".
        nan: Whether a max or a min will "propagate" NaN (the default) or "skip" it.
        empty: The result of a window with no data: a number, or the type's "lowest" or
            "highest". By default -inf for a max, +inf for a min, else 0.
        return_indices: Return the named pair (y, indices). An index is the least flat position
            in its input plane that holds the window's extreme, or -1 if no element of x won.
        post_ops: Steps from `tw.post`, or their names, applied in order.
        layout: "channels_first" for (N, C, ...), "channels_last" for (N, ..., C), or "spatial"
            for data with neither batch nor channels. Names like "nchw" and "nhwc" work too.
            "spatial" takes any number of axes, if at most three have a window, stride or padding.
        windows: The number of outputs along each axis, in place of as many as fit. The first
            window starts at minus the padding before, and any may lie outside the input.
        padding_mode: What lies outside the input: nothing ("ignore"), "zeros" that can win a
            max or a min, or copies of x as `np.pad` makes them: "edge", "reflect", "symmetric" or
            "wrap". All but "ignore" count as data in every divisor.
        divisor_padding: The padding that the "padded" divisor counts, if not `padding`.
        initial: The value that a max or a min starts from: a number, "lowest" or "highest". By
            default -inf for a max and +inf for a min.
        quantize: (scale, zero_point, dtype), perhaps with an axis, for a `Quantized` result.
        rounding: How a quantised result is rounded: "half_even", "armnn" or "down". By default,
            as the convention does, or else halves to even.
        out: An array for the result, or a pair with `return_indices`. It may overlap an input.
        engine: "cpu" or "cuda". By default, where the inputs lie.
    """
    return call(Pool, locals())


@shortcut(PoolBackward)
def pool_backward(
    dy: Tensor,
    x: Tensor,
    kind: str,
    size: PerAxis | None = None,
    *,
    indices: ArrayLike | None = None,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil: bool = False,
    output_size: PerAxis | None = None,
    convention: str | None = None,
    divisor: str | None = None,
    l2: str | None = None,
    drop_last: str | None = None,
    nan: str | None = None,
    empty: float | str | None = None,
    layout: str = "channels_first",
    windows: PerAxis | None = None,
    padding_mode: str = "ignore",
    divisor_padding: Padding | None = None,
    initial: float | str | None = None,
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """The gradient of `pool` for x, given the gradient `dy` for its result.

    An average needs only the shape of x, and so does a max or a min that is given the forward
    call's `indices`: pass the shape as a tuple. An index outside the plane, such as -1, sends its
    gradient nowhere. The other keywords are those of the forward call.
    """
    return call(PoolBackward, locals())
