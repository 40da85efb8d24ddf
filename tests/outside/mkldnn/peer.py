"""The same problems in oneDNN 3. These run in its process, on arrays with logical axes."""

import ctypes as c
import os
import re
from pathlib import Path

import numpy as np

from benchmarks.peers import onednn
from benchmarks.peers.onednn import Argument as Arg

_DIRECT, _BACKWARD_DATA, _F32 = 1, 160, 3
_POOLINGS = {
    "pooling_max": 511,
    "pooling_avg_include_padding": 767,
    "pooling_avg_exclude_padding": 1023,
}
_FUNCTIONS = {"relu": 32, "tanh": 33, "elu": 34, "square": 35, "abs": 36, "sqrt": 37, "linear": 38}
_FUNCTIONS |= {"soft_relu": 39, "logistic": 41, "exp": 42, "gelu": 43, "bounded_relu": 46}


def convolution(dims, window, x, w, bias, dy):
    """y, dx, dw and dbias."""
    src, weights, dst = map(onednn.any_layout, dims)
    row, window = onednn.layout_of(bias), list(map(onednn.dims, window))
    hint = onednn.plan(
        "convolution_forward", onednn.TRAINING, _DIRECT, src, weights, row, dst, *window
    )
    for_data = onednn.plan("convolution_backward_data", _DIRECT, src, weights, dst, *window, hint)
    for_weights = onednn.plan(
        "convolution_backward_weights", _DIRECT, src, weights, row, dst, *window, hint
    )
    inputs = {Arg.SRC: x, Arg.WEIGHTS: w, Arg.BIAS: bias, Arg.DIFF_DST: dy}
    return [
        *_results(hint, inputs, {Arg.DST: dy.shape}),
        *_results(for_data, inputs, {Arg.DIFF_SRC: x.shape}),
        *_results(for_weights, inputs, {Arg.DIFF_WEIGHTS: w.shape, Arg.DIFF_BIAS: bias.shape}),
    ]


def fused_convolution(window, x, w, bias, old, scales, entries):
    """oneDNN 3 scales the weights, and so takes a bias that is scaled already."""
    inputs = {Arg.SRC: x, Arg.WEIGHTS: w, Arg.BIAS: np.float32(bias * scales), Arg.DST: old}
    is_quantized = x.dtype.kind != "f"
    mask = 3 if w.ndim > x.ndim else 1
    attributes = onednn.scaling({Arg.WEIGHTS: mask} if is_quantized else {})
    if is_quantized:
        inputs[Arg.WEIGHT_SCALES] = onednn.Memory(onednn.layout_of(scales), scales)
    else:
        inputs[Arg.WEIGHTS] = w * scales.reshape(w.shape[: -x.ndim + 1] + (1,) * (x.ndim - 1))
    onednn._call("primitive_attr_set_post_ops", attributes, _post_ops(entries))
    layouts = (
        onednn.any_layout(inputs[name].shape, inputs[name].dtype.name)
        for name in (Arg.SRC, Arg.WEIGHTS, Arg.BIAS, Arg.DST)
    )
    fields = onednn.INFERENCE, _DIRECT, *layouts, *map(onednn.dims, window)
    plan = onednn.plan("convolution_forward", *fields, attributes=attributes)
    return _results(plan, inputs, {Arg.DST: old.shape})[0]


def pooling(algorithm, window, x, dy):
    """y, and for floats dx."""
    strides, kernel, left, right = map(onednn.dims, window)
    layouts = onednn.layout_of(x), onednn.layout_of(dy)
    fields = _POOLINGS[algorithm], *layouts, strides, kernel, onednn.dims([]), left, right
    if x.dtype.kind != "f":
        plan = onednn.plan("pooling_forward", onednn.INFERENCE, *fields)
        return _results(plan, {Arg.SRC: x}, {Arg.DST: dy.shape})
    hint = onednn.plan("pooling_forward", onednn.TRAINING, *fields)
    plan = onednn.plan("pooling_backward", *fields, hint)
    inputs = {Arg.SRC: x, Arg.DIFF_DST: dy}
    return _both_passes(hint, plan, inputs, {Arg.DST: dy.shape}, {Arg.DIFF_SRC: x.shape})


def normalization(flags, epsilon, x, dy, mean, variance, weights):
    """y, mean, variance, dx, dscale and dshift, where the flags are MKL-DNN 0.x's."""
    flags = flags & 1 | (flags & 2) * 3 | (flags & 4) * 2
    layout = onednn.layout_of(x)
    fields = layout, layout, c.c_float(epsilon), flags
    hint = onednn.plan("batch_normalization_forward", onednn.TRAINING, *fields)
    mode = onednn.BACKWARD if flags & 2 else _BACKWARD_DATA
    plan = onednn.plan("batch_normalization_backward", mode, layout, *fields, hint)
    inputs = {Arg.SRC: x, Arg.DIFF_DST: dy, Arg.MEAN: mean, Arg.VARIANCE: variance}
    inputs |= {Arg.SCALE: weights[0], Arg.SHIFT: weights[1]}
    forward = {Arg.DST: x.shape, Arg.MEAN: mean.shape, Arg.VARIANCE: mean.shape}
    sums = dict.fromkeys([Arg.DIFF_SCALE, Arg.DIFF_SHIFT] if flags & 2 else [], mean.shape)
    return _both_passes(hint, plan, inputs, forward, {Arg.DIFF_SRC: x.shape, **sums})


def eltwise(algorithm, alpha, beta, x, dy):
    (kind, *numbers), layout = _function(algorithm, alpha, beta), onednn.layout_of(x)
    hint = onednn.plan("eltwise_forward", onednn.TRAINING, kind, layout, layout, *numbers)
    plan = onednn.plan("eltwise_backward", kind, layout, layout, layout, *numbers, hint)
    inputs = {Arg.SRC: x, Arg.DIFF_DST: dy}
    return _both_passes(hint, plan, inputs, {Arg.DST: x.shape}, {Arg.DIFF_SRC: x.shape})


def eltwise_inference(algorithm, alpha, beta, x):
    (kind, *numbers), layout = _function(algorithm, alpha, beta), onednn.layout_of(x)
    plan = onednn.plan("eltwise_forward", onednn.INFERENCE, kind, layout, layout, *numbers)
    return _results(plan, {Arg.SRC: x}, {Arg.DST: x.shape})[0]


def converted(x, dtype):
    result = np.empty(x.shape, dtype)
    source, target = (onednn.Memory(onednn.layout_of(array), array) for array in (x, result))
    source.copy_to(target)
    return result


def in_formats(arrays):
    """The flat buffer of each array, by the name of its format, if oneDNN 3 still has that."""
    header = Path(os.environ.get("ONEDNN_ROOT", "/usr"), "include/oneapi/dnnl/dnnl_types.h")
    aliases = dict(re.findall(r"dnnl_(\w+) = dnnl_(\w+),", header.read_text(encoding="utf-8")))
    spelling = onednn._library().dnnl_fmt_tag2str
    spelling.restype = c.c_char_p
    tags, found = {}, {}
    while "format_tag_last" not in tags:
        tags[spelling(len(tags)).decode()] = len(tags)
    for name in arrays.keys() & aliases.keys():
        array = arrays[name]
        fields = array.ndim, onednn.dims(array.shape), _F32, tags[aliases[name]]
        target = onednn.Memory(onednn._create("memory_desc", "{}_create_with_tag", *fields))
        onednn.Memory(onednn.layout_of(array), array).copy_to(target)
        found[name] = target._array.copy()
    return found


def _function(algorithm, alpha, beta):
    name = algorithm.removeprefix("eltwise_")
    numbers = {"soft_relu": (1, 0), "bounded_relu": (0, alpha)}.get(name, (alpha, beta))
    return _FUNCTIONS[name], *map(c.c_float, numbers)


def _post_ops(entries):
    ops = onednn._create("post_ops", "{}_create")
    for scale, *function in entries:
        if function:
            onednn._call("post_ops_append_eltwise", ops, *_function(*function))
            onednn._call("post_ops_append_eltwise", ops, *_function("linear", scale, 0))
        else:
            onednn._call("post_ops_append_sum", ops, c.c_float(scale), 0, 0)
    return ops


def _results(plan, inputs, shapes):
    primitive = onednn.Primitive(plan, inputs)
    primitive()
    return [primitive.read(*pair) for pair in shapes.items()]


def _both_passes(hint, plan, inputs, forward_shapes, backward_shapes):
    forward = onednn.Primitive(hint, inputs)
    forward()
    shared = forward.memory.keys() & {Arg.WORKSPACE, Arg.MEAN, Arg.VARIANCE}
    kept = {name: forward.memory[name] for name in shared}
    results = [forward.read(*pair) for pair in forward_shapes.items()]
    return results + _results(plan, inputs | kept, backward_shapes)
