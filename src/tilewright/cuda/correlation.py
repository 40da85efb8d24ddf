"""Each direction of a convolution as matrix products, whose matrices are never written out.

| Direction        | Rows              | Columns      | Depth              |
|------------------|-------------------|--------------|--------------------|
| forward          | images and pixels | out channels | taps, in channels  |
| backward data    | images and pixels | in channels  | taps, out channels |
| backward weights | taps, in channels | out channels | images and pixels  |
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from tilewright.cuda.epilogue import Destination
from tilewright.cuda.nest import strides_of
from tilewright.cuda.products.direct import Total
from tilewright.cuda.products.matrices import Bound, Matrix, Product
from tilewright.cuda.views import Iota, View
from tilewright.kernels.windows import Axis
from tilewright.language.module import DType
from tilewright.operations.convolution import Geometry
from tilewright.operations.specs import TensorSpec
from tilewright.operations.windows import Slide


class Walk(NamedTuple):
    """Along one axis, tap j of pixel p reads element p * stride + j * dilation - before.

    Its taps and pixels are ranges of those that the weights and the result have.
    """

    size: int
    pixels: range
    taps: range
    stride: int
    dilation: int
    before: int

    @classmethod
    def of(cls, s: Slide) -> Walk:
        return cls(s.size, range(s.outputs), range(s.taps), s.stride, s.dilation, s.before)

    @property
    def ends(self) -> tuple[int, int]:
        """The lowest position that is read, and the highest."""
        reach = max(0, len(self.taps) - 1) * self.dilation
        last = (len(self.pixels) - 1) * self.stride
        return min(0, reach) - self.before, last + max(0, reach) - self.before


class Correlation(NamedTuple):
    """Relates data (N, C, *space), weights (O, I, *taps) and pixels (N, O, *space).

    Its axes are the group, the image, the two channels in a group, the pixels and the taps.
    """

    geometry: Geometry
    walks: tuple[Walk, ...]
    is_adjoint: bool = False  # then the data has the out channels, and the pixels the in channels

    @classmethod
    def of(cls, geometry: Geometry) -> Correlation:
        return cls(geometry, tuple(map(Walk.of, geometry.slides)))

    def to_pixels(self, data: View, weights: View, result: Destination) -> Product:
        pixels, taps = self._space
        a, b = self._data(data), Matrix(self._weights(weights))
        axes = (0,), (1, *pixels), (2,), (3, *taps)
        return Product(a, b, result.changed(self._pixels), self._shape, *axes)

    def to_weights(self, data: View, gradient: View, result: View) -> Product:
        pixels, taps = self._space
        a, b = self._data(data), Matrix(self._pixels(gradient))
        axes = (0,), (3, *taps), (2,), (1, *pixels)
        return Product(a, b, Destination(self._weights(result)), self._shape, *axes)

    def sums_by_tap(self, dtype: DType) -> TensorSpec:
        """The spec of each tap's sums over the channels, at each of the data's own positions."""
        pixels, taps = self._space
        shape = [1 if axis == 3 else size for axis, size in enumerate(self._unslid._shape)]
        return TensorSpec(shape, dtype, (0, 3, *taps, 2, 1, *pixels))

    def to_taps(self, data: View, weights: View, sums: View) -> Product:
        (pixels, taps), whole = self._space, self._unslid
        a, b = whole._data(data), Matrix(self._weights(weights))
        return Product(a, b, Destination(sums), whole._shape, (0,), (1, *pixels), (*taps, 2), (3,))

    def from_taps(self, sums: View, result: Destination) -> tuple[Total, list[int], range]:
        """The reduction that adds up the sums of `to_taps`, with its shape and its axes."""
        total = Total(self._slid(sums), result.changed(self._pixels), sums.base.dtype)
        return total, [1 if axis == 3 else n for axis, n in enumerate(self._shape)], self._space[1]

    @property
    def has_taps(self) -> bool:
        return all(walk.taps for walk in self.walks)

    @property
    def _unslid(self) -> Correlation:
        """The correlation in which every tap reads the data at the pixel's own position."""
        walks = (Walk(walk.size, range(walk.size), walk.taps, 1, 0, 0) for walk in self.walks)
        return self._replace(walks=tuple(walks))

    @property
    def channels(self) -> tuple[int, int]:
        """The number of channels in one group of the pixels, and in one group of the data."""
        sizes = self.geometry.out_channels, self.geometry.in_channels
        return (sizes[1], sizes[0]) if self.is_adjoint else sizes

    @property
    def _shape(self) -> tuple[int, ...]:
        space = [len(walk.pixels) for walk in self.walks] + [len(w.taps) for w in self.walks]
        return self.geometry.groups, self.geometry.batch, *self.channels, *space

    @property
    def _space(self) -> tuple[range, range]:
        rank = len(self.walks)
        return range(4, 4 + rank), range(4 + rank, 4 + 2 * rank)

    def _data(self, view: View) -> Matrix:
        image, channel, *space = strides_of(view.along(self.geometry.layout.axes))
        strides = (channel * self.channels[1], image, 0, channel, *space, *[0] * len(space))
        return self._slid(view._replace(strides=strides))

    def _slid(self, view: View) -> Matrix:
        """What each tap of each pixel reads, from a view along the data's own positions."""
        strides, origin, bounds = strides_of(view), 0, []
        for walk, pixel, tap in zip(self.walks, *self._space, strict=True):
            step = strides[pixel]
            strides[pixel], strides[tap] = step * walk.stride, strides[tap] + step * walk.dilation
            origin -= step * walk.before
            # A bound also rules out vectors along the taps. A load that does not count starts at
            # the first element, and one that walked backwards from there would leave the array.
            if walk.ends[0] < 0 or walk.ends[1] >= walk.size or max(step, walk.dilation) < 0:
                rises = {pixel: walk.stride, tap: walk.dilation}
                iota = Iota(tuple(rises.get(axis, 0) for axis in range(len(strides))), -walk.before)
                bounds.append(Bound(iota, walk.size))
        return Matrix(view._replace(strides=tuple(strides), origin=origin), tuple(bounds))

    def _weights(self, view: View) -> View:
        out, in_, *space = strides_of(view.along(self.geometry.weights_layout.axes))
        origin, steps = _sliced(space, [walk.taps for walk in self.walks])
        channels = (in_, out) if self.is_adjoint else (out, in_)
        strides = (out * self.geometry.out_channels, 0, *channels, *[0] * len(space), *steps)
        return view._replace(strides=strides, origin=origin)

    def _pixels(self, view: View) -> View:
        image, channel, *space = strides_of(view.along(self.geometry.layout.axes))
        origin, steps = _sliced(space, [walk.pixels for walk in self.walks])
        strides = (channel * self.channels[0], image, channel, 0, *steps, *[0] * len(space))
        return view._replace(strides=strides, origin=origin)


def count_phases(geometry: Geometry) -> int:
    return prod(min(slide.stride, slide.size) for slide in geometry.slides)


def phases(geometry: Geometry) -> Iterator[Correlation]:
    """The adjoint, as a product for each set of elements of x that meet the same taps."""
    for walks in product(*(list(_phases_along(slide)) for slide in geometry.slides)):
        yield Correlation(geometry, walks, is_adjoint=True)


def _phases_along(s: Slide) -> Iterator[Walk]:
    axis = Axis.adjoint(s)
    for number, (offsets, weights) in enumerate(axis.phases):
        pixels = range(number, s.size, s.stride)
        if weights:  # which fall as the offsets rise
            yield Walk(s.outputs, pixels, weights[::-1], 1, -offsets.step, -offsets[-1])
        else:
            yield Walk(s.outputs, pixels, range(0), 0, 0, 0)


def _sliced(strides: Sequence[int], ranges: Sequence[range]) -> tuple[int, list[int]]:
    pairs = list(zip(strides, ranges, strict=True))
    return sum(step * r.start for step, r in pairs), [step * r.step for step, r in pairs]
