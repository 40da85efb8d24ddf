"""Pooling and its gradients under the "pytorch" convention, against PyTorch."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewright as tw
from tests.support.pooling import pick, sampled_result, sampled_results

PROBLEMS = 100


def random_problem(rng):
    """Data with ties and zero windows, in either memory order, and windows that PyTorch takes."""
    size = rng.integers(1, 5, pick(rng, 1, 2, 2, 3))
    sizes = 2 * size + rng.integers(0, 9, len(size))
    x = rng.integers(-3, 4, (2, *sizes, pick(rng, 1, 3, 17))).astype(np.float32)
    x = np.moveaxis(x, -1, 1)
    return pick(rng, x, np.ascontiguousarray(x)), {
        "size": size.tolist(),
        "stride": rng.integers(1, 4, len(size)).tolist(),
        "padding": rng.integers(0, size // 2 + 1).tolist(),
        "ceil": pick(rng, False, True),
    }


def torch_function(torch, name, x):
    return getattr(torch.nn.functional, f"{name}{x.ndim - 2}d")


def assert_agrees(torch, number, x, theirs, kind, **keywords):
    """In the result and in the gradient."""
    tensor = torch.from_numpy(x).requires_grad_()
    expected = theirs(tensor)
    dy = np.cos(np.arange(expected.numel(), dtype=np.float32)).reshape(expected.shape)
    (expected_dx,) = torch.autograd.grad(expected, tensor, torch.from_numpy(dy))
    forward = tw.Pool(x, kind, convention="pytorch", **keywords)
    backward = tw.PoolBackward(dy, x, kind, convention="pytorch", **keywords)

    y, dx = sampled_result(number, forward, x), sampled_result(number, backward, dy, x)

    assert_allclose(y, expected.detach(), rtol=1e-6, atol=1e-6, err_msg=str(forward))
    assert_allclose(dx, expected_dx, rtol=1e-5, atol=1e-5, err_msg=str(backward))


def test_max(torch, rng):
    for number in range(PROBLEMS):
        x, keywords = random_problem(rng)
        dilation = rng.integers(1, 3, x.ndim - 2).tolist()
        size, stride, padding, ceil = keywords.values()
        theirs = partial(
            torch_function(torch, "max_pool", x),
            kernel_size=size,
            stride=stride,
            padding=padding,
            dilation=dilation,
            ceil_mode=ceil,
        )
        assert_agrees(torch, number, x, theirs, "max", dilation=dilation, **keywords)


def test_the_indices_of_a_max_and_its_nan(torch, rng):
    for number in range(PROBLEMS):
        x, keywords = random_problem(rng)
        x[(0,) * x.ndim] = np.nan  # only one, since PyTorch takes the last of several
        size, stride, padding, ceil = keywords.values()
        operation = tw.Pool(x, "max", return_indices=True, convention="pytorch", **keywords)

        results = sampled_results(number, operation, x)

        theirs = torch_function(torch, "max_pool", x)
        expected = theirs(torch.from_numpy(x), size, stride, padding, 1, ceil, return_indices=True)
        for actual, wanted in zip(results, expected, strict=True):
            assert_array_equal(actual, wanted, err_msg=str(operation))


def test_average(torch, rng):
    for number in range(PROBLEMS):
        x, keywords = random_problem(rng)
        size, stride, padding, ceil = keywords.values()
        divisor = pick(rng, None, "valid")
        theirs = partial(
            torch_function(torch, "avg_pool", x),
            kernel_size=size,
            stride=stride,
            padding=padding,
            ceil_mode=ceil,
            count_include_pad=divisor is None,
        )
        assert_agrees(torch, number, x, theirs, "average", divisor=divisor, **keywords)


def test_l2(torch, rng):
    for number in range(PROBLEMS):
        x, keywords = random_problem(rng)
        size, stride, _, ceil = keywords.values()
        window = (size[0], stride[0]) if x.ndim == 3 else (size, stride)
        theirs = partial(
            torch_function(torch, "lp_pool", x),
            norm_type=2,
            kernel_size=window[0],
            stride=window[1],
            ceil_mode=ceil,
        )
        assert_agrees(torch, number, x, theirs, "l2", size=size, stride=stride, ceil=ceil)


@pytest.mark.parametrize(("kind", "name"), [("max", "max"), ("average", "avg")])
def test_adaptive_windows(kind, name, torch, rng):
    for number in range(PROBLEMS):
        x, _ = random_problem(rng)
        sizes = rng.integers(1, 9, x.ndim - 2).tolist()
        theirs = partial(torch_function(torch, f"adaptive_{name}_pool", x), output_size=sizes)
        assert_agrees(torch, number, x, theirs, kind, output_size=sizes)
