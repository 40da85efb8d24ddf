import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
from tests.support.layouts import specs
from tests.support.norms import check_softmax
from tests.support.sweeps import small_tasks
from tests.support.threads import same_at_any_thread_count
from tests.support.types import spec_named
from tilewright import reference
from tilewright.cpu.engine import CpuEngine
from tilewright.cpu.machine.processor import Caches

LOG = pytest.mark.parametrize("log", [False, True], ids=["plain", "log"])


def definition(x, axis=-1, log=False):
    return reference.evaluate(tw.Softmax(x, axis, log=log), x)[0]


@pytest.mark.parametrize(("shape", "axis"), [((19, 67), 1), ((3, 21, 67), 1)], ids=str)
def test_rows_and_columns(shape, axis, any_cpu, rng):
    check_softmax(any_cpu, rng, tw.TensorSpec(shape), axis)


@pytest.mark.slow
@LOG
def test_every_length_around_the_vectors(log, cpu, rng):
    for n in [*range(2, 20), 31, 32, 33, 63, 64, 65, 511, 512, 513, 3073]:
        check_softmax(cpu, rng, tw.TensorSpec((37, n)), 1, log)
        check_softmax(cpu, rng, tw.TensorSpec((37, n)), 0, log)


@LOG
@pytest.mark.parametrize("axis", [0, 1])
def test_results_that_tasks_share(axis, log, rng):
    with small_tasks():
        spec = tw.TensorSpec((3000, 3) if axis == 0 else (3, 3000))
        assert len(tw.plan(tw.Softmax(spec, axis, log=log))._routine.steps) == 5
        check_softmax(CpuEngine(), rng, spec, axis, log)


@pytest.mark.slow
@given(st.data(), st.booleans(), st.sampled_from(["float32", "float64"]))
def test_any_rank_axes_and_strides(data, log, dtype):
    shape = data.draw(st.lists(st.sampled_from([2, 3, 5, 20]), min_size=1, max_size=4))
    axes = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    spec, dy_spec = (data.draw(specs(shape, dtype)) for _ in range(2))
    with small_tasks():
        check_softmax(CpuEngine(), np.random.default_rng(1), spec, axes, log, dy_spec)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(dtype, rng):
    check_softmax(CpuEngine(), rng, spec_named(dtype, (9, 75)), 1)


@LOG
@pytest.mark.parametrize("axis", [0, 1])
def test_each_element_is_accurate_whatever_the_logits(axis, log, cpu, rng):
    x = rng.uniform(-110, 0, (70, 70)).astype(np.float32)
    x += np.expand_dims(rng.choice([0, 1e4, -1e4, 1e6], 70), axis).astype(np.float32)
    x[3, 5], x[8, 9] = 1e4, -1e4
    wanted = definition(x, axis, log)
    np.testing.assert_allclose(tw.softmax(x, axis, log=log, engine=cpu), wanted, 1e-5, 3e-45)


@LOG
def test_infinities_and_nan_stay_in_their_rows(log, cpu, rng):
    x = rng.standard_normal((7, 67)).astype(np.float32)
    x[0, ::2], x[1], x[2, 5], x[3, 66], x[4, 1:] = -np.inf, -np.inf, np.inf, np.nan, -np.inf
    x[5, :2] = np.finfo(np.float32).max, np.finfo(np.float32).min
    y = tw.softmax(x, log=log, engine=cpu)
    assert np.isnan(y).all(1).tolist() == [False, True, True, True, False, False, False]
    assert (y[0, ::2] == (-np.inf if log else 0)).all() and y[4, 0] == (0 if log else 1)
    (wanted,) = reference.evaluate_stored(tw.Softmax(x, log=log), x)
    np.testing.assert_allclose(y, wanted, 1e-6)


@pytest.mark.parametrize(("axis", "columns"), [(0, 200), (1, 200), (1, 197)])
def test_results_may_replace_their_inputs_even_past_the_caches(axis, columns, rng):
    engine = CpuEngine(caches=Caches(l3=1000))
    x, dy = rng.standard_normal((2, 300, columns), np.float32)
    y = tw.softmax(x, axis)
    dx = tw.softmax_backward(dy, y, axis)
    np.testing.assert_array_equal(tw.softmax(x, axis, out=x, engine=engine), y)
    np.testing.assert_array_equal(tw.softmax_backward(dy, y, axis, out=dy, engine=engine), dx)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_odd_rows_stream_at_every_alignment(dtype, cpu, rng):
    engine, spec = CpuEngine(cpu.target, Caches(l3=1000)), tw.TensorSpec((101, 49), dtype)
    check_softmax(engine, rng, spec, 1)
    dy, y = rng.standard_normal((2, *spec.shape)).astype(dtype)
    wanted, room = tw.softmax_backward(dy, y, engine=cpu), np.zeros(spec.nbytes + 64, np.uint8)
    for start in range(64):
        dx = np.ndarray(spec.shape, dtype, room, start)
        np.testing.assert_array_equal(tw.softmax_backward(dy, y, out=dx, engine=engine), wanted)


def test_bits_do_not_depend_on_the_threads(rng):
    x = rng.standard_normal((3, 400_000), np.float32)
    same_at_any_thread_count(lambda: [tw.softmax(x), tw.softmax(x, 0)])
