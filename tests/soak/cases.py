"""What a seed stands for. This runs in the child process."""

import faulthandler
import time
import traceback
import warnings
from collections import Counter

import numpy as np

from tests.soak.files import loads_case, onnx_case, saved_model_case
from tests.soak.gpu import gpu_case
from tests.soak.kernels import contract_case, filter_case, network_case, operation_case

# Each kind of case, with its share of the seeds.
KINDS = {
    "operation": (operation_case, 0.68),
    "filter": (filter_case, 0.05),
    "contract": (contract_case, 0.15),
    "network": (network_case, 0.01),
    "loads": (loads_case, 0.07),
    "saved model": (saved_model_case, 0.025),
    "onnx": (onnx_case, 0.015),
}
_PATIENCE_SECONDS = 600


class Tally(Counter):
    """Counts what a case did. A replay also prints each step before taking it."""

    is_verbose = False

    def note(self, step):
        if self.is_verbose:
            print(step, flush=True)


def run_case(seed, is_verbose=False, gpu=None):
    """The counts, and the text of the failure if there was one. A crash or a hang ends Python."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(_PATIENCE_SECONDS, exit=True)
    rng, tally, start, failure = np.random.default_rng(seed), Tally(), time.process_time(), None
    tally.is_verbose = is_verbose
    kind = "gpu" if gpu else str(rng.choice(list(KINDS), p=[share for _, share in KINDS.values()]))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", module="tilewright")
            gpu_case(gpu, rng, tally) if gpu else KINDS[kind][0](rng, tally)
    except Exception:
        failure = traceback.format_exc()
    finally:
        faulthandler.cancel_dump_traceback_later()
    tally.update({f"case {kind}": 1, "CPU seconds": time.process_time() - start})
    return dict(tally), failure
