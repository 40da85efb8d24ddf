"""Chooses attention's blocks and tasks, and lays out its scratch."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from tilewright.cpu.blocks.transfer import transfer
from tilewright.cpu.context import Answers, Context
from tilewright.cpu.gemm.panels import Panels, padded_pitch
from tilewright.cpu.machine import rates
from tilewright.cpu.machine.processor import Machine
from tilewright.cpu.ops.attention.backward import Backward, Gradient, add_gradients, measure_rows
from tilewright.cpu.ops.attention.forward import RunningSoftmax, Values, attend
from tilewright.cpu.ops.attention.matrices import Matrix, Rows
from tilewright.cpu.ops.attention.products import KeysInPlace, PackedKeys, Sums
from tilewright.cpu.ops.attention.scores import Scores
from tilewright.cpu.threading.program import Program
from tilewright.kernels.axes import cut_axes, merge_axes, merge_in_order
from tilewright.kernels.grids import Box, Grid, even_step, round_up
from tilewright.kernels.views import View
from tilewright.language.arguments import Address, Fixed, known
from tilewright.language.kernel import Kernel
from tilewright.language.values import ceil_div
from tilewright.operations.attention import Attention, DotProductAttention
from tilewright.operations.specs import Shape, TensorSpec, dense
from tilewright.runtime.plan import Declined, Proposal

_NAME = "blocks of scores"
_BLOCK_ROWS = 48  # a multiple of every tile's
_BLOCK_KEYS = 256
_KEYS_BYTES = 128 << 10  # of a block's keys and values, unless one panel of them has more
_TASK_ROWS = 480  # over which packing the keys is spread, in the forward direction
_TASKS, _NARROW_TASKS = 16, 8  # of a gradient; parts cost 16-bit results a float32 copy
_PART_ROWS = 384  # the fewest that pay for packing the keys again in each round
_FEW_ROWS = 8  # for which keys and values are read where they lie
_COPY_ELEMENTS = 1 << 15

_OF_KEYS = ("k", "v", "dk", "dv")  # the arrays whose rows are keys


def propose(operation: DotProductAttention, context: Context) -> Answers:
    for name, spec in operation._converted.items():
        if spec.quantization:
            return [Declined(_NAME, f"{name} is quantised")]
    planner, sizes = _Planner(operation, context.machine), operation.sizes
    products = math.prod(sizes.rows) * sizes.keys * (sizes.key_size + sizes.value_size)
    cycles = products / planner.lanes * rates.FMA / (2 if operation.causal else 1)
    details = {"block": "{} rows x {} keys".format(*planner.steps), "packs keys": planner.packs}
    if isinstance(operation, Attention):
        return [Proposal(_NAME, rates.seconds(cycles), partial(planner.forward, cycles), details)]
    return [Proposal(_NAME, rates.seconds(2.5 * cycles), planner.backward, details)]


class _Planner:
    def __init__(self, operation: DotProductAttention, machine: Machine) -> None:
        self.operation, self.machine, self.sizes = operation, machine, operation.sizes
        self.dtype, sizes, specs = operation.compute_type, operation.sizes, operation._specs
        self.program = Program(operation, machine.target)
        self.lanes = machine.target.lanes(self.dtype)
        self.rows = sizes.queries * sizes.group
        self.panels = Panels.choose(machine.target, self.dtype, 4 * self.lanes)
        each_key = (sizes.key_size + sizes.value_size) * self.dtype.itemsize
        keys = even_step(sizes.keys, min(_KEYS_BYTES // each_key, _BLOCK_KEYS), self.panels.width)
        self.steps = even_step(self.rows, _BLOCK_ROWS, self.panels.rows), keys
        self.arrays = {name: (self.program.array(name), s) for name, s in specs.items()}
        are_adjacent = specs["k"].steps[-1] == specs["v"].steps[-1] == 1
        self.packs = not (
            isinstance(operation, Attention) and are_adjacent and self.rows <= _FEW_ROWS
        )
        if not self.packs:
            self.steps = self.rows, keys
        self.batch: Shape = ()
        self._batch_strides: dict[str, Shape] = {}

    def forward(self, cycles: float) -> Program:
        self._merge_batch()
        wanted = ceil_div(rates.wanted_tasks(self.machine, cycles), math.prod(self.batch))
        rows = even_step(self.rows, min(_TASK_ROWS, self.rows // wanted), self.steps[0])
        size = self.sizes.value_size
        staged = self._matrix(self.steps[1], size) if self.packs else None
        softmax = self._softmax(rows, Values(self._rows("v"), staged, self._sums(rows, size)))
        grid = Grid.each(*self.batch).times(Grid((self.rows,), (rows,)))
        self.program.step(attend, grid, softmax, self._rows("y"), self._rows("log_sum"))
        return self.program

    def backward(self) -> Program:
        program, sizes, outputs = self.program, self.sizes, self.operation.outputs
        batch = self._batch_shape
        shared = {a for a, n in enumerate(batch) for name in outputs if self._is_shared(name, a, n)}
        heads = math.prod(n for axis, n in enumerate(batch) if axis not in shared)
        is_narrow = any(spec.dtype != self.dtype for spec in outputs.values())
        parts = ceil_div(_NARROW_TASKS if is_narrow else _TASKS, heads)
        parts = max(1, min(parts, self.rows // _PART_ROWS, ceil_div(sizes.keys, self.steps[1])))
        added = [name for name in outputs if name == "dq" or shared or parts > 1]
        copied = [name for name in added if outputs[name].dtype != self.dtype]
        for name in copied:
            self._add_scratch(name, dense(outputs[name], self.dtype))
        self._add_scratch("statistics", TensorSpec((*sizes.rows, 3), self.dtype))
        inner = self._merge_batch(shared)

        zero = program.constants([0], self.dtype)
        for name in added:
            base, spec = self.arrays[name]
            self._copy((zero, spec._changed(strides=[0] * spec.ndim)), (base, spec))
        rows = even_step(self.rows, _TASK_ROWS, self.steps[0])
        softmax = self._softmax(rows, None)
        dy, y, log_sum, statistics = map(self._rows, ("dy", "y", "log_sum", "statistics"))
        grid = Grid.each(*self.batch).times(Grid((self.rows,), (rows,)))
        program.step(measure_rows, grid, softmax, (dy, y, log_sum, statistics))

        (height, width), (key_size, value_size) = self.steps, sizes[-2:]
        backward = Backward(
            softmax.scores,
            self._keys("v"),
            dy,
            statistics,
            self._gradient("dq", height, added),
            self._gradient("dk", width, added),
            self._gradient("dv", width, added),
            (self.rows, sizes.keys),
            self.steps,
            self._matrix(width, key_size),
            self._matrix(height, key_size),
            self._matrix(height, value_size),
            self._matrix(height, width),
        )
        outer = len(self.batch) - inner
        for turn in range(parts):
            grid = Grid.each(*self.batch[:outer], parts)
            program.step(add_gradients, grid, backward, self.batch[outer:], parts, turn)
        for name in copied:
            self._copy(self.arrays[name], (program.array(name), outputs[name]))
        return program

    @property
    def _batch_shape(self) -> Shape:
        """The batch axes, of which the last counts the heads of k and v."""
        *batch, heads = self.sizes.batch or (1,)
        return (*batch, heads // self.sizes.group)

    def _strides(self, name: str) -> Shape:
        """An array's strides along the batch axes, then the position, the group and the column."""
        steps = self.arrays[name][1].steps + (0,) * (name == "log_sum")
        *batch, head, position, column = (0,) * (len(self._batch_shape) + 2 - len(steps)) + steps
        if name in _OF_KEYS:
            return (*batch, head, position, 0, column)
        return (*batch, head * self.sizes.group, position, head, column)

    def _is_shared(self, name: str, axis: int, size: int) -> bool:
        return size > 1 and not self._strides(name)[axis]

    def _merge_batch(self, shared: Collection[int] = ()) -> int:
        """Merge the batch axes, with the shared ones last. Return how many those make."""
        shape, strides = self._batch_shape, [self._strides(name) for name in self.arrays]
        axes = merge_in_order(shape, strides, [a for a in range(len(shape)) if a not in shared])
        axes[:0] = [axes[0]._replace(size=1)] * (2 - len(axes))  # most problems then share a kernel
        inner = merge_in_order(shape, strides, sorted(shared)) if shared else []
        self.batch = tuple(axis.size for axis in (*axes, *inner))
        columns = zip(*(axis.strides for axis in (*axes, *inner)), strict=True)
        self._batch_strides = dict(zip(self.arrays, columns, strict=True))
        return len(inner)

    def _rows(self, name: str) -> Rows:
        (base, spec), (position, head, column) = self.arrays[name], self._strides(name)[-3:]
        size = 1 if name == "log_sum" else self.sizes.keys if name == "mask" else spec.shape[-1]
        view = View(base, (*self._batch_strides[name], position, head, column if size > 1 else 1))
        view = view.fixing(len(view.strides) - 1)
        if name in _OF_KEYS and 0 < abs(position) < abs(column):  # given as a transpose
            view = view.fixing(len(view.strides) - 3)._replace(order=(Fixed(1), Fixed(0)))
        else:
            view = view._replace(order=(Fixed(0), Fixed(1)))
        is_grouped = name not in _OF_KEYS and self.sizes.group > 1
        return Rows(view, self.sizes.group if is_grouped else Fixed(1), size)

    def _softmax(self, rows: int, values: Values | None) -> RunningSoftmax:
        operation, size = self.operation, self.sizes.key_size
        mask = self._rows("mask") if "mask" in self.arrays else None
        keys: PackedKeys | KeysInPlace = self._keys("k")
        if not self.packs:
            few = self._few_rows(2 * self.panels.width)
            keys = KeysInPlace(keys.rows._replace(size=Fixed(size)), few)
        block = self._matrix(*self.steps)
        scores = Scores(self._rows("q"), keys, mask, operation.causal, operation.scale, block)
        pivots, totals = (self.program.local(self.dtype, rows + self.lanes) for _ in range(2))
        queries, partial_totals = self._matrix(rows, size), self._matrix(rows, self.lanes)
        return RunningSoftmax(
            scores, values, self.sizes.keys, self.steps, queries, pivots, partial_totals, totals
        )

    def _gradient(self, name: str, rows: int, added: Collection[str]) -> Gradient | None:
        if name not in self.operation.outputs:
            return None
        array = self._rows(name)
        return Gradient(array, self._sums(rows, known(array.size)), name in added)

    def _matrix(self, rows: int, columns: int) -> Matrix:
        pitch = padded_pitch(round_up(columns, self.lanes), self.dtype)
        return Matrix(self.program.local(self.dtype, (rows + 1) * pitch), pitch)

    def _keys(self, name: str) -> PackedKeys:
        rows, keys = self._rows(name), round_up(self.steps[1], self.panels.width)
        return PackedKeys(
            rows, self.panels, self.program.local(self.dtype, keys * known(rows.size))
        )

    def _sums(self, rows: int, size: int) -> Sums:
        if not self.packs:
            return Sums(self._matrix(rows, size), size, self._few_rows(size))
        panels = Panels.choose(self.machine.target, self.dtype, round_up(size, self.lanes))
        even = replace(panels, rows=panels.rows & -2)  # so that no tile overhangs into a next block
        return Sums(self._matrix(rows, size), size, even)

    def _few_rows(self, columns: int) -> Panels:
        """Panels for all the rows at once, or for half of them."""
        rows = even_step(self.rows, _FEW_ROWS // 2)
        return Panels.for_rows(self.machine.target, self.dtype, columns, rows)

    def _add_scratch(self, name: str, spec: TensorSpec) -> None:
        self.arrays[name] = self.program.shared(spec.dtype, spec.size), spec

    def _copy(self, source: tuple[Address, TensorSpec], target: tuple[Address, TensorSpec]) -> None:
        axes = merge_axes(target[1].shape, [target[1].steps, source[1].steps])
        written, read = (
            View.of(base, [axis.strides[i] for axis in axes], range(len(axes)))
            for i, (base, _) in enumerate((target, source))
        )
        self.program.step(_emit_copy, cut_axes(axes, _COPY_ELEMENTS), read, written)


def _emit_copy(k: Kernel, box: Box, source: View, target: View) -> None:
    transfer(k, box.extent, source.shifted(*box.start), target.shifted(*box.start))
