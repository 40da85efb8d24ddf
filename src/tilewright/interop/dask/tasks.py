"""A layer of a Dask graph in which each task reads any box of each of several arrays.

This is `map_overlap` for halos that differ from block to block, as they do under a stride, and
that may span many chunks. As there, a halo is cut out where its chunk lives, so little travels.
"""

from __future__ import annotations

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice, product
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.typing import Key

from tilewright.interop.dask.boxes import Box, Grid, shape_of, slices_in
from tilewright.operations.elements import DType
from tilewright.operations.intake import Array
from tilewright.operations.quantization import Quantization, Quantized, bare, with_scale


class Block(NamedTuple):
    """One task: the boxes that it reads, and the keywords of its call."""

    reads: Mapping[str, Box]  # by the name of an array; any other array is read whole
    keywords: Mapping[str, Any]


class Result(NamedTuple):
    """An array whose blocks, in C order, come one from each task."""

    grid: Grid
    dtype: DType


def map_boxes(
    label: str,
    function: Callable[..., Sequence[Array]],
    tensors: Mapping[str, Any],
    blocks: Iterable[Block],
    results: Sequence[Result],
) -> list[Any]:
    """Each task gives `function(boxes of the tensors by name, **keywords)`, an array per result."""
    blocks, sources = list(blocks), {name: _Source(tensor) for name, tensor in tensors.items()}
    identities = [(name, s.array.name, s.quantization) for name, s in sources.items()]
    token = tokenize(function, identities, repr(blocks), repr(results))
    layer: dict[Key, Any] = {}
    tasks = []
    for reads, keywords in blocks:
        gathers, keys = {}, []
        for name, source in sources.items():
            gathers[name], pieces = source.read(reads.get(name), layer, f"{label}-halo-{token}")
            keys += pieces
        tasks.append((partial(_run, partial(function, **keywords), gathers), *keys))

    name, dependencies = f"{label}-{token}", [source.array for source in sources.values()]
    if len(results) == 1:
        layer |= zip(_keys(name, results[0]), ((_only, task) for task in tasks), strict=True)
        graph = HighLevelGraph.from_collections(name, layer, dependencies)
        return [_array(graph, name, results[0])]
    layer |= {(name, number): task for number, task in enumerate(tasks)}
    shared, arrays = HighLevelGraph.from_collections(name, layer, dependencies), []
    for position, result in enumerate(results):
        own = f"{label}-result{position}-{token}"
        picks: dict[Key, Any] = {
            key: (operator.getitem, (name, number), position)
            for number, key in enumerate(_keys(own, result))
        }
        graph = HighLevelGraph({**shared.layers, own: picks}, {**shared.dependencies, own: {name}})
        arrays.append(_array(graph, own, result))
    return arrays


def quantization_in(box: Box, whole: Quantization | None) -> Quantization | None:
    if whole is None or whole.axis is None:
        return whole
    part = slice(box[whole.axis].start, box[whole.axis].stop)
    return replace(whole, scales=whole.scales[part], zero_points=whole.zero_points[part])


class _Gather(NamedTuple):
    """Joins the pieces of a box."""

    box: Box
    pieces: list[Box]
    quantization: Quantization | None

    def __call__(self, arrays: list[Array]) -> Any:
        joined = max(arrays, key=np.size)  # whose memory order is kept
        if len(arrays) > 1:
            joined = np.empty_like(joined, shape=shape_of(self.box), subok=False)
            for piece, array in zip(self.pieces, arrays, strict=True):
                joined[slices_in(piece, self.box)] = array
        return with_scale(joined, self.quantization)


class _Source:
    def __init__(self, tensor: Any) -> None:
        self.array = bare(tensor)
        self.quantization = tensor._quantization if isinstance(tensor, Quantized) else None
        self._edges = [[0, *accumulate(sizes)] for sizes in self.array.chunks]

    def read(self, box: Box | None, layer: dict[Key, Any], name: str) -> tuple[_Gather, list[Key]]:
        """The keys of the box's pieces. Those that are less than a chunk are added to the layer."""
        box = tuple(map(range, self.array.shape)) if box is None else box
        pieces, keys = [], list[Key]()
        for overlaps in product(*map(_overlaps, box, self._edges)):
            numbers, chunk, piece = zip(*overlaps, strict=True) if overlaps else ((), (), ())
            key = (self.array.name, *numbers)
            if shape_of(piece) != shape_of(chunk):
                task = (partial(_cut_out, slices_in(piece, chunk)), key)
                layer[key := (name, len(layer))] = task
            pieces.append(piece)
            keys.append(key)
        return _Gather(box, pieces, quantization_in(box, self.quantization)), keys


def _overlaps(part: range, edges: list[int]) -> list[tuple[int, range, range]]:
    """Each chunk that the part touches along one axis: its number, its extent and the overlap."""
    if not part:
        return [(0, range(edges[1]), range(0))]
    numbers = range(bisect_right(edges, part.start) - 1, bisect_left(edges, part.stop))
    chunks = {number: range(edges[number], edges[number + 1]) for number in numbers}
    return [
        (number, chunk, range(max(chunk.start, part.start), min(chunk.stop, part.stop)))
        for number, chunk in chunks.items()
    ]


def _cut_out(where: tuple[slice, ...], chunk: Array) -> Array:
    """A piece of a chunk. A small one is copied, or it would keep the whole chunk in memory."""
    piece = chunk[where]
    return piece.copy(order="K") if 2 * piece.size <= chunk.size else piece


def _run(function: Callable[..., Any], gathers: Mapping[str, _Gather], *pieces: Array) -> Any:
    rest = iter(pieces)
    return function({n: join(list(islice(rest, len(join.pieces)))) for n, join in gathers.items()})


def _only(results: Sequence[Array]) -> Array:
    return results[0]


def _keys(name: str, result: Result) -> list[Key]:
    return list(product([name], *(range(len(cuts)) for cuts in result.grid)))


def _array(graph: HighLevelGraph, name: str, result: Result) -> Any:
    chunks = tuple(tuple(map(len, cuts)) for cuts in result.grid)
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), result.dtype))
