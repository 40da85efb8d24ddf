"""Quantises a model of floats with the quantiser of TensorFlow's converter, which LiteRT holds."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert._pywrap_tensorflow_lite_calibration_wrapper import CalibrationWrapper

from benchmarks.tflite.builder import packed


def quantized(data, samples, dtype):
    """A model of integers throughout, whose steps cover what these inputs give.

    In int8 each filter has a scale. In uint8 each tensor has one, as in older files.
    """
    data = _with_float32_weights(data)  # which must outlive the calibration
    calibration = CalibrationWrapper(data, [], [])
    calibration.Prepare()
    calibration.FeedTensor(list(samples))
    int8, int32 = np.dtype("int8").num, np.dtype("int32").num
    signed = calibration.QuantizeModel(int8, int8, False, int8, int32, False, False)
    return _unsigned(signed) if dtype == "uint8" else signed


def _with_float32_weights(data):
    model = schema.ModelT.InitFromPackedBuf(data)
    graph, kept = model.subgraphs[0], []
    for operator in graph.operators:
        code = model.operatorCodes[operator.opcodeIndex]
        if max(code.builtinCode, code.deprecatedBuiltinCode) != schema.BuiltinOperator.DEQUANTIZE:
            kept.append(operator)
            continue
        narrow, wide = graph.tensors[operator.inputs[0]], graph.tensors[operator.outputs[0]]
        wide.buffer = len(model.buffers)
        halves = model.buffers[narrow.buffer].data.view(np.float16)
        model.buffers.append(schema.BufferT(halves.astype(np.float32).view(np.uint8)))
    codes = sorted({operator.opcodeIndex for operator in kept})
    for operator in kept:
        operator.opcodeIndex = codes.index(operator.opcodeIndex)
    graph.operators, model.operatorCodes = kept, [model.operatorCodes[index] for index in codes]
    return packed(model)


def _unsigned(data):
    model = schema.ModelT.InitFromPackedBuf(data)
    for tensor in model.subgraphs[0].tensors:
        if (steps := tensor.quantization) and steps.scale is not None and len(steps.scale) > 1:
            _merge_scales(tensor, model.buffers[tensor.buffer])
        if tensor.type == schema.TensorType.INT8:
            tensor.type, steps.zeroPoint = schema.TensorType.UINT8, steps.zeroPoint + 128
            if (buffer := model.buffers[tensor.buffer]).data is not None:
                buffer.data = buffer.data ^ 128
    return packed(model)


def _merge_scales(tensor, buffer):
    """Requantise weights or a bias to the largest of their scales."""
    steps, dtype = (
        tensor.quantization,
        np.int8 if tensor.type == schema.TensorType.INT8 else np.int32,
    )
    shares = steps.scale / steps.scale.max()
    shares = shares.reshape(-1, *[1] * (len(tensor.shape) - 1 - steps.quantizedDimension))
    q = buffer.data.view(dtype).reshape(tensor.shape)
    buffer.data = np.rint(q * shares).astype(dtype).ravel().view(np.uint8)
    steps.scale, steps.zeroPoint = steps.scale.max(keepdims=True), steps.zeroPoint[:1]
    steps.quantizedDimension = 0
