"""Writes TFLite files through LiteRT's own schema, which shares no code with our reader."""

import re
from contextlib import contextmanager
from typing import NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import interpreter as litert
from ai_edge_litert import schema_py_generated as schema

# The operators whose options are not named after them.
_OPTIONS = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "SUM"), "Reducer"),
    **{f"REDUCE_{kind}": "Reducer" for kind in ("ALL", "ANY", "MAX", "MIN", "PROD")},
    "L2_NORMALIZATION": "L2Norm",
}
_TABLES = {name.lower(): name for name in vars(schema.BuiltinOptions)}
SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
NONE, RELU, RELU_N1_TO_1, RELU6, TANH = range(5)  # fused activations


class Element(NamedTuple):
    """A tensor's type and its quantisation, if any. Several scales lie along `axis`."""

    dtype: object = "float32"
    scale: object = None
    zero_point: object = 0
    axis: int = 0


FLOAT = Element()


def table(kind, **fields):
    """A table of the schema, from fields such as `stride_h`."""
    made = getattr(schema, f"{kind}T")()
    for name, value in fields.items():
        name = re.sub("_(.)", lambda match: match[1].upper(), name)
        getattr(made, name)  # so that a misspelt field raises
        setattr(made, name, value)
    return made


def _new_graph():
    return table("SubGraph", tensors=[], inputs=[], outputs=[], operators=[])


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def interpreter(data, resolver="AUTO", threads=1):
    """LiteRT, ready to run. "AUTO" has XNNPACK, and "BUILTIN_REF" the reference kernels."""
    kind = getattr(litert.OpResolverType, resolver)
    made = litert.Interpreter(
        model_content=data, experimental_op_resolver_type=kind, num_threads=threads
    )
    made.allocate_tensors()
    return made


class Builder:
    """A model under construction. Each method that makes a tensor returns its index."""

    def __init__(self):
        self.graph = _new_graph()
        self.model = table(
            "Model", version=3, operator_codes=[], subgraphs=[self.graph], buffers=[table("Buffer")]
        )

    def tensor(self, shape=(), element=FLOAT, name=None, **fields):
        dtype, scale, zero_point, axis = element
        if scale is not None:
            scales = np.ravel(scale).astype(np.float32)
            fields["quantization"] = table(
                "QuantizationParameters",
                scale=scales,
                zero_point=np.broadcast_to(zero_point, scales.shape).astype(np.int64),
                quantized_dimension=axis,
            )
        if None in shape:
            fields["shape_signature"] = [-1 if size is None else size for size in shape]
        index = len(self.graph.tensors)
        fields["name"] = f"t{index}" if name is None else name
        kind = getattr(schema.TensorType, np.dtype(dtype).name.upper())
        sizes = [1 if size is None else size for size in shape]
        self.graph.tensors.append(table("Tensor", shape=sizes, type=kind, **fields))
        return index

    def input(self, shape, element=FLOAT, name=None):
        """An input, whose sizes may be None."""
        self.graph.inputs.append(self.tensor(shape, element, name))
        return self.graph.inputs[-1]

    def constant(self, array, scale=None, zero_point=0, axis=0):
        """An array, or Python's integers as int32."""
        array = array if hasattr(array, "dtype") else np.array(array, np.int32)
        self.model.buffers.append(table("Buffer", data=np.frombuffer(array.tobytes(), np.uint8)))
        element = Element(array.dtype, scale, zero_point, axis)
        return self.tensor(array.shape, element, buffer=len(self.model.buffers) - 1)

    def add(self, kind, inputs, element=FLOAT, name=None, **options):
        """An operator such as "CONV_2D", or a custom one. -1 leaves an input out.

        A list of elements gives a list of results.
        """
        code = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        entry = table("OperatorCode", builtin_code=code, deprecated_builtin_code=min(code, 127))
        entry.version = 2 if kind == "BROADCAST_TO" else 1  # the oldest that LiteRT has
        entry.customCode = kind if code == schema.BuiltinOperator.CUSTOM else None
        is_several = isinstance(element, list)
        results = [self.tensor((), each, name) for each in (element if is_several else [element])]
        position = len(self.model.operatorCodes)
        operator = table("Operator", opcode_index=position, inputs=inputs, outputs=results)
        if options:
            named = _TABLES[f"{_OPTIONS.get(kind, kind)}options".replace("_", "").lower()]
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, named)
            operator.builtinOptions = table(named, **options)
        self.model.operatorCodes.append(entry)
        self.graph.operators.append(operator)
        return results if is_several else results[0]

    @contextmanager
    def subgraph(self, inputs):
        """Builds a subgraph of inputs (shape, element): yields its index, them and its outputs."""
        outer, self.graph = self.graph, _new_graph()
        self.model.subgraphs.append(self.graph)
        tensors = [self.input(*each) for each in inputs]
        yield len(self.model.subgraphs) - 1, tensors, self.graph.outputs
        self.graph = outer

    def build(self, *outputs, infers_shapes=True):
        """The bytes of the file. LiteRT works out the shapes that its results declare."""
        self.graph.outputs = list(outputs)
        if infers_shapes:
            found = interpreter(packed(self.model), "BUILTIN_REF").get_tensor_details()
            for tensor in (each for each in found if each["index"] < len(self.graph.tensors)):
                self.graph.tensors[tensor["index"]].shape = tensor["shape"].tolist()
        return packed(self.model)
