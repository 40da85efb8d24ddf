"""What a newcomer does first: train a small network. It needs nothing but the installed package."""

import sys
import warnings
from pathlib import Path

import numpy as np

import tilewright as tw

warnings.simplefilter("error")  # such as the one about running without kernels
assert Path(tw.__file__).is_relative_to(sys.prefix), tw.__file__
assert Path(tw.__file__).with_name("py.typed").exists()

rng = np.random.default_rng(0)
x = rng.standard_normal((4, 8, 12, 12), np.float32)
w, goal = rng.standard_normal((2, 16, 8, 3, 3), np.float32)

windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
by_hand = np.einsum("nihwjk,oijk->nohw", windows, w, dtype=np.float64)
np.testing.assert_allclose(tw.conv(x, w), by_hand, atol=1e-3)
assert tw.plan(tw.Conv(x, w)).name != "reference"


def forward(w):
    features = tw.conv(x, w)
    normal, mean, variance = tw.batch_norm(features, post_ops="relu")
    return tw.pool(normal, "max", 2), normal, features, {"mean": mean, "variance": variance}


wanted, losses = forward(goal)[0], []
for _ in range(60):
    y, normal, features, statistics = forward(w)
    losses.append(tw.reduce(np.square(y - wanted), "mean"))
    dy = tw.pool_backward(y - wanted, normal, "max", 2)
    dy = tw.batch_norm_backward(dy, features, **statistics, training=True, post_ops="relu").dx
    w = w - 0.3 * tw.conv_backward_weights(dy, x, w.shape)
assert losses[-1] < losses[0] / 3, losses
print("trained with Tilewright", tw.__version__)
