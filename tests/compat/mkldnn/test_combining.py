"""`concat`, `sum` and `view`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright.compat.mkldnn as dnn
from tests.support.mkldnn import CPU, DATA_FORMATS, holding, md, mpd, submit, values_of
from tests.support.pooling import pick
from tilewright.compat.mkldnn import concat, memory, reorder, view

DIMS = (2, 5, 3, 4)
PLAIN = mpd(DIMS)


def combined(kind, pd, pds, arrays):
    output = holding(pd.dst_primitive_desc())
    submit(kind(pd, list(map(holding, pds, arrays)), output))
    return values_of(output)


@pytest.mark.parametrize("axis", range(4))
def test_concat_joins_and_views_take_apart(axis, rng):
    shapes = [(*DIMS[:axis], size, *DIMS[axis + 1 :]) for size in (3, 0, 9)]
    arrays = [rng.integers(-99, 99, shape) for shape in shapes]
    pds = [mpd(shape, "f32", pick(rng, *DATA_FORMATS[2][2:])) for shape in shapes]
    joined = np.concatenate(arrays, axis)
    pd = concat.primitive_desc(md(joined.shape, "f32", DATA_FORMATS[2][2 + axis]), axis, pds)

    assert_array_equal(combined(concat, pd, pds, arrays), joined)

    whole, offsets = holding(pd.dst_primitive_desc(), joined), [0] * 4
    for each, array in zip(pds, arrays, strict=True):
        part = view.primitive_desc(pd.dst_primitive_desc(), array.shape, offsets)
        copy = reorder.primitive_desc(part.dst_primitive_desc(), each)
        submit(reorder(copy, whole, found := holding(each)))
        assert_array_equal(values_of(found), array)
        offsets[axis] += array.shape[axis]


@pytest.mark.parametrize(
    ("channels", "formats", "for_concat", "for_sum"),
    [
        (8, "nchw nchw", "nchw", "nchw"),
        (8, "nchw nhwc", "nhwc", "nhwc"),
        (8, "nChw8c nhwc", "nChw8c", "nChw8c"),
        (5, "nChw8c nChw8c", "nchw", "nChw8c"),
    ],
)
def test_the_result_takes_a_format_of_the_inputs(channels, formats, for_concat, for_sum):
    pds = [mpd((2, channels, 3, 4), "f32", format) for format in formats.split()]

    made = concat.primitive_desc(1, pds), dnn.sum.primitive_desc(scales=[1, 1], inputs=pds)

    assert [pd.dst_primitive_desc().desc().format.name for pd in made] == [for_concat, for_sum]


@pytest.mark.parametrize("count", [1, 3, 18])  # the last needs more post-ops than one kernel takes
def test_a_sum_may_replace_any_input(count, rng):
    arrays, scales = rng.integers(-9, 9, (count, *DIMS)), rng.integers(3, 9, count) / 2
    pds = [mpd(DIMS, "f32", ("nchw", "nChw4c")[i == 1]) for i in range(count)]
    pd, inputs = dnn.sum.primitive_desc(PLAIN.desc(), scales, pds), list(map(holding, pds, arrays))

    submit(dnn.sum(pd, inputs, inputs[-1]))

    assert_array_equal(values_of(inputs[-1]), np.tensordot(scales, arrays, 1))


@pytest.mark.parametrize(
    ("data_type", "scales", "arrays", "wanted"),
    [
        ("s8", [2, -1], [[100, 100, -100], [100, 1, 1]], [100, 127, -128]),
        ("u8", [0.5, 0.5], [[1, 1, 255], [1, 4, 255]], [1, 2, 255]),
        ("s32", [1, -1], [[2**31 - 1] * 2, [2**31 - 2, -1]], [1, 2**31 - 1]),
        ("s32", [1] * 18, [[2**26 + 1, 1]] * 18, [18 * (2**26 + 1), 18]),
    ],
)
def test_a_sum_of_integers_is_rounded_and_saturated_once(data_type, scales, arrays, wanted):
    pds = [mpd([len(wanted)], data_type, "x")] * len(scales)

    assert combined(dnn.sum, dnn.sum.primitive_desc(scales, pds), pds, arrays).tolist() == wanted


@pytest.mark.parametrize("format", ["nhwc", "nChw4c"])
def test_writing_through_a_view_leaves_the_rest(format):
    whole = holding(mpd(DIMS, "f32", format), 7)
    part = view(view(whole, (2, 4, 2, 4), (0, 1, 1, 0)), (1, 2, 2, 3), (1, 1, 0, 1))

    submit(part, reorder(holding(mpd((1, 2, 2, 3)), -1), part))

    wanted = np.full(DIMS, 7)
    wanted[1:, 2:4, 1:, 1:] = -1
    assert_array_equal(values_of(whole), wanted)


def test_any_primitive_can_work_in_a_view():
    x = -np.arange(120, dtype=np.float32).reshape(DIMS)
    pd = view.primitive_desc(PLAIN, (2, 2, 3, 4), (0, 3, 0, 0))
    kind, wanted = dnn.eltwise_forward, np.concatenate([x[:, :3], -x[:, 3:]], 1)
    desc = kind.desc(dnn.forward, dnn.eltwise_abs, pd.dst_primitive_desc().desc())

    source, target = view(pd, memory(PLAIN, x)), memory(pd.dst_primitive_desc(), x)
    submit(kind(kind.primitive_desc(desc, CPU), source, target))

    assert_array_equal(x, wanted)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: concat.primitive_desc(1, []), "1 to 4,096 inputs, got 0"),
        (lambda: concat.primitive_desc(1, [PLAIN] * 5000), "got 5,000"),
        (lambda: concat.primitive_desc(1, PLAIN), "inputs must be a list"),
        (lambda: concat.primitive_desc([PLAIN]), r"\(\[output,\] concat_dimension, inputs\)"),
        (lambda: concat.primitive_desc(1, [PLAIN.desc()]), r"must be a memory\.primitive_desc"),
        (lambda: concat.primitive_desc(4, [PLAIN]), "have axes 0 to 3"),
        (lambda: concat.primitive_desc(0, [PLAIN, mpd((2, 6, 3, 4))]), "only along axis 0"),
        (lambda: concat.primitive_desc(md(DIMS), 1, [PLAIN] * 2), r"give \(2, 10, 3, 4\)"),
        (lambda: concat.primitive_desc(1, [PLAIN, mpd(DIMS, "s8")]), "got f32 and s8"),
        (
            lambda: concat(concat.primitive_desc(1, [PLAIN] * 2), [memory(PLAIN)], None),
            "3 memories",
        ),
        (lambda: dnn.sum.primitive_desc([1], [PLAIN] * 2), "must list 2 numbers"),
        (lambda: dnn.sum.primitive_desc([np.nan], [PLAIN]), "a scale"),
        (lambda: dnn.sum.primitive_desc([1, 1], [PLAIN, mpd((2, 5), "f32", "nc")]), "input 1 has"),
        (lambda: view.primitive_desc(PLAIN, DIMS, (0, 1, 0, 0)), "do not lie within"),
        (lambda: view.primitive_desc(PLAIN, DIMS, (0, 0)), "do not lie within"),
        (lambda: view.primitive_desc(PLAIN, DIMS, (0, -1, 0, 0)), "at least 0"),
        (lambda: reorder(view(memory(PLAIN), [1] * 4, [0] * 4), memory(PLAIN)), "input has dims"),
        (
            lambda: reorder(
                reorder.primitive_desc(PLAIN, PLAIN),
                view(memory(PLAIN), [1] * 4, [0] * 4),
                memory(PLAIN),
            ),
            "input has a view of",
        ),
        (lambda: view(memory(PLAIN)), r"\(pd, input\) or"),
        (
            lambda: view(view.primitive_desc(PLAIN, DIMS, [0] * 4), memory(mpd([1] * 4))),
            "input has",
        ),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(dnn.error, match=message):
        make()
