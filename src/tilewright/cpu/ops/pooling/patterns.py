"""Cuts a row into tiles, and lists the sources of each, which are compiled in.

No pattern depends on the length of the row. In a long row the last tile steps back to end with it.
A short row is one tile of whole vectors, whose last ones the kernel masks. Only where its padding
repeats the data does the pattern of such a tile hold the row's length.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

from tilewright.cpu.ops.pooling.gathers import Forward, Gather
from tilewright.kernels.windows import Margins
from tilewright.language.arguments import known
from tilewright.language.values import Int, ceil_div

_MOST_EDGE_TILES = 2  # at either end of a row
_MOST_PATTERNS = 4  # each is a copy of the tile's code


@dataclass(frozen=True)
class Pattern:
    """For each target of a tile, its sources, counted from the tile's first. None lies outside."""

    sources: tuple[tuple[int | None, ...], ...]
    # Where windows wrap, the sources from this one on lie in a second run, at the row's other end.
    seam: int | None = None

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """Each target with each source that it has."""
        rows = enumerate(self.sources)
        return [(target, source) for target, row in rows for source in row if source is not None]

    @property
    def source_width(self) -> int:
        return max((source + 1 for _, source in self.pairs), default=0)

    @property
    def runs(self) -> list[range]:
        """The sources, in runs that lie side by side in the row."""
        seams = [] if self.seam is None else [self.seam]
        return [range(*ends) for ends in pairwise([0, *seams, self.source_width])]


class Segment(NamedTuple):
    """The tiles with numbers in range(first, stop), which have one pattern."""

    pattern: Pattern
    origin: Int  # see `first_source`
    second_run: Int  # the place in the row of the source at the pattern's seam
    first: Int
    stop: Int

    def first_source(self, axis: Gather, column: Int) -> Int:
        """The first source of the tile whose targets start at a column."""
        sources, targets = axis.period
        return (column * sources + self.origin) // targets


def cut_row(axis: Gather, extent: int, width: int) -> tuple[Segment, ...] | None:
    """Tiles of `width` targets, of which the last steps back. None if too many would differ."""
    count, edge = ceil_div(extent, width), _MOST_EDGE_TILES

    def describe(number: int) -> tuple[Pattern, int, int]:
        return _describe(axis, min(number * width, extent - width), width)

    numbers = range(count)
    sampled = sorted({*numbers[: edge + 1], *numbers[-edge - 1 :]})
    tiles = {number: describe(number) for number in sampled}
    if len(sampled) < count:  # the tiles in between must be like those on either side of them
        pattern, *_ = inner = tiles[edge]
        is_periodic = width % axis.period[1] == 0 and pattern.pairs
        if not is_periodic or tiles[count - edge - 1] != inner:
            return None
        if (margins := axis.windows.margins) and not _spares_inner_tiles(
            axis, margins, extent, width
        ):
            return None
    groups = [(key, list(group)) for key, group in groupby(sampled, tiles.__getitem__)]
    if len(groups) > _MOST_PATTERNS:
        return None
    return tuple(Segment(*key, group[0], group[-1] + 1) for key, group in groups)


def _spares_inner_tiles(axis: Gather, margins: Margins, extent: int, width: int) -> bool:
    """Whether the margins bear on no target more than a tile away from the ends of the row."""
    if isinstance(axis, Forward):
        return max(map(known, axis.windows.overhangs)) <= width * known(axis.windows.stride)
    first, last = map(known, margins.uncopied)
    return max(first, extent - last) <= width + 1


def exact_row(axis: Gather, extent: int, width: int) -> Segment:
    """One tile of `width` targets for a row of just `extent`, whose margins repeat the data."""
    first = known(axis.reach(0, extent)[0])
    pattern, origin, _ = _describe(axis, 0, extent, first)
    return Segment(Pattern(pattern.sources + ((),) * (width - extent)), origin, 0, 0, 1)


def whole_row(axis: Gather, width: int, first: int, source_width: int) -> Segment:
    """One tile for a row that is lengthened to so many targets, and sources from a first one."""
    stop = first + source_width
    size, outputs = (stop, width) if isinstance(axis, Forward) else (width, stop)
    longer = axis._replace(windows=axis.windows._replace(size=size, outputs=outputs))
    return Segment(*_describe(longer, 0, width, first), 0, 1)


def _describe(
    axis: Gather, column: int, width: int, first: int | None = None
) -> tuple[Pattern, int, int]:
    """The pattern, origin and second run of one tile. Its first source is by default the least."""
    rows = [axis.listed(target) for target in range(column, column + width)]
    gap = range(0)
    if first is None:
        read = sorted({source for row in rows for source in row if source is not None})
        first, gap = min(read, default=0), _gap(axis, read)

    def place(source: int | None) -> int | None:
        return None if source is None else source - first - len(gap) * (source >= gap.stop)

    seam = gap.start - first if gap else None
    pattern = Pattern(tuple(tuple(map(place, row)) for row in rows), seam)
    sources, targets = map(known, axis.period)
    return pattern, first * targets - column * sources if pattern.pairs else 0, gap.stop


def _gap(axis: Gather, read: list[int]) -> range:
    """The sources that a tile skips between the two ends of a row that wraps."""
    gaps = (range(low + 1, high) for low, high in pairwise(read) if axis.windows.wraps)
    longest = max(gaps, key=len, default=range(0))
    return longest if len(longest) > known(axis.windows.span + axis.windows.stride) else range(0)
