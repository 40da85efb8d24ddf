"""Streams of inputs in which no shape comes twice, and the process that a runtime runs one in.

Nothing here imports a runtime until it is asked to, so that the import can be timed.
"""

from __future__ import annotations

import importlib
import itertools
import random
import re
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from benchmarks.harness import Array, Case
from benchmarks.peers import onnxruntime

Shape: TypeAlias = tuple[int, ...]
Feed: TypeAlias = dict[str, Array]
Run: TypeAlias = Callable[[Feed], Sequence[Array]]

LAYERS, HEADS, HEAD_SIZE, VOCABULARY = 6, 8, 64, 16_384  # the decoder's
_SAMPLES = 2000  # about so many values of each run's first output are checked


def cache_names(prefix: str) -> list[str]:
    return [f"{prefix}.{i}.{part}" for i in range(LAYERS) for part in ("key", "value")]


def shuffled(*sizes: Sequence[int]) -> tuple[Shape, ...]:
    """Up to a thousand of the shapes with these sizes along each axis, in a fixed random order."""
    shapes = list(itertools.product(*sizes))
    return tuple(random.Random(0).sample(shapes, min(len(shapes), 1000)))


def images(shape: Shape, outputs: Sequence[Array]) -> Feed:
    return {"image": np.random.default_rng(shape).standard_normal(shape, np.float32)}


def sentences(shape: Shape, outputs: Sequence[Array]) -> Feed:
    return {**_tokens(shape, shape[1]), "token_type_ids": np.zeros(shape, np.int64)}


def next_tokens(shape: Shape, outputs: Sequence[Array]) -> Feed:
    """What takes a decoder to a batch and total length, from the cache that its last run gave."""
    (batch, total), names = shape, cache_names("past_key_values")
    cache = outputs[1:] or [np.zeros((batch, HEADS, 0, HEAD_SIZE), np.float32)] * len(names)
    return _tokens((batch, total - cache[0].shape[2]), total) | dict(zip(names, cache, strict=True))


def _tokens(shape: Shape, total: int) -> Feed:
    tokens = np.random.default_rng(total).integers(1000, VOCABULARY, shape)
    return {"input_ids": tokens, "attention_mask": np.ones((shape[0], total), np.int64)}


@dataclass(frozen=True, kw_only=True)
class Stream(Case):
    path: Path
    shapes: Sequence[Shape]
    feed: Callable[[Shape, Sequence[Array]], Feed]  # from a shape and the last run's outputs


def open_tilewright(path: Path) -> Run:
    model = importlib.import_module("tilewright").load_model(path)
    return lambda feed: list(model.run(feed).values())


def open_onnxruntime(path: Path, is_optimized: bool = True) -> Run:
    session = onnxruntime.session(path, is_optimized)
    return lambda feed: list(session.run(None, feed))


class Turn(NamedTuple):
    seconds: float  # of all its runs; the first turn's include importing and loading
    samples: list[Array]  # of each run
    peak_bytes: int  # the process's resident memory at its highest so far


class _Runner:
    def __init__(self, load: Callable[[Path], Run], stream: Stream) -> None:
        self._load, self._stream, self._shapes = load, stream, iter(stream.shapes)
        self._run: Run | None = None
        self._outputs: Sequence[Array] = ()

    def turn(self, runs: int) -> Turn:
        seconds, samples = 0.0, []
        for shape in itertools.islice(self._shapes, runs):
            feed, start = self._stream.feed(shape, self._outputs), time.perf_counter()
            self._run = self._run or self._load(self._stream.path)
            self._outputs = self._run(feed)
            seconds += time.perf_counter() - start
            first = self._outputs[0]
            samples.append(first.flat[:: first.size // _SAMPLES | 1])
        return Turn(seconds, samples, _peak_bytes())


_runner: _Runner


def begin(load: Callable[[Path], Run], stream: Stream, runs: int) -> Turn:
    """Load the model in this process, and run the stream's first shapes."""
    global _runner
    _runner = _Runner(load, stream)
    return _runner.turn(runs)


def take_turn(runs: int) -> Turn:
    return _runner.turn(runs)


def _peak_bytes() -> int:
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage would count the peak of the process that started this one.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
