"""ONNX models from text, and a network with many operators to damage."""

import numpy as np

from tests.support.outside import require_module

onnx = require_module("onnx")
parser = require_module("onnx.parser")

X = np.sin(np.arange(72.0)).reshape(1, 2, 6, 6).astype("f4")
NETWORK = """
    w = Constant <value = float[2, 1, 1, 3] {1, -2, 3, 0.5, 1, -1}> ()
    v = Constant <value = float[2] {0.5, 2}> ()
    pads = Constant <value_ints = [0, 0, 1, 1, 0, 0, 1, 1]> ()
    padded = Pad <mode = "constant"> (x, pads)
    conv = Conv <group = 2, strides = [1, 1], pads = [0, 1, 0, 1], dilations = [1, 1]> (padded, w)
    normal = BatchNormalization <epsilon = 0.01> (conv, v, v, v, v)
    active = LeakyRelu <alpha = 0.1> (normal)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (active)
    scales = Constant <value_floats = [1.0, 1.0, 2.0, 2.0]> ()
    larger = Resize <mode = "linear"> (pooled, , scales)
    joined = Concat <axis = 1> (larger, active)
    step = Constant <value_float = 0.25> ()
    zero = Constant <value = int8 {3}> ()
    levels = QuantizeLinear <axis = 1> (pooled, step, zero)
    taps = QuantizeLinear (w, step, zero)
    sums = QLinearConv <group = 2> (levels, step, zero, taps, step, zero, step, zero)
    real = DequantizeLinear <axis = 1> (sums, v)
    spread = ConvTranspose <group = 2, strides = [1, 2]> (real, w)
    local = LRN <size = 3> (spread)
    mean = ReduceMean <axes = [1, 2, 3], keepdims = 1> (local)
    moved = Sub (joined, mean)
    batch = Shape <end = 1> (x)
    rest = Constant <value_ints = [4, -1]> ()
    shape = Concat <axis = 0> (batch, rest)
    rows = Reshape (moved, shape)
    columns = Transpose <perm = [0, 2, 1]> (rows)
    product = MatMul (rows, columns)
    y = LogSoftmax <axis = -1> (product)
"""


def parsed(body, inputs="float[batch, 2, 6, 6] x", opset=17):
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "acme" : 1]>'
    return parser.parse_model(f"{header} network ({inputs}) => (float[] y) {{ {body} }}")


def one_operator(operator, x, *constants, results=1, version=21, domain="", **attributes):
    """A model whose input is like x. A constant that is None is left out."""
    helper = onnx.helper
    names = ["" if array is None else f"c{i}" for i, array in enumerate(constants)]
    outputs = [f"y{i}" for i in range(results)]
    given = [
        (np.asarray(array), name) for array, name in zip(constants, names, strict=True) if name
    ]
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", *names], outputs, domain=domain, **attributes)],
        operator,
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [onnx.numpy_helper.from_array(array, name) for array, name in given],
    )
    opsets = [helper.make_opsetid(*pair) for pair in ({domain: 1} | {"": version}).items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def with_an_odd_node(rng):
    model = parsed(NETWORK)
    nodes = model.graph.node

    def pick(choices):
        return choices[rng.integers(len(choices))]

    node, number = pick(nodes), pick([-(1 << 63), -9, -1, 0, 1, 3, 1 << 40, (1 << 63) - 1])
    if node.attribute and rng.random() < 0.6:
        attribute = pick(node.attribute)
        attribute.i, attribute.f = number, pick([number, np.nan, np.inf])
        for numbers in (attribute.ints, attribute.floats, attribute.t.dims):
            if numbers:
                numbers[rng.integers(len(numbers))] = number
    elif node.input and rng.random() < 0.5:
        node.input[rng.integers(len(node.input))] = pick(nodes).output[0]
    else:
        node.op_type = pick(sorted(require_module("tilewright.graph.onnx.importer").OPERATORS))
        node.ClearField("attribute")
    return model
