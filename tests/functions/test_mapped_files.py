"""Two mappings of one file overlap, although their addresses do not."""

import mmap
import sys
import tempfile
import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import tilewright as tw
from tests.functions.test_inputs import OnlyDLPack
from tilewright.runtime import overlap

IMAGE = np.arange(300 * 200, dtype=np.float32).reshape(300, 200) % 11
BOX = np.ones((3, 3), np.float32)

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's list of mappings")


@pytest.fixture(params=[pytest.param(True, marks=on_linux), False], ids=["listed", "named"])
def path(request, tmp_path, monkeypatch):
    monkeypatch.setattr(overlap, "_LISTS_MAPPINGS", request.param)
    np.save(tmp_path / "image.npy", IMAGE)
    return tmp_path / "image.npy"


def blur(x, out=None):
    return tw.conv(x, BOX, padding=1, layout="spatial", out=out)


def peak_bytes(call):
    call()
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
@pytest.mark.parametrize("view", [np.asanyarray, np.asarray, np.flipud, memoryview, as_strided])
def test_out_may_be_another_mapping_of_the_input(path, mode, view):
    for _ in range(2):  # the second call takes the remembered path
        expected = blur(view(np.load(path)))
        blur(view(np.load(path, mode)), out=np.asarray(np.load(path, "r+")))
        np.testing.assert_array_equal(np.load(path), expected)


def test_mappings_under_two_names_and_at_two_offsets(path):
    (link := path.with_name("link")).hardlink_to(path)
    x = np.load(path, "r")
    out = np.memmap(link, np.float32, "r+", x.offset + 100 * x.strides[0], (200, 200))

    tw.elementwise(x[:200], out=out)

    np.testing.assert_array_equal(np.load(path)[100:], IMAGE[:200])


def test_results_may_not_overlap_each_other_in_a_file(path):
    first, second = np.load(path, "r+"), np.load(path, "r+")
    with pytest.raises(tw.ArgumentError, match="arrays of out overlap each other"):
        tw.moments(IMAGE, 0, out=(first[0], second[0]))
    np.testing.assert_array_equal(first, IMAGE)
    tw.moments(IMAGE, 0, out=(first[0], second[1]))


def test_no_temporary_is_made_where_none_is_needed(path):
    x, same = np.load(path, "r"), np.load(path, "r+")
    other = np.lib.format.open_memmap(path.with_name("other.npy"), "w+", x.dtype, x.shape)

    assert peak_bytes(lambda: blur(x, out=other)) < x.nbytes / 4
    assert peak_bytes(lambda: blur(x[:150], out=same[150:])) < x.nbytes / 4
    assert peak_bytes(lambda: tw.elementwise(x, "abs", out=same)) < x.nbytes / 4
    assert peak_bytes(lambda: blur(x, out=same)) > x.nbytes


@pytest.mark.parametrize("lend", [np.asarray, OnlyDLPack])
def test_mappings_that_have_no_name(path, lend):
    if lend is OnlyDLPack and not overlap._LISTS_MAPPINGS:
        pytest.skip("only Linux tells that another library's array is a mapping")
    with tempfile.TemporaryFile() as file:
        IMAGE.tofile(file)
        x, out = (np.ndarray(IMAGE.shape, "f4", mmap.mmap(file.fileno(), 0)) for _ in range(2))

    np.testing.assert_array_equal(blur(lend(x), out=out), blur(IMAGE))
