"""Layers that draw random numbers, and the generators of a run."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

import numpy as np

from tilewright.errors import ArgumentError, DTypeError, ShapeError
from tilewright.graph.layers.base import Glue
from tilewright.operations.elements import FLOAT32, FLOAT64, as_dtype, is_float
from tilewright.operations.intake import Array
from tilewright.operations.parameters import integer
from tilewright.operations.specs import TensorSpec


class Draws:
    """The generators of one run. Within its `with` block, layers on this thread draw from them.

    Each layer has its own, so that what it draws does not depend on which others run.
    """

    def __init__(self, seed: int | None = None, run: int = 0) -> None:
        self._seed, self._run = seed, run
        self._generators: dict[_Sampler, np.random.Generator] = {}

    def __enter__(self) -> None:
        self._token = _CURRENT.set(self)

    def __exit__(self, *error: object) -> None:
        _CURRENT.reset(self._token)

    def generator(self, layer: _Sampler) -> np.random.Generator:
        if layer not in self._generators:
            self._generators[layer] = np.random.default_rng(self._sequence(layer))
        return self._generators[layer]

    def _sequence(self, layer: _Sampler) -> np.random.SeedSequence:
        if self._seed is not None:
            return np.random.SeedSequence(self._seed, spawn_key=[layer.stream])
        if layer.seed is not None:
            bits = int(np.float64(layer.seed).view(np.uint64))
            return np.random.SeedSequence(bits, spawn_key=[self._run, 0])
        return np.random.SeedSequence()  # from the system, so that forked children differ


_CURRENT: ContextVar[Draws | None] = ContextVar("draws", default=None)


class _Sampler(Glue, is_saved=False, kw_only=True):
    """A result of type `dtype`, or else the input's. `stream` tells a model's samplers apart.

    With a `seed`, what it draws follows from that and from how often its model has run.
    """

    is_foldable = False

    dtype: str | None = None
    seed: float | None = None
    stream: int = 0

    def result(self, x: TensorSpec) -> TensorSpec:
        return TensorSpec(x.shape, as_dtype("dtype", self.dtype) if self.dtype else x.dtype)

    def _generator(self) -> np.random.Generator:
        return (_CURRENT.get() or Draws()).generator(self)


class _RealSampler(_Sampler, is_saved=False, kw_only=True):
    ignores_values_of = (0,)

    def result(self, x: TensorSpec) -> TensorSpec:
        if not is_float((spec := super().result(x)).dtype):
            raise DTypeError(f"it draws real numbers, which {spec.dtype} cannot hold")
        return spec


class RandomNormal(_RealSampler, kw_only=True):
    """Normally distributed numbers in the shape of x."""

    mean: float = 0.0
    scale: float = 1.0

    def compute(self, x: Array, *, out: Array) -> None:
        dtype: Any = FLOAT64 if out.dtype == FLOAT64 else FLOAT32
        out[...] = self._generator().standard_normal(out.shape, dtype) * self.scale + self.mean


class RandomUniform(_RealSampler, kw_only=True):
    """Numbers from `low` up to but not including `high`, in the shape of x."""

    low: float = 0.0
    high: float = 1.0

    def compute(self, x: Array, *, out: Array) -> None:
        out[...] = self._generator().random(out.shape) * (self.high - self.low) + self.low
        low, high = np.array([self.low, self.high], out.dtype)
        np.copyto(out, np.nextafter(high, low), where=out == high)  # rounding may reach it


class Bernoulli(_Sampler, kw_only=True):
    """1 with each probability in x, and otherwise 0."""

    def compute(self, x: Array, *, out: Array) -> None:
        out[...] = self._generator().random(out.shape) < x.astype(np.float64)


class Multinomial(_Sampler, kw_only=True):
    """`samples` column numbers for each row of x, which holds unnormalised log-probabilities."""

    samples: int = 1

    def result(self, x: TensorSpec) -> TensorSpec:
        if x.ndim != 2 or not x.shape[1]:
            raise ShapeError(f"x must be a matrix with a column for each class, got {x.shape}")
        samples = integer("the number of samples", self.samples, least=0)
        return TensorSpec((x.shape[0], samples), self.dtype or "int32")

    def compute(self, x: Array, *, out: Array) -> None:
        logits = x.astype(np.float64)
        largest = logits.max(axis=1, keepdims=True)
        if (faults := largest[~np.isfinite(largest)]).size:
            raise ArgumentError(f"a row's largest log-probability is {faults[0]}")
        edges = np.exp(logits - largest).cumsum(axis=1)
        for row, own, draws in zip(out, edges, self._generator().random(out.shape), strict=True):
            row[...] = np.searchsorted(own / own[-1], draws, side="right")
