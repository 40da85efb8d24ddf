"""A model of how evenly a plan's tasks keep many threads busy, and problems to try it on.

A task's work is its box's volume, and the next task goes to the first thread that is free. The
model knows nothing of memory's bandwidth, of the launcher, or of what several tasks each read.
`python -m tests.support.balance` prints its predictions.
"""

import heapq
from collections import defaultdict
from functools import reduce
from math import prod
from unittest import mock

import numpy as np

import tilewright as tw
from tests.support.checks import kernel_plans
from tests.support.convolutions import DIRECTIONS, laid_out, layer
from tilewright.cpu import engine
from tilewright.cpu.composite import ComposedRoutine
from tilewright.cpu.machine import rates
from tilewright.cpu.machine.processor import Caches
from tilewright.cpu.ops.convolution.separable.routine import PassesIfSeparable
from tilewright.cpu.threading.program import Program
from tilewright.language.arguments import fill
from tilewright.language.target import TARGETS

THREADS = 64
SERVER = engine.CpuEngine(TARGETS["avx512"], Caches(48 << 10, 1 << 20, 32 << 20))
# Attention's two passes make 4 and 3 of a gradient's 5 products, and the second packs keys often.
_REDONE = {"passes.key_gradients": 1.6, "passes.query_gradients": 1.4}


def planned_for(threads, operation, planner=SERVER):
    """Every plan but the reference, cut into tasks as if there were that many threads."""
    with mock.patch.object(engine, "pool", mock.Mock(threads=threads)):
        return kernel_plans(operation, planner)


def efficiency(plan):
    """The work, over the time taken times the threads: as many as have a task's worth of it."""
    steps = list(steps_of(plan))
    work = sum(tasks.sum() / _REDONE.get(name, 1) for name, tasks in steps)
    threads = np.clip(work / rates.LEAST_TASK, 1, THREADS)
    return min(1, work / threads / sum(finish_time(tasks) for _, tasks in steps))


def has_enough_work(plan):
    return plan.cost >= rates.seconds(THREADS * rates.LEAST_TASK)


def finish_time(tasks):
    busy = [0.0] * THREADS
    for task in tasks.tolist():
        heapq.heapreplace(busy, busy[0] + task)
    return max(busy)


def steps_of(plan):
    """Yields each step's name and its tasks' cycles. The parts of a plan share its estimate."""
    programs = list(_programs(plan._routine))
    costs = [planned_for(1, program._operation)[0].cost for program in programs[1:] and programs]
    for program, cost in zip(programs, costs or [1], strict=True):
        cycles = plan.cost * rates.CYCLES_PER_SECOND * cost / (sum(costs) or 1)
        steps = [(_name(s), *_call(s)) for s in (*program.packing_steps, *program.steps)]
        sides = [_side_cycles(program, *step) for step in steps]
        shares = [0 if n else _share(program, *step) for step, n in zip(steps, sides, strict=True)]
        unit = max(cycles - sum(sides), cycles / 2) / sum(shares)
        for (name, grid, arguments), side, share in zip(steps, sides, shares, strict=True):
            tasks = _volumes(grid)
            if name == "gradient._emit_part":
                boxes, splits = _volumes(arguments[0].grid), grid.sizes[0]
                each = np.add.reduceat(boxes, np.arange(splits) * len(boxes) // splits)
                tasks *= each.repeat(len(tasks) // splits)
            yield name, tasks * (side or unit * share * _REDONE.get(name, 1)) / tasks.sum()


def _programs(routine):
    if isinstance(routine, ComposedRoutine):
        for _, part in routine._parts:
            yield from _programs(part)
    elif isinstance(routine, PassesIfSeparable):
        yield from _programs(routine._usual)
    else:
        assert isinstance(routine, Program)
        yield routine


def _name(step):
    return f"{step.emit.__module__.rpartition('.')[2]}.{step.emit.__name__}"


def _call(step):
    leaves = iter(step.leaves)
    return fill(step.skeleton, lambda _: next(leaves))[:2]


def _volumes(grid):
    extents = [np.diff([*range(0, size, step), size]) for size, step in zip(*grid, strict=True)]
    return reduce(np.multiply.outer, extents, 1.0).ravel()


def _share(program, name, grid, arguments):
    """The weight of a step among those that do the main work."""
    if name == "blocks.sweep_blocks":
        return program._operation.inputs["x"].size
    return 1 if name in _REDONE else prod(grid.sizes)


def _side_cycles(program, name, grid, arguments):
    """The cycles of a step beside the main work, from the bytes that it moves, or else 0."""
    operation, size = program._operation, prod(grid.sizes)
    if name in ("packing._emit", "weights._emit_packing"):
        moved = 2 * sum(packing.size for packing in program._packings.values())
    elif name == "profile.emit_profile":
        moved = operation.inputs["w"].nbytes / 64
    elif name == "probe._emit":
        moved = 2 * 256 * 64
    elif name == "gradient._emit_merge":
        moved = 4 * size * (arguments[1] + 1)
    elif name == "gradient._emit_split":
        moved = 4 * grid.sizes[1] * arguments[0].grid.boxes
    elif name == "gradient._emit_finish":
        moved = 3 * 4 * grid.boxes * arguments[2]
    elif name == "kernels.merge_partials":
        loops, _, partials = arguments
        results = prod(grid.sizes[: loops.schedule.column + 1])
        moved = 8 * results * partials.parts * len(partials.fields)
    elif name == "backward.measure_rows":
        moved = 2 * operation.inputs["dy"].nbytes
    elif name == "planner._emit_copy":
        moved = 4 * size
    else:
        return 0
    return moved / rates.L3_BYTES


def problems(rng, shrink=1):
    """Yields a random problem of each kind, with the kind's name, as networks have them.

    With `shrink`, the batch, the channels and the tokens are about so many times fewer.
    """

    def pick(*options):
        return options[rng.integers(len(options))]

    order, batch = pick("channels_first", "channels_last"), pick(1, 1, 2, 8, 32) // shrink or 1
    side = pick(7, 14, 20, 28, 56, 112, 300)
    channels = max(8, int(pick(1024, 2048, 3584, 4608, 7168) / side / 8 / shrink**0.5) * 8)
    shape = batch, channels, side, side
    x, each = laid_out(shape, order), tw.TensorSpec((channels,))
    affine = {"scale": each, "shift": each}
    yield "batch norm", tw.BatchNorm(x, **affine)
    yield "batch norm", tw.BatchNorm(x, mean=each, variance=each)
    yield "batch norm", tw.BatchNormBackward(x, x, mean=each, variance=each, training=True)
    groups = 32 if channels % 32 == 0 else 8
    norm = tw.GroupNorm(x, groups, **affine)
    _, mean, variance = norm.outputs.values()
    yield "group norm", norm
    yield "group norm", tw.GroupNormBackward(x, x, groups, mean=mean, variance=variance, **affine)
    yield "reduction", tw.Reduce(x, pick("sum", "max"), axis=pick(None, 1, (2, 3), (0, 2, 3)))
    yield "reduction", tw.Moments(x, axis=pick(None, (2, 3), (0, 2, 3)))
    kind, window = pick("max", "average"), {"size": pick(2, 3), "stride": pick(1, 2)}
    pool = tw.Pool(x, kind, **window)
    yield "pooling", pool
    yield "pooling", tw.PoolBackward(laid_out(pool.outputs["y"].shape, order), x, kind, **window)
    yield "elementwise", tw.Elementwise(x, "relu", out=pick(x, tw.TensorSpec(shape)))
    yield "pad", tw.Pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], mode=pick("zeros", "reflect"))
    resize = tw.Resize(x, (pick(side // 2, 2 * side),) * 2)
    yield "resize", resize
    yield "resize", tw.ResizeBackward(laid_out(resize.outputs["y"].shape, order), shape)

    tokens, width = pick(1, 50, 197, 512, 1500, 4096) // shrink or 1, pick(384, 768, 1024, 4096)
    rows, each = tw.TensorSpec((batch, tokens, width)), tw.TensorSpec((width,))
    norm = tw.LayerNorm(rows, scale=each, shift=each)
    _, mean, variance = norm.outputs.values()
    yield "layer norm", norm
    yield (
        "layer norm",
        tw.LayerNormBackward(rows, rows, mean=mean, variance=variance, scale=each, shift=each),
    )
    scores, axis = pick((rows, -1), (x, 1))
    yield "softmax", tw.Softmax(scores, axis=axis)
    yield "softmax", tw.SoftmaxBackward(scores, scores, axis=axis)
    weights = tw.TensorSpec((width, pick(64, 768, 1000, 3072)), order=pick("C", "F"))
    matmul = tw.Matmul(rows, weights)
    yield "matmul", matmul
    yield "matmul", tw.MatmulBackward(matmul.outputs["y"], rows, weights)
    heads, size = pick(1, 6, 12, 32), pick(32, 64, 128)
    q, k = (tw.TensorSpec((batch, heads, n, size)) for n in (tokens, max(tokens, 197)))
    attention = tw.Attention(q, k, k)
    y, log_sum = attention.outputs.values()
    yield "attention", attention
    yield "attention's gradient", tw.AttentionBackward(y, q, k, k, y=y, log_sum=log_sum)

    outputs, taps, stride = channels * pick(1, 1, 2), pick(3, 3, 5), pick(1, 1, 2)
    window, colours = {"padding": taps // 2, "stride": stride}, pick(1, 3)
    layers = [
        layer(shape, (outputs, channels, 3, 3), padding=1, stride=stride),
        layer(shape, (outputs * pick(1, 2), channels, 1, 1)),
        layer(shape, (channels, 1, taps, taps), groups=channels, **window),
        layer(shape, (channels, channels // 8, 3, 3), groups=8, padding=1),
        layer((batch, colours, 224, 224), (pick(3, 16, 64), colours, taps, taps), **window),
    ]
    for case in layers:
        for direction in DIRECTIONS:
            yield direction, case.operation(direction, order)
    yield "backward_weights", layers[0].operation("backward_weights", order, with_bias=True)


def survey(seeds):
    """The plans for each kind of problem. A convolution has the best one of each algorithm."""
    plans = defaultdict(list)
    for seed in seeds:
        for kind, operation in problems(np.random.default_rng(seed)):
            offered = planned_for(THREADS, operation)
            if kind not in DIRECTIONS:
                plans[kind].append(offered[0])
                continue
            for name, plan in {p.name.split()[0]: p for p in reversed(offered)}.items():
                if plan.algorithm != "fft" and plan.cost < 1.3 * offered[0].cost:
                    plans[name + "'s weights" * (kind == "backward_weights")].append(plan)
    return plans


if __name__ == "__main__":
    print(f"{'':24}{'with work for all threads':>26}{'with less':>26}")
    print(f"{'':24}" + f"{'plans':>10}{'median':>8}{'worst':>8}" * 2)
    for kind, plans in sorted(survey(range(60)).items()):
        row = f"{kind:24}"
        for is_large in (True, False):
            found = [efficiency(plan) for plan in plans if has_enough_work(plan) == is_large]
            row += f"{len(found):10}{np.median(found or np.nan):8.2f}{min(found or [np.nan]):8.2f}"
        print(row)
