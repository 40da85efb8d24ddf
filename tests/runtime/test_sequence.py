"""Sequences: their arenas, and the native calls that their programs are linked into."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from operator import itemgetter
from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import assert_matches_reference, small_integers
from tests.support.graphs import interpret
from tests.support.kernels import program_for
from tests.support.mkldnn import CPU, attributes, holding, md, values_of
from tests.support.processes import run_script
from tests.support.threads import using_threads
from tilewright.compat import mkldnn, mps
from tilewright.cpu.threading import linking
from tilewright.cpu.threading.pool import pool
from tilewright.graph import Graph, Model, layers
from tilewright.graph.memory import Workspace
from tilewright.kernels.grids import Grid
from tilewright.language import compiler
from tilewright.runtime.routine import Prepared
from tilewright.runtime.sequence import Sequence
from tilewright.runtime.steps import Constant, Derived, Step, Temporary, Tensor

LINE = tw.TensorSpec((16,))


@contextmanager
def counted_launches():
    pool.start()
    with mock.patch.object(pool, "launch", side_effect=pool.launch) as launch:
        yield launch


def launches(run):
    """The number of native calls in a warm run."""
    run()
    with counted_launches() as launch:
        run()
    return launch.call_count


def residual_network(rng, blocks):
    graph = Graph()
    x = graph.input("x", (1, 8, 6, 6))
    for _ in range(blocks):
        w = rng.normal(0, 0.03, (8, 8, 3, 3)).astype(np.float32)
        y = graph.add(layers.Conv(padding=1, padding_mode="reflect"), x, w)
        x = graph.add(layers.Arithmetic("add"), x, y)
    graph.output(x)
    return graph, {"x": rng.normal(size=(1, 8, 6, 6)).astype(np.float32)}


def assert_runs_right(model, graph, inputs):
    (actual,), (expected,) = model.run(inputs).values(), interpret(graph, inputs).values()
    np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize("blocks", [1, 40])  # the longer has hundreds of arrays
def test_a_network_is_one_native_call(rng, blocks):
    graph, inputs = residual_network(rng, blocks)
    model = Model(graph)
    assert launches(lambda: model.run(inputs)) == 1
    assert_runs_right(model, graph, inputs)


def test_a_network_outlives_the_caches_and_a_change_of_threads(rng):
    graph, inputs = residual_network(rng, 2)
    with using_threads(1):
        sized = Model(graph).prepare()._newest.visits[0].sized
    expected = sized.run([inputs["x"]], Workspace(), None)
    tw.planning.plans.primitives.clear()
    compiler._loaded.clear()
    gc.collect()
    with using_threads(5):
        np.testing.assert_equal(sized.run([inputs["x"]], Workspace(), None), expected)


def test_a_long_run_returns_to_python_so_that_it_can_be_interrupted(rng, monkeypatch):
    monkeypatch.setattr(linking, "_MOST_BYTES_IN_A_CALL", 10_000)
    graph, inputs = residual_network(rng, 6)
    model = Model(graph)
    assert 1 < launches(lambda: model.run(inputs)) < 12
    with counted_launches() as launch, pytest.raises(KeyboardInterrupt):
        launch.side_effect = [False, KeyboardInterrupt]
        model.run(inputs)
    assert_runs_right(model, graph, inputs)


def test_a_profile_cuts_the_calls_elsewhere_than_a_run(rng, monkeypatch):
    graph, inputs = residual_network(rng, 6)
    for limit in (2_000, 5_000, 10_000):  # some end a run's call between a layer's two programs
        monkeypatch.setattr(linking, "_MOST_BYTES_IN_A_CALL", limit)
        assert len(Model(graph).profile(inputs, repeats=1).layers) == 6


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_runs_a_network_that_its_parent_linked():
    script = """
        import os, signal
        import numpy as np
        from tests.runtime.test_sequence import Model, residual_network

        graph, inputs = residual_network(np.random.default_rng(0), 3)
        model = Model(graph)
        (expected,) = model.run(inputs).values()
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(not np.array_equal(*model.run(inputs).values(), expected))
        assert os.waitpid(child, 0)[1] == 0
    """
    run_script(script, TILEWRIGHT_THREADS=2)


def test_empty_tensors_may_lie_between_others(rng):
    graph, w = Graph(), rng.normal(size=(8, 8, 3, 3)).astype(np.float32)
    conv = layers.Conv(padding=1, padding_mode="reflect")
    full = graph.add(conv, graph.input("x", (2, 8, 6, 6)), w)
    empty = graph.add(conv, graph.add(layers.Slice((0,), (0,)), full), w)
    graph.output(graph.add(conv, graph.add(layers.Concat(), empty, full), w))
    inputs = {"x": rng.normal(size=(2, 8, 6, 6)).astype(np.float32)}
    assert_runs_right(Model(graph), graph, inputs)


def test_a_run_that_fails_between_native_calls_spoils_no_later_one(rng):
    graph, tanh = Graph(), layers.Activation("tanh")
    x, indices = graph.add(tanh, graph.input("x", (5, 16))), graph.input("i", (2,), "int64")
    graph.output(graph.add(tanh, graph.add(layers.Gather(), x, indices, name="pick")))
    model, inputs = Model(graph), {"x": rng.normal(size=(5, 16)).astype(np.float32)}
    with pytest.raises(tw.ShapeError, match="pick"):
        model.run({**inputs, "i": np.array([0, 5])})
    assert_runs_right(model, graph, {**inputs, "i": np.array([4, 1])})


def padding_first(x, w, engine=None):
    """A plan that is composed of a pad and a convolution."""
    plans = tw.plans(tw.Conv(x, w, padding=1, padding_mode="reflect", algorithm="direct"), engine)
    return next(plan for plan in plans if "steps: pad, conv" in str(plan))


@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_composed_operation_is_one_native_call(rng, is_prepared):
    x, w = tw.TensorSpec((1, 8, 6, 6)), tw.TensorSpec((8, 8, 3, 3))
    plan = padding_first(x, w)
    arrays, primitive = [small_integers(rng, x), small_integers(rng, w)], plan.compile()
    assert_matches_reference(plan, *arrays)
    given = [arrays[0], primitive.prepare("w", arrays[1])] if is_prepared else arrays
    assert launches(lambda: primitive(*given)) == 1
    np.testing.assert_array_equal(primitive(*given), primitive(*arrays))


def test_threads_that_share_a_composed_operation_have_their_own_temporaries(rng):
    x, w = tw.TensorSpec((1, 8, 40, 40)), tw.TensorSpec((8, 8, 3, 3))
    primitive, weights = padding_first(x, w).compile(), small_integers(rng, w)
    images = [small_integers(rng, x) for _ in range(8)] * 25
    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(lambda image: primitive(image, weights), images))
    np.testing.assert_array_equal(together, [primitive(image, weights) for image in images])


def test_linked_programs_run_on_arm(neon, rng):
    x, w = tw.TensorSpec((1, 2, 5)), tw.TensorSpec((3, 2, 3))
    assert_matches_reference(
        padding_first(x, w, neon), small_integers(rng, x), small_integers(rng, w)
    )


def test_a_command_buffer_is_one_native_call(rng):
    device, x = mps.default_device(), rng.normal(size=(8, 8, 4)).astype(np.float32)
    halve, results = mps.MPSCNNPoolingMax(device, 2, 2, 2, 2), []

    def run():
        buffer = device.make_command_queue().make_command_buffer()
        results.append(halve.encode(buffer, halve.encode(buffer, x)))
        buffer.commit()

    assert launches(run) == 1
    np.testing.assert_array_equal(results[-1].array, halve(halve(x)))


def test_a_command_buffer_may_write_over_what_it_reads(rng):
    device, x = mps.default_device(), rng.normal(size=(9, 8, 4)).astype(np.float32)
    blur, expected = mps.MPSCNNPoolingAverage(device, 3, 3), x.copy()
    buffer = device.make_command_queue().make_command_buffer()
    for source, target in [(np.s_[:], np.s_[:]), (np.s_[:8], np.s_[1:]), (np.s_[:4], np.s_[5:])]:
        expected[target] = blur(expected[source])
        blur.encode(buffer, x[source], x[target])
    buffer.commit()
    np.testing.assert_array_equal(x, expected)


def test_an_mkldnn_primitive_is_one_native_call_while_its_buffers_stay(rng):
    x = rng.integers(-9, 9, (2, 8, 3, 3))
    pds = [mkldnn.memory.primitive_desc(md(x.shape, "f32", f), CPU) for f in ("nChw8c", "nchw")]
    source, total = holding(pds[0], x), holding(pds[1], 0 * x)
    adding = mkldnn.reorder.primitive_desc(*pds, attributes(entries=[(1,)]))
    stream = mkldnn.stream().submit([mkldnn.reorder(adding, source, total)])
    assert launches(stream.rerun) == 1
    np.testing.assert_array_equal(values_of(total), 3 * x)

    old = total.get_data_handle()
    total.set_data_handle(np.zeros_like(old))
    stream.rerun().rerun()
    np.testing.assert_array_equal(values_of(total), 2 * x)
    np.testing.assert_array_equal(old, 3 * x)


def _scale(k, box, source, target, factor):
    target[box.start[0]] = source[box.start[0]] * factor


def _add(k, box, a, b, total):
    total[box.start[0]] = a[box.start[0]] + b[box.start[0]]


@pytest.mark.parametrize("prepared", [(), (0,), (1,), (0, 1)])
def test_a_program_packs_several_inputs(cpu, prepared):
    a, b, total = np.arange(4.0), np.arange(4.0) + 7, np.zeros(4)
    program, addresses = program_for(cpu, a, b, total)
    packed = []
    for name, address, factor in zip("01", addresses, (10.0, 1000.0), strict=False):
        with program.packing(name, a.dtype, 4) as buffer:
            program.step(_scale, Grid.each(4), address, buffer, factor)
        packed.append(buffer)
    program.step(_add, Grid.each(4), *packed, addresses[2])
    given = [Prepared(x) if i in prepared else x for i, x in enumerate((a, b))]
    inputs = [Constant(x, is_prepared=i in prepared) for i, x in enumerate(given)]
    program.run(*given, total)
    Sequence(program.as_steps(inputs, [Constant(linked := np.zeros(4))])).run()
    assert total.tolist() == linked.tolist() == (10 * a + 1000 * b).tolist()


def chain(length, in_place=()):
    """Steps that each add one, and their tensors."""
    tensors = [Tensor(), *(Temporary(LINE) for _ in range(length - 1)), Tensor()]
    pairs = pairwise(tensors)
    return [Step(lambda x, y: np.add(x, 1, out=y), [x], [y], in_place) for x, y in pairs], tensors


@pytest.mark.parametrize(("in_place", "places"), [((), 2), ((0,), 1)])
def test_temporaries_share_the_arena_by_lifetime(in_place, places):
    steps, (x, *_, y) = chain(9, in_place)
    sequence = Sequence(steps, [x, y])
    sequence.run(np.zeros(16, np.float32), result := np.zeros(16, np.float32))
    assert (result == 9).all()
    assert sequence.arena.size == places * LINE.nbytes


def test_no_temporary_of_a_random_sequence_is_overwritten_while_it_lives(rng):
    def add_up(*arrays):
        arrays[-1][...] = 1 + sum(array.sum() for array in arrays[:-1]) % 1000

    for _ in range(200):
        tensors = [Temporary(tw.TensorSpec((size,))) for size in rng.choice([0, 5, 16, 40], 12)]
        steps = []
        for made, y in enumerate(tensors):
            inputs = [tensors[i] for i in rng.integers(made, size=2)] if made else []
            steps.append(Step(add_up, inputs, [y], range(rng.integers(len(inputs) + 1))))
        apart = {tensor: np.empty(tensor.spec.shape, np.float32) for tensor in tensors}
        for step in steps:
            add_up(*map(apart.get, step.tensors))
        sequence = Sequence(steps, kept=tensors[2::3])
        block, layout = np.zeros(sequence.arena.size, np.uint8), sequence.layout
        arrays = sequence.run_on(sequence.placed_in(block, layout), layout, ())
        assert all(np.array_equal(arrays[tensor], apart[tensor]) for tensor in sequence.kept)


def test_a_tensor_that_is_kept_or_read_through_a_view_is_not_overwritten():
    steps, (_, first, second, _) = chain(3, in_place=(0,))
    assert Sequence(steps, kept=[first]).arena.size == 2 * LINE.nbytes
    backwards = Derived(first, itemgetter(slice(None, None, -1)))
    steps[1] = Step(np.add, [first, backwards], [second], (0, 1))
    assert Sequence(steps).arena.size == 2 * LINE.nbytes
