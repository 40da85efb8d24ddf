"""Networks as plain data, built and run through PyArmNN's interface. It needs only NumPy."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

NUMPY_TYPES = {
    "Float32": np.float32,
    "Float16": np.float16,
    "QAsymmU8": np.uint8,
    "QAsymmS8": np.int8,
    "QSymmS8": np.int8,
    "QSymmS16": np.int16,
    "Signed32": np.int32,
}
_CLASSES = {
    "DimMappings": "PermutationVector",
    "InputShape": "TensorShape",
    "TargetShape": "TensorShape",
}


class Typed(NamedTuple):
    name: str = "Float32"
    scale: float = 0.0
    offset: int = 0


class Layer(NamedTuple):
    """`members` are the descriptor's, less "m_" and with enumerators by name."""

    kind: str
    members: dict | None = None
    constants: tuple = ()  # (array, Typed) pairs
    typed: Typed | None = None  # of the result, by default that of the first source
    sources: tuple = (-1,)  # among the input and the results before this layer's
    shape: tuple | list | None = None  # of the result, or a list for several; by default inferred


def make_info(ann, shape, typed=None):
    name, scale, offset = typed or Typed()
    data_type = getattr(ann, f"DataType_{name}")
    return ann.TensorInfo(ann.TensorShape(tuple(shape)), data_type, scale, offset)


def make_descriptor(ann, kind, members):
    if kind in ("Concat", "Splitter"):
        return make_views(getattr(ann, f"{kind}Descriptor"), **members)
    descriptor = getattr(ann, f"{kind.removeprefix('Log')}Descriptor")()
    for name, value in members.items():
        if name in _CLASSES:
            value = getattr(ann, _CLASSES[name])(tuple(value))
        setattr(descriptor, f"m_{name}", getattr(ann, value) if isinstance(value, str) else value)
    return descriptor


def make_views(kind, origins, sizes=None, axis=None):
    descriptor = kind(len(origins), len(origins[0]))
    if axis is not None:
        descriptor.SetConcatAxis(axis)
    for view, place in np.ndindex(np.shape(origins)):
        descriptor.SetViewOriginCoord(view, place, origins[view][place])
        if sizes:
            descriptor.SetViewSize(view, place, sizes[view][place])
    return descriptor


def build(ann, shape, layers, typed=None, outputs=(-1,)):
    """The network, and the output slots of its input and its layers."""
    network = ann.INetwork()
    slots, types = [network.AddInputLayer(0, "x").GetOutputSlot(0)], [typed]
    slots[0].SetTensorInfo(make_info(ann, shape, typed))
    for number, layer in enumerate(layers, 1):
        arguments = [ann.ConstTensor(make_info(ann, a.shape, t), a) for a, t in layer.constants]
        if layer.members is not None:
            arguments.insert(0, make_descriptor(ann, layer.kind, layer.members))
        added = getattr(network, f"Add{layer.kind}Layer")(*arguments, name=f"{layer.kind}{number}")
        for index, source in enumerate(layer.sources):
            slots[source].Connect(added.GetInputSlot(index))
        shapes = [slots[source].GetTensorInfo().GetShape() for source in layer.sources]
        results = layer.shape or added.InferOutputShapes(shapes)
        result = layer.typed or (types[layer.sources[0]] if shapes else layer.constants[0][1])
        for index, each in enumerate(results if isinstance(results, list) else [results]):
            types.append(result)
            slots.append(added.GetOutputSlot(index))
            slots[-1].SetTensorInfo(make_info(ann, each, result))
    for number, source in enumerate(outputs):
        slots[source].Connect(network.AddOutputLayer(number, f"y{number}").GetInputSlot(0))
    return network, slots


def optimize(ann, network, backends=("CpuRef",), options=()):
    device = ann.IRuntime(ann.CreationOptions()).GetDeviceSpec
    preferences = [ann.BackendId(name) for name in backends]
    return ann.Optimize(network, preferences, device(), ann.OptimizerOptions(*options))


def execute(ann, optimized, x, outputs=1):
    runtime = ann.IRuntime(ann.CreationOptions())
    number, _ = runtime.LoadNetwork(optimized)
    inputs = ann.make_input_tensors([(0, runtime.GetInputTensorInfo(number, 0))], [x])
    infos = [(i, runtime.GetOutputTensorInfo(number, i)) for i in range(outputs)]
    results = ann.make_output_tensors(infos)
    runtime.EnqueueWorkload(number, inputs, results)
    return [np.array(y) for y in ann.workload_tensors_to_ndarray(results)]


def run_network(ann, x, layers, typed=None, options=()):
    """The last layer's result."""
    network, _ = build(ann, x.shape, layers, typed)
    optimized, _ = optimize(ann, network, options=options)
    return execute(ann, optimized, x)[0]


def constant(array, typed=None):
    return Layer("Constant", constants=[(array, typed)], sources=())


def run_all(ann, x, layers, typed=None):
    """All the results of the last layer."""
    network, slots = build(ann, x.shape, layers, typed)
    count = slots[-1].CalculateIndexOnOwner() + 1
    network, _ = build(ann, x.shape, layers, typed, range(-count, 0))
    return execute(ann, optimize(ann, network)[0], x, count)


def run_file(ann, path, arrays):
    """The text of a TFLite file's bindings, and its results for a list of arrays."""
    parser, runtime = ann.ITfLiteParser(), ann.IRuntime(ann.CreationOptions())
    number, _ = runtime.LoadNetwork(optimize(ann, parser.CreateNetworkFromBinaryFile(path))[0])
    names = parser.GetSubgraphInputTensorNames(0), parser.GetSubgraphOutputTensorNames(0)
    inputs = [parser.GetNetworkInputBindingInfo(0, name) for name in names[0]]
    outputs = [parser.GetNetworkOutputBindingInfo(0, name) for name in names[1]]
    results = ann.make_output_tensors(outputs)
    runtime.EnqueueWorkload(number, ann.make_input_tensors(inputs, arrays), results)
    bindings = [f"{id} {info} {info.GetShape()}" for id, info in (*inputs, *outputs)]
    return str([names, bindings]), [np.array(y) for y in ann.workload_tensors_to_ndarray(results)]


def dot_of(optimized):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "network.dot")
        optimized.SerializeToDot(str(path))
        return path.read_text(encoding="utf-8")


def draw_network(ann, x, layers, typed=None):
    network, _ = build(ann, x.shape, layers, typed)
    return dot_of(optimize(ann, network)[0])


def convert_number(ann, value, scale, offset, dtype):
    """To an integer, and back."""
    q = ann.quantize(value, scale, offset, dtype)
    return q, ann.dequantize(q, scale, offset, dtype)
