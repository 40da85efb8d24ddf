"""Resizing under the "pytorch" convention, against `interpolate` and its autograd."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.pooling import pick
from tests.support.resizing import assert_agrees, backward_of, random_sizes, sampled_result

PROBLEMS = 100
LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


def random_call(rng, mode):
    """A shape, our keywords, and PyTorch's."""
    is_nearest, antialias = "nearest" in mode, "antialiased" in mode
    rank = 2 if antialias or mode == "cubic" else pick(rng, 1, 2, 2, 3)
    before, after = random_sizes(rng, rank, (0, 200, 50, 14)[rank])
    after[-1] += antialias  # for a single column, PyTorch 2.13 repeats its first row
    ours, theirs = {"size": after}, {"size": after}
    # Some of PyTorch's kernels ignore a scale that keeps a size or doubles it.
    if rng.random() < 0.3 and not np.isin(np.divide(after, before), (1, 2)).any():
        scales = ((after + rng.uniform(0.1, 0.9, rank)) / before).tolist()
        ours, theirs = {"scales": scales}, {"scale_factor": scales}
    if is_nearest:
        ours |= {"mode": "nearest", "coordinates": "half_pixel" if "exact" in mode else None}
        theirs["mode"] = mode
    else:
        shared = {"align_corners": pick(rng, False, True), "antialias": antialias}
        ours |= {"mode": mode.split()[-1], **shared}
        theirs |= {"mode": "bicubic" if "cubic" in mode else LINEAR[rank], **shared}
    return (2, pick(rng, 1, 3, 17), *before), ours, theirs


@pytest.mark.parametrize(
    "mode",
    ["nearest", "nearest-exact", "linear", "cubic", "antialiased linear", "antialiased cubic"],
)
def test_random_calls_and_their_gradients(mode, torch, rng):
    for number in range(PROBLEMS):
        shape, ours, theirs = random_call(rng, mode)
        dtype = np.float32 if "nearest" in mode else pick(rng, np.float32, np.float64)
        x = rng.standard_normal(shape).astype(dtype)
        leaf = torch.from_numpy(x).requires_grad_()
        y = torch.nn.functional.interpolate(leaf, **theirs)
        dy = rng.standard_normal(y.shape).astype(dtype)
        y.backward(torch.from_numpy(dy))

        forward = tw.Resize(x, **ours)
        backward = backward_of(forward)

        assert_agrees(sampled_result(number, forward, x), y.detach().numpy(), forward)
        assert_agrees(sampled_result(number, backward, dy), leaf.grad.numpy(), backward)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_picks_the_same_pixel_at_every_pair_of_sizes(mode, torch):
    coordinates = "half_pixel" if "exact" in mode else None
    for before in range(1, 42):
        x = np.arange(before, dtype=np.float32).reshape(1, 1, 1, -1)
        for after in range(1, 84):
            operation = tw.Resize(x, (1, after), mode="nearest", coordinates=coordinates)
            y = torch.nn.functional.interpolate(torch.from_numpy(x), (1, after), mode=mode)
            assert_agrees(sampled_result(before * after, operation, x, 97), y.numpy(), operation)


@pytest.mark.parametrize("antialias", [False, True])
def test_bytes_are_within_one(antialias, torch, rng):
    for number in range(PROBLEMS // 2):
        before, after = random_sizes(rng, 2)
        x = rng.integers(0, 256, (1, 3, *before), np.uint8)
        y = torch.nn.functional.interpolate(
            torch.from_numpy(x), after, mode="bilinear", antialias=antialias
        )

        operation = tw.Resize(x, after, antialias=antialias)

        assert_agrees(sampled_result(number, operation, x), y.numpy(), operation)
