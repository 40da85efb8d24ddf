import numpy as np
import pytest

import tilewright as tw
from tests.support.guards import guarded
from tests.support.kernels import program_for, run_kernel
from tilewright.kernels.grids import Grid
from tilewright.language.arguments import Fixed


def copy_part(k, task, source, loaded, target, count, stride):
    value = source.load(k.lanes(source.dtype), count, stride)
    loaded.store(value)
    target.store(value, count, stride)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("stride", [Fixed(1), Fixed(3), Fixed(5), -2], ids=repr)
@pytest.mark.parametrize("counting", [int, Fixed], ids=["run-time", "fixed"])
def test_a_partial_vector_touches_only_its_own_elements(counting, stride, dtype, any_cpu):
    lanes = any_cpu.target.lanes(np.dtype(dtype))
    counts = range(1, lanes + 1) if counting is int else {1, lanes - 1}
    for count in counts:
        spec, values = tw.TensorSpec((count,), dtype, strides=[stride]), 1 + np.arange(count)
        source, target = (guarded(spec, v, at_end=stride > 0) for v in (values, None))
        loaded = np.full(lanes, np.nan, dtype)

        run_kernel(any_cpu, copy_part, (source, loaded, target), counting(count), stride)

        np.testing.assert_array_equal(loaded, np.pad(values, (0, lanes - count)))
        np.testing.assert_array_equal(target, values)
        if count > 1:
            between = np.lib.stride_tricks.as_strided(
                target, [spec.span], [np.sign(stride) * target.itemsize]
            )
            assert np.isnan(between).sum() == spec.span - count


def test_atomics_count_every_task_once(any_cpu):
    def emit(k, task, words):
        words.atomic("add", task)
        with k.when((words + 1).compare_and_swap(0, 1)):
            (words + 2).atomic("add", (words + 1).atomic_load())

    words = np.zeros(3, np.int64)
    run_kernel(any_cpu, emit, [words], tasks=5000)
    assert words.tolist() == [sum(range(5000)), 1, 1]


def read_at(k, box, array, offset):
    array[0] = array[offset]


@pytest.mark.parametrize(("offset", "at_end"), [(4, True), (-1, False)])
def test_the_emulator_has_guard_pages(offset, at_end, neon):
    array = guarded(tw.TensorSpec((4,)), 0, at_end)
    program, [address] = program_for(neon, array)
    if program.target.cpu != "generic":
        pytest.skip("this is an Arm processor, so nothing is emulated")
    program.step(read_at, Grid.each(1), address, offset)

    with pytest.raises(AssertionError, match="Segmentation fault"):
        program.run(array)
