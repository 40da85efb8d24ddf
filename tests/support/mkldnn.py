"""Runs the MKL-DNN interface on arrays with logical axes, and makes seeded random problems."""

import itertools
import re
from dataclasses import dataclass

import numpy as np

import tilewright.compat.mkldnn as dnn
from tests.support.pooling import pick
from tests.support.types import dtype_named
from tilewright.compat.mkldnn import memory

CPU = dnn.engine(dnn.engine.cpu, 0)
TYPES = {
    "f32": "float32",
    "bf16": "bfloat16",
    "f16": "float16",
    "s32": "int32",
    "s16": "int16",
    "s8": "int8",
    "u8": "uint8",
}
DATA_FORMATS = {
    1: ["any", "ncw", "nwc", "nCw8c"],
    2: ["any", "any", "nchw", "nhwc", "chwn", "nChw8c"],
    3: ["any", "ncdhw", "ndhwc", "nCdhw16c"],
}
_WEIGHTS_FORMATS = {
    1: (["any", "oiw", "wio", "OIw8i8o"], ["any", "goiw", "gOwi8o"]),
    2: (["any", "oihw", "hwio", "ihwo", "OIhw4i16o4i"], ["any", "goihw", "giohw", "Goihw8g"]),
    3: (["any", "oidhw", "dhwio"], ["any", "goidhw"]),
}


def md(dims, data_type="f32", format="any"):
    return memory.desc(dims, data_type, format)


def mpd(dims, data_type="f32", format="nchw"):
    return memory.primitive_desc(md(dims, data_type, format), CPU)


def forward_pd(kind, *problem, mode="forward_training", attr=None):
    return kind.primitive_desc(kind.desc(mode, *problem), attr, CPU)


def backward_pd(kind, hint, *problem):
    return kind.primitive_desc(kind.desc(*problem), CPU, hint)


def offsets(desc):
    """Where each element lies, counted in elements, by the digits that the format's name lists."""
    digits = re.findall(r"(\d*)([a-zA-Z])", desc.format.name)
    axes = sorted({letter.lower() for _, letter in digits}, key="gnoicdhwx".index)
    rest = dict(zip(axes, np.indices(desc.dims), strict=True))
    sizes, found, step = dict(zip(axes, desc.dims, strict=True)), 0, 1
    for number, letter in reversed(digits):
        axis = letter.lower()
        base = int(number or max(sizes[axis], 1))
        rest[axis], digit = np.divmod(rest[axis], base)
        found, step, sizes[axis] = found + digit * step, step * base, -(-sizes[axis] // base)
    return found


def holding(pd, array=None):
    """A memory in a buffer of ours. Without an array it holds NaN, or the type's largest value."""
    dtype = dtype_named(TYPES[pd.desc().data_type.name])
    flat = np.zeros(pd.get_size() // dtype.itemsize, dtype)
    if array is None:
        flat[...] = np.iinfo(dtype).max if dtype.kind in "iu" else np.nan
    else:
        flat[offsets(pd.desc())] = array
    return memory(pd, flat)


def values_of(held):
    """As float64, with logical axes."""
    flat = held.get_data_handle().reshape(-1)
    return flat[offsets(held.get_primitive_desc().desc())].astype(np.float64)


def each_pd(pd, what):
    """The descriptors of all the inputs or outputs."""
    found = []
    while True:
        try:
            found.append(pd.query_mpd(what, len(found)))
        except dnn.error as error:
            assert error.status == dnn.status.not_required
            return found


def run(kind, pd, *arrays, old=None):
    """The outputs' values. `old` is what the first holds at the start."""
    inputs = [holding(*pair) for pair in zip(each_pd(pd, "input_pd"), arrays, strict=True)]
    first, *others = each_pd(pd, "output_pd")
    outputs = [holding(first, old), *map(holding, others)]
    submit(kind(pd, *inputs, *outputs))
    return [values_of(output) for output in outputs]


def submit(*primitives):
    assert dnn.stream(dnn.stream.kind.eager).submit(primitives).wait()


def sampled(pd, number, every=10):
    """Most problems take the last plan, which is the definition and compiles nothing."""
    while number % every and pd.next_impl():
        pass
    return pd


def attributes(mask=0, scales=(1,), entries=(), mode="round_nearest"):
    """An entry is (scale,) for a sum, or (scale, algorithm, alpha, beta)."""
    attr, ops = dnn.primitive_attr(), dnn.post_ops()
    for entry in entries:
        ops.append_sum(*entry) if len(entry) == 1 else ops.append_eltwise(*entry)
    attr.set_output_scales(mask, scales)
    attr.set_post_ops(ops)
    attr.set_int_output_round_mode(mode)
    return attr


@dataclass
class Convolution:
    src: tuple
    weights: tuple
    dst: tuple
    strides: tuple = (1, 1)
    dilates: tuple = (0, 0)
    padding_l: tuple = (1, 1)
    padding_r: tuple = (1, 1)
    formats: tuple = ("any", "any", "any")
    algorithm: str = "convolution_direct"

    @classmethod
    def random(cls, rng, ranks=(1, 2, 2, 2, 3), is_plain=False):
        rank, groups = pick(rng, *ranks), pick(rng, None, None, 1, 2, 3)
        taps, strides, dilates = (rng.integers(*r, rank) for r in ((1, 4), (1, 4), (0, 2)))
        spans = (taps - 1) * (dilates + 1) + 1
        left, right = rng.integers(0, spans), rng.integers(1 - strides, spans)
        sizes = np.maximum(spans - left - right, 1) + rng.integers(0, 6, rank)
        outputs = (sizes + left + right - spans) // strides + 1
        batch, depth, filters = pick(rng, 1, 2), pick(rng, 1, 3, 8), pick(rng, 1, 5, 16)
        choices = DATA_FORMATS[rank], _WEIGHTS_FORMATS[rank][bool(groups)], DATA_FORMATS[rank]
        return cls(
            (batch, depth * (groups or 1), *sizes.tolist()),
            (*([groups] if groups else []), filters, depth, *taps.tolist()),
            (batch, filters * (groups or 1), *outputs.tolist()),
            *(tuple(row.tolist()) for row in (strides, dilates, left, right)),
            formats=tuple("any" if is_plain else pick(rng, *names) for names in choices),
        )

    @property
    def window(self):
        return self.strides, self.dilates, self.padding_l, self.padding_r

    def forward(self, types=("f32",) * 3, bias=None, attr=None, mode="forward_training"):
        tensors = self._tensors(types, bias)
        desc = dnn.convolution_forward.desc(mode, self.algorithm, *tensors, *self.window, dnn.zero)
        return dnn.convolution_forward.primitive_desc(desc, attr, CPU)

    def backward(self, kind, types=("f32",) * 3, bias=None, attr=None, hint=None):
        desc = kind.desc(self.algorithm, *self._tensors(types, bias), *self.window, dnn.zero)
        return kind.primitive_desc(desc, attr, CPU, hint)

    def _tensors(self, types, bias):
        src, weights, dst = map(md, (self.src, self.weights, self.dst), types, self.formats)
        return src, weights, *([md(self.dst[1:2], bias)] if bias else []), dst


def by_definition(problem, x, w, dy):
    """y, dx and dw, a tap at a time."""
    shape = w.shape
    w = w if w.ndim > x.ndim else w[None]
    x, dy = (a.reshape(len(a), len(w), -1, *a.shape[2:]) for a in (x, dy))
    y, dx, dw = (np.zeros(a.shape) for a in (dy, x, w))
    for output, tap in itertools.product(np.ndindex(dy.shape[3:]), np.ndindex(w.shape[3:])):
        at = np.multiply(output, problem.strides) - problem.padding_l
        at += np.multiply(tap, np.add(problem.dilates, 1))
        if (at >= 0).all() and (at < x.shape[3:]).all():
            o, i, j = (..., *output), (..., *at), (..., *tap)
            y[o] += np.einsum("ngi,goi->ngo", x[i], w[j])
            dx[i] += np.einsum("ngo,goi->ngi", dy[o], w[j])
            dw[j] += np.einsum("ngo,ngi->goi", dy[o], x[i])
    return y.reshape(problem.dst), dx.reshape(problem.src), dw.reshape(shape)


@dataclass
class Pooling:
    algorithm: str
    src: tuple
    dst: tuple
    strides: tuple
    kernel: tuple
    padding_l: tuple
    padding_r: tuple
    formats: tuple = ("any", "any")

    @classmethod
    def random(cls, rng, algorithm, is_plain=False):
        kernel = rng.integers(1, 5, rank := pick(rng, 1, 2, 2, 3))
        strides, (left, right) = rng.integers(1, 4, rank), rng.integers(0, kernel, (2, rank))
        sizes, outer = kernel + rng.integers(0, 7, rank), (2, pick(rng, 1, 3, 16))
        outputs = (sizes + left + right - kernel) // strides + 1
        window = (tuple(row.tolist()) for row in (strides, kernel, left, right))
        formats = tuple("any" if is_plain else pick(rng, *DATA_FORMATS[rank]) for _ in "xy")
        dims = (*outer, *sizes.tolist()), (*outer, *outputs.tolist())
        return cls(algorithm, *dims, *window, formats)

    def forward(self, data_type="f32", mode="forward_training"):
        desc = dnn.pooling_forward.desc(mode, *self._arguments(data_type))
        return dnn.pooling_forward.primitive_desc(desc, CPU)

    def backward(self, hint, data_type="f32"):
        desc = dnn.pooling_backward.desc(*self._arguments(data_type))
        return dnn.pooling_backward.primitive_desc(desc, CPU, hint)

    def _arguments(self, data_type):
        tensors = map(md, (self.src, self.dst), [data_type] * 2, self.formats)
        window = self.strides, self.kernel, self.padding_l, self.padding_r
        return self.algorithm, *tensors, *window, dnn.padding_kind.zero
