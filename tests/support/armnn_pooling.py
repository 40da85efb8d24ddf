"""One pooling layer, run through PyArmNN's interface. It needs only NumPy."""

import numpy as np

_TYPES = {
    "float32": "Float32",
    "float16": "Float16",
    "uint8": "QAsymmU8",
    "int8": "QAsymmS8",
    "int16": "QSymmS16",
}


def run_pooling(ann, x, fields, y_shape, x_quantization=(), y_quantization=()):
    """`fields` are the descriptor's, with enumerators by name. A quantization is (scale, offset).

    Arm NN checks `y_shape` against its own rule.
    """
    descriptor = ann.Pooling2dDescriptor()
    for name, value in fields.items():
        setattr(descriptor, f"m_{name}", getattr(ann, value) if isinstance(value, str) else value)
    data_type = getattr(ann, f"DataType_{_TYPES[x.dtype.name]}")
    x_info = ann.TensorInfo(ann.TensorShape(x.shape), data_type, *x_quantization)
    y_info = ann.TensorInfo(ann.TensorShape(tuple(y_shape)), data_type, *y_quantization)

    network = ann.INetwork()
    source, layer = network.AddInputLayer(0), network.AddPooling2dLayer(descriptor)
    source.GetOutputSlot(0).Connect(layer.GetInputSlot(0))
    layer.GetOutputSlot(0).Connect(network.AddOutputLayer(0).GetInputSlot(0))
    source.GetOutputSlot(0).SetTensorInfo(x_info)
    layer.GetOutputSlot(0).SetTensorInfo(y_info)

    runtime = ann.IRuntime(ann.CreationOptions())
    backends = [ann.BackendId("CpuRef")]
    optimized, _ = ann.Optimize(network, backends, runtime.GetDeviceSpec(), ann.OptimizerOptions())
    number, _ = runtime.LoadNetwork(optimized)
    inputs = ann.make_input_tensors([(0, x_info)], [np.ascontiguousarray(x)])
    outputs = ann.make_output_tensors([(0, y_info)])
    runtime.EnqueueWorkload(number, inputs, outputs)
    return np.array(ann.workload_tensors_to_ndarray(outputs)[0]).reshape(y_shape)
