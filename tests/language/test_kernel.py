from typing import NamedTuple

import numpy as np
import pytest

from tests.support.kernels import run_kernel
from tilewright.language.arguments import Fixed, fill, split
from tilewright.language.module import F32


def count_and_sum(k, task, results, start, stop, step):
    rounds, total = k.variable(0), k.variable(0)
    with k.loop(start, stop, step) as i:
        rounds.value += 1
        total.value += i
    results[0], results[1] = rounds.value, total.value


@pytest.mark.parametrize("kind", [int, Fixed], ids=["run-time", "fixed"])
def test_a_loop_is_like_range(kind, any_cpu):
    for limits in [(0, 0, 1), (5, 2, 1), (3, 4, 8), (-4, 9, 3), (1 << 40, (1 << 40) + 3, 1)]:
        results = np.full(2, -1)
        run_kernel(any_cpu, count_and_sum, [results], *map(kind, limits))
        assert results.tolist() == [len(range(*limits)), sum(range(*limits))]


def add_one(k, task, array, size):
    for start, count in k.strips(size, lanes := k.lanes(F32)):
        (array + start).store((array + start).load(lanes, count) + 1, count)


@pytest.mark.parametrize("kind", [int, Fixed], ids=["run-time", "fixed"])
def test_strips_cover_each_element_once(kind, any_cpu):
    lanes = any_cpu.target.lanes(F32)
    for size in (0, 1, lanes, 3 * lanes - 1):
        array = np.zeros(4 * lanes, F32)
        run_kernel(any_cpu, add_one, [array], kind(size))
        np.testing.assert_array_equal(array, np.arange(4 * lanes) < size)


def test_branches_and_while_loops(any_cpu):
    def collatz(k, task, steps):
        with k.when(task.equals(0)):
            k.leave()
        number, taken = k.variable(task), k.variable(0)
        with k.repeat_while(lambda: number.value > 1):
            for is_odd in k.cases((number.value & 1).equals(1)):
                number.value = 3 * number.value + 1 if is_odd else number.value // 2
            taken.value += 1
        steps[task] = taken.value

    steps = np.full(8, -1)
    run_kernel(any_cpu, collatz, [steps], tasks=8)
    assert steps.tolist() == [-1, 0, 1, 7, 2, 5, 8, 16]


def test_a_stack_array_may_span_many_pages(any_cpu):
    def reverse(k, task, array, size):
        stack = k.stack(F32, 10_000)
        with k.loop(size) as i:
            stack[size - 1 - i] = array[i]
        with k.loop(size) as i:
            array[i] = stack[i]

    array = np.arange(10_000, dtype=F32)
    run_kernel(any_cpu, reverse, [array], array.size)
    np.testing.assert_array_equal(array, np.arange(10_000)[::-1])


def test_only_fixed_arguments_are_part_of_the_key():
    class Tile(NamedTuple):
        size: int
        vectors: int
        scale: float

    leaves = []
    skeleton = split((Tile(7, Fixed(4), 0.5), "relu"), leaves)

    assert leaves == [7, 0.5]
    assert skeleton == split((Tile(np.int64(9), Fixed(4), 2.0), "relu"), [])
    assert skeleton != split((Tile(7, Fixed(3), 0.5), "relu"), [])
    assert fill(skeleton, lambda hole: hole.dtype.kind) == (Tile("i", 4, "f"), "relu")
