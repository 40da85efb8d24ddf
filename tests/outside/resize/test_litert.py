"""Resizing under the "tflite" convention, against LiteRT."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import any_values
from tests.support.outside import require_module
from tests.support.pooling import pick
from tests.support.resizing import assert_agrees, random_sizes, sampled_result

flatbuffers = require_module("flatbuffers")
litert = require_module("ai_edge_litert.interpreter")
schema = require_module("ai_edge_litert.schema_py_generated")

PROBLEMS = 100
OPERATORS = {
    "nearest": ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighborOptions"),
    "linear": ("RESIZE_BILINEAR", "ResizeBilinearOptions"),
}


def table(kind, **fields):
    made = getattr(schema, f"{kind}T")()
    vars(made).update(fields)
    return made


def run_resize(x, size, mode, coordinates, resolver):
    name, options = OPERATORS[mode]
    code, element = (
        getattr(schema.BuiltinOperator, name),
        getattr(schema.TensorType, x.dtype.name.upper()),
    )
    steps = table("QuantizationParameters", scale=[0.5], zeroPoint=[0])
    data = {"type": element, "quantization": None if x.dtype.kind == "f" else steps}
    tensors = [
        table("Tensor", shape=x.shape, **data),
        table("Tensor", shape=[2], type=schema.TensorType.INT32, buffer=1),
        table("Tensor", shape=[len(x), *size, x.shape[3]], **data),
    ]
    flags = {
        "alignCorners": coordinates == "align_corners",
        "halfPixelCenters": coordinates == "half_pixel",
    }
    operator = table(
        "Operator",
        inputs=[0, 1],
        outputs=[2],
        builtinOptionsType=getattr(schema.BuiltinOptions, options),
        builtinOptions=table(options, **flags),
    )
    model = table(
        "Model",
        version=3,
        operatorCodes=[
            table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code, version=3)
        ],
        subgraphs=[
            table("SubGraph", tensors=tensors, inputs=[0], outputs=[2], operators=[operator])
        ],
        buffers=[table("Buffer"), table("Buffer", data=np.int32(size).view(np.uint8))],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    interpreter = litert.Interpreter(
        model_content=bytes(builder.Output()),
        experimental_op_resolver_type=getattr(litert.OpResolverType, resolver),
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, x)
    interpreter.invoke()
    return interpreter.get_tensor(2)


@pytest.mark.parametrize("resolver", ["AUTO", "BUILTIN_REF"])
@pytest.mark.parametrize("dtype", ["float32", "uint8", "int8"])
@pytest.mark.parametrize("mode", OPERATORS)
def test_random_options(mode, dtype, resolver, rng):
    for number in range(PROBLEMS):
        before, after = random_sizes(rng, 2, 70)
        x = any_values(rng, tw.TensorSpec((1, *before, pick(rng, 1, 3, 16)), dtype))
        coordinates = pick(rng, None, "half_pixel", "align_corners")
        if (mode, dtype, resolver) == ("linear", "int8", "BUILTIN_REF"):
            # This kernel's step has 10 bits of fraction, which must hold it, or its places drift.
            after = (2 ** rng.integers(1, 7, 2) + (coordinates == "align_corners")).tolist()
        keywords = {"mode": mode, "coordinates": coordinates, "layout": "nhwc"}

        operation = tw.Resize(x, after, convention="tflite", **keywords)

        expected = run_resize(x, after, mode, coordinates, resolver)
        assert_agrees(sampled_result(number, operation, x, 25), expected, operation)
