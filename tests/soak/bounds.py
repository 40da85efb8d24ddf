"""Between which values each element of a right result lies.

A sum may be off by a few roundings of the sum of its terms' magnitudes. What post-ops make of that
is found by running the reference again with each one's input nudged.
"""

import math
from functools import partial
from itertools import cycle
from unittest import mock

import numpy as np

import tilewright as tw
from tests.soak import magnitudes
from tests.support.checks import comparable
from tilewright import reference
from tilewright.operations.normalization import Normalization
from tilewright.operations.reduction import Reduction
from tilewright.reference import post_ops, resize

# Roundings allowed, by algorithm.
_ROUNDINGS = {"direct": 16, "paired": 16, "winograd": 128, "fft": 128}
# Statistics keep one running sum in float64, which float32 data hides and float64 data does not.
_UNBLOCKED = 256
# Terms so near the largest float may overflow on the way to a result that does not.
_HEADROOM = 1024
_NUDGES = ((1,), (-1,), (1, -1), (-1, 1), (0,))  # 0 only rounds, which may hit a pole exactly


class Bounds:
    def __init__(self, operation, arrays):
        self._operation, self._evaluate = operation, partial(reference.evaluate, operation, *arrays)
        with mock.patch.object(resize, "_without_noise", lambda sums: sums):
            self._wanted = self._evaluate()
            self._magnitudes, self._before_post_ops = self._measure(arrays)
        self._limits = {}

    def check(self, results, algorithm, context):
        """Returns how many elements were compared. Those at a pole or an overflow are not."""
        is_two = isinstance(self._operation, tw.ConvBackward | tw.ConvTransposeBackward)
        if is_two and self._operation.algorithm == "auto":
            algorithm = "winograd"  # a plan names the algorithm of only its last step
        if algorithm not in self._limits:
            with np.errstate(all="ignore"):
                self._limits[algorithm] = list(self._find(_ROUNDINGS[algorithm]))
        compared = 0
        for name, actual, wanted, (low, high, is_open) in zip(
            self._operation.outputs, results, self._wanted, self._limits[algorithm], strict=True
        ):
            actual = comparable(actual)
            is_right = (low <= actual) & (actual <= high) | (actual != actual) & (low != low)
            if (wrong := np.argwhere(~(is_right | is_open))).shape[0]:
                at = tuple(wrong[0].tolist())
                raise AssertionError(
                    f"{name} is wrong in {len(wrong)} of {actual.size} places. At {at} it is "
                    f"{actual[at]}, for {wanted[at]} ({low[at]} to {high[at]}).\n{context}"
                )
            compared += actual.size - np.count_nonzero(is_open)
        return compared

    def _measure(self, arrays):
        """The sums of magnitudes in each result, and in the input of the first post-op."""
        if measured := magnitudes.by_formula(self._operation, arrays):
            return measured
        sizes = self._largest_sums()
        return sizes, 1 if self._operation.name == "elementwise_backward" else sizes[0]

    def _largest_sums(self):
        """For each result, the largest sum of magnitudes before any post-op."""
        operation, decode = self._operation, reference.decode
        with mock.patch.object(post_ops, "_chain", lambda *_: []):
            signed = self._evaluate()
            with (
                mock.patch.object(reference, "decode", lambda *given: abs(decode(*given))),
                mock.patch.object(resize, "_taps", partial(magnitudes.of_taps, resize._taps)),
            ):
                unsigned = self._evaluate()
        sizes = [max(map(_largest, pair)) for pair in zip(signed, unsigned, strict=True)]
        if isinstance(operation, Normalization):  # whose terms have signs all the same
            first, *others = (max(size, 1) / math.sqrt(operation.epsilon or 1) for size in sizes)
            return [first, *(max(size, 1) for size in others)]
        return sizes

    def _find(self, roundings):
        operation = self._operation
        error = roundings * float(np.finfo(operation.compute_type).eps)
        if operation.compute_type == np.float64 and isinstance(operation, Reduction):
            error *= _UNBLOCKED
        nudged = [self._nudged(signs, error) for signs in _NUDGES if operation.post_ops]
        for i, (spec, wanted) in enumerate(
            zip(operation.outputs.values(), self._wanted, strict=True)
        ):
            wanted, is_open = np.asarray(wanted), np.zeros(spec.shape, bool)
            if wanted.dtype.kind != "f":
                yield wanted, wanted, is_open
                continue
            is_open |= self._magnitudes[i] > np.finfo(operation.compute_type).max / _HEADROOM
            slack = error * np.maximum(abs(wanted), self._magnitudes[i])
            for other in (results[i] for results in nudged):
                is_same = (other == wanted) | np.isnan(other) & np.isnan(wanted)
                is_open |= ~is_same & ~np.isfinite(other - wanted)
                slack = np.fmax(slack, 4 * abs(other - wanted))
            slack = np.where(np.isfinite(wanted), slack, 0)
            yield self._stored(wanted - slack, spec), self._stored(wanted + slack, spec), is_open

    def _stored(self, numbers, spec):
        return comparable(reference.encode(numbers, spec, self._operation.rounding))

    def _nudged(self, signs, error):
        """The results if each post-op's input is off by the error, in a kernel's range."""
        chain, compute_type = post_ops._chain, self._operation.compute_type
        first, pass_back = self._before_post_ops, post_ops._passed_back

        def off(function, sign):
            def call(x, *parameters):
                x = np.where(np.isfinite(x), x + sign * error * np.maximum(abs(x), first), x)
                x = x.astype(compute_type).astype(x.dtype) if not sign else x
                y = np.asarray(function(x, *parameters))
                return _within_range(y, compute_type) if y.dtype.kind == "f" else y

            return call

        def nudged_chain(*arguments):
            return [
                (type(parts)(*(off(part, sign) for part in parts)), parameters)
                for (parts, parameters), sign in zip(chain(*arguments), cycle(signs))
            ]

        def passed_back(definition, dy, x, *parameters):
            """An overflow on the way back leaves open whatever it reaches."""
            dx = pass_back(definition, dy, x, *parameters)
            overflows = np.isfinite(dy) & np.isfinite(x) & np.isinf(dx.astype(compute_type))
            return np.where(overflows, np.nan, dx)

        with mock.patch.multiple(post_ops, _chain=nudged_chain, _passed_back=passed_back):
            return self._evaluate()


def _within_range(array, dtype):
    """Overflows and underflows where the type does, and keeps its precision elsewhere."""
    narrow = array.astype(dtype)
    return np.where(np.isinf(narrow) | (narrow == 0), narrow, array)


def _largest(array):
    magnitudes = np.abs(np.asarray(array, np.float64))
    return float(magnitudes[np.isfinite(magnitudes)].max(initial=0))
