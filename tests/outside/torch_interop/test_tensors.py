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
