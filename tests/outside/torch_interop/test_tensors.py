"""Tensors given straight to the NumPy functions, which take them through DLPack."""

import pytest

import tilewright as tw


def test_a_negation_that_is_only_a_flag_is_not_lost(torch):
    lazy = torch.tensor([1 + 2j, 3 - 4j]).conj().imag
    assert lazy.is_neg()

    assert tw.elementwise(lazy, ()).tolist() == [-2, 4]
    with pytest.raises(tw.DTypeError, match="out must be an array to write in"):
        tw.elementwise(torch.ones(2), (), out=lazy)
    assert lazy.tolist() == [-2, 4]


WRITERS = {
    "function": lambda x, out: tw.elementwise(x, "abs", out=out),
    "in place": lambda x, out: tw.elementwise(out, "abs", out=out),
    "primitive": lambda x, out: tw.plan(tw.Elementwise(x, "abs")).compile()(x, out=out),
    "second result": lambda x, out: tw.moments(x[None], 0, out=(None, out)),
    "quantised": lambda x, out: tw.elementwise(x, out=tw.Quantized(out, 1)),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_autograd_notices_that_a_saved_tensor_was_written(torch, writer):
    w = torch.ones(4, requires_grad=True)
    saved = torch.full((4,), -2, dtype=torch.int8 if writer == "quantised" else torch.float32)
    loss = (w * saved).sum()

    WRITERS[writer](torch.ones(2), saved[::2])

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_reading_a_tensor_or_refusing_it_leaves_its_version(torch):
    x = torch.ones(2)
    tw.elementwise(x, "abs")
    with pytest.raises(tw.ShapeError):
        tw.plan(tw.Pad(x, 1)).compile()(x, out=x)
    assert x._version == 0


def test_out_may_be_an_inference_tensor(torch):
    with torch.inference_mode():
        out = torch.zeros(2)
        assert tw.elementwise(-torch.ones(2), "abs", out=out).tolist() == [1, 1]
