"""How a task writes the target: straight from registers, or through a block of its own scratch."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from tilewright.cpu.blocks.transfer import transfer
from tilewright.cpu.gemm.epilogue import fits_in_tile, plan_result
from tilewright.cpu.gemm.panels import TILES_AHEAD
from tilewright.cpu.gemm.tile import Tile
from tilewright.cpu.ops.convolution.problem import CHANNELS_LAST, C, Problem, X
from tilewright.cpu.ops.convolution.source import prefetch_distance
from tilewright.cpu.threading.program import Program
from tilewright.kernels.epilogue import Epilogue
from tilewright.kernels.grids import Box
from tilewright.kernels.views import View, dot
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import I64
from tilewright.language.values import Int, Value
from tilewright.operations.post_ops import operand_name
from tilewright.operations.specs import Shape, dense_strides
from tilewright.runtime.arrays import CACHE_LINE
from tilewright.symbolic.sizes import lesser

_BY_CHANNEL = (0, 0, 0, 0, 1)


class Writer(NamedTuple):
    """Where a kernel stores vectors of channels, by a pixel's offset and a channel."""

    base: Pointer
    strides: tuple[Int, ...]  # from a target's index within the box to its offset
    origin: Int = 0
    epilogue: Epilogue = Epilogue()  # its arrays are indexed [offset, channel]
    is_long: bool = False  # whether the epilogue is too long to write out for each sum of a tile

    @property
    def arrays(self) -> list[Pointer]:
        """The target, and each array of the epilogue that has the same offsets."""
        return [self.base, *(view.base for view in self.epilogue.operands if view.strides[0])]

    def offset(self, index: Sequence[Int]) -> Int:
        return dot(index, self.strides) + self.origin

    def store(self, results: Sequence[tuple[Int, Int, Value, Int]]) -> None:
        """Take (offset, channel, vector, count). An offset may repeat, with the same values."""
        finished = [self.finish(*result) for result in results]  # an operand may be the target
        for (offset, channel, _, count), value in zip(results, finished, strict=True):
            (self.base + offset + channel).write(value, count)

    def prefetch(self, offsets: Sequence[Value], count: int) -> None:
        """Fetch the place of a later tile than the one whose rows have these offsets."""
        later = self.base + TILES_AHEAD * len(offsets) * self.strides[X]
        for offset, c in product(offsets, range(0, count, CACHE_LINE // later.dtype.itemsize)):
            (later + offset + c).prefetch()

    def store_tile(self, tile: Tile, offsets: Sequence[Value], count: int) -> None:
        """Take a row for each offset, with `count` channels."""
        if self.is_long:
            self._store_by_rows(tile, offsets, count)
        else:
            self.store([(offsets[r], c, v, min(tile.lanes, count - c)) for r, c, v in tile])

    def _store_by_rows(self, tile: Tile, offsets: Sequence[Value], count: int) -> None:
        k, lanes, width = tile.k, tile.lanes, tile.vectors * tile.lanes
        sums, places = k.stack(tile.dtype, tile.rows * width), k.stack(I64, tile.rows)
        tile.store(sums, width)
        for row, offset in enumerate(offsets):
            places[row] = offset
        # A tile that overhangs repeats a row, which must not meet its own result in an operand.
        is_repeated = offsets[-1].equals(offsets[-2])
        with k.loop(tile.rows - is_repeated.cast(I64)) as r:
            vectors = ((c, (sums + r * width + c).load(lanes)) for c in range(0, count, lanes))
            self.store([(places[r], c, v, min(lanes, count - c)) for c, v in vectors])

    def finish(self, offset: Int, channel: Int, value: Value, count: Int) -> Value:
        def read(view: View) -> Value:
            return view.at(offset, channel).load(value.lanes, count, view.strides[1])

        return self.epilogue.apply(value, read)


class Destination(NamedTuple):
    """The target with its bias and post-ops. Without a buffer, they are applied in registers."""

    target: View
    epilogue: Epilogue
    buffer: View | None
    ups: tuple[Int, ...]
    sizes: tuple[Int, ...]
    ahead: Int
    is_long: bool  # as for a `Writer`

    @classmethod
    def of(cls, program: Program, problem: Problem, buffer: View | None) -> Destination:
        operation, name, strides = problem.operation, problem.target, problem.strides
        base, epilogue = plan_result(program, operation, name, strides, _BY_CHANNEL)
        target = View.of(base, strides[name], problem.order(name))
        if buffer is not None:
            epilogue = epilogue.with_operands(lambda view: view.fixing(target.fast))
        ups, sizes = zip(*((axis.up, axis.targets) for axis in problem.axes), strict=True)
        ahead, is_long = prefetch_distance(problem, name), not fits_in_tile(operation)
        return cls(target, epilogue, buffer, ups, sizes, ahead, is_long)

    def open(self, box: Box, channel: Int) -> Writer:
        if self.buffer is not None:
            return Writer(self.buffer.base, self.buffer.strides)
        origin = dot(box.scaled(self.ups, self.sizes).start, self.target.strides)
        base, epilogue = self.target.base + channel, self.epilogue.shifted(0, channel)
        return Writer(base, self.target.strides, origin, epilogue, self.is_long)

    def close(self, k: Kernel, box: Box, channel: Int, channels: Int) -> None:
        if self.buffer is not None:
            start, extent = box.scaled(self.ups, self.sizes)
            origin, ahead = (*start, channel), (None, self.ahead)
            target, epilogue = self.target.shifted(*origin), self.epilogue.shifted(*origin)
            transfer(k, (*extent, channels), self.buffer, target, epilogue, ahead=ahead)


def is_buffered(problem: Problem, by_tiles: bool = False) -> bool:
    """Whether vectors of channels cannot go straight to the target.

    A kernel that stores `by_tiles` can do so after post-ops of any length.
    """
    post_ops, target = problem.operation.post_ops, problem.strides[problem.target]
    names = [operand_name(i) for i, step in enumerate(post_ops) if step.operand is not None]
    return not (
        problem.has_adjacent_channels(problem.target)
        and (by_tiles or fits_in_tile(problem.operation))
        and all(problem.strides[name][:C] in (target[:C], (0,) * C) for name in names)
    )


def plan_destination(
    program: Program, problem: Problem, steps: Shape, channels: int, by_tiles: bool = False
) -> Destination:
    """The destination for boxes of `steps` cells, and `channels` at a time."""
    if not is_buffered(problem, by_tiles):
        plain = Destination.of(program, problem, None)
        flat = plain.epilogue.with_operands(_by_offset)
        return plain._replace(target=plain.target._replace(order=()), epilogue=flat)
    shape = [lesser(n * axis.up, axis.targets) for n, axis in zip(steps, problem.axes, strict=True)]
    strides = dense_strides([*shape, channels], CHANNELS_LAST)
    buffer = View.of(program.local(problem.dtype, strides[0] * shape[0]), strides, CHANNELS_LAST)
    return Destination.of(program, problem, buffer)


def operands_in_place(problem: Problem) -> tuple[str, ...]:
    """The post-ops' arrays: a kernel that stores each target once reads them just before."""
    return tuple(
        name for name in problem.strides if name not in (problem.source, problem.target, "bias")
    )


def _by_offset(operand: View) -> View:
    """A view [offset, channel] of an array that lies like the target, or is alike at each pixel."""
    follows_pixels = any(stride != 0 for stride in operand.strides[:C] if isinstance(stride, int))
    return View(operand.base, (Fixed(follows_pixels), operand.strides[C])).fixing(1)
