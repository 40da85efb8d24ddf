"""Matrix products from one row to 2,000 cubed. Every side allocates its result in each call."""

from __future__ import annotations

from functools import partial

import numpy as np

import tilewright as tw
from benchmarks.harness import Comparison, Side, Trial
from benchmarks.matmul.products import Product, cases
from benchmarks.peers import versions

# OpenBLAS then detects the processor, and takes the threads that OMP_NUM_THREADS gives.
_OWN_CHOICES = dict.fromkeys(["OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "OPENBLAS_NUM_THREADS"])


def _tilewright(case: Product) -> Trial:
    a, b = case.inputs()
    return Trial(partial(tw.matmul, a, b), case.error, tw.plan(tw.Matmul(a, b)).name)


def _numpy(case: Product) -> Trial:
    return Trial(partial(np.matmul, *case.inputs()), case.error)


def _pytorch(case: Product) -> Trial:
    import torch

    torch.set_num_threads(versions.threads())
    return Trial(partial(torch.matmul, *map(torch.from_numpy, case.inputs())), case.error)


SUITE = Comparison(
    title="matrix products, as plain function calls on NumPy's own arrays",
    cases=cases,
    sides=(
        Side("tilewright", _tilewright, versions.tilewright),
        Side(
            "numpy", _numpy, partial(versions.of_module, "numpy"), _OWN_CHOICES, obeys_isa_cap=False
        ),
        Side("pytorch", _pytorch, versions.pytorch, obeys_isa_cap=False),
    ),
    rivals=("numpy", "pytorch"),
)
