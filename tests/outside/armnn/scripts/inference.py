"""Runs a network with two inputs and three outputs. Its numbers are exact in float32."""

import numpy as np
import pyarmnn as ann

rng = np.random.RandomState(0)


def info(*shape):
    return ann.TensorInfo(ann.TensorShape(shape), ann.DataType_Float32)


def integers(*shape):
    return rng.randint(-4, 5, shape).astype(np.float32)


def connect(layer, shape, *sources):
    for index, source in enumerate(sources):
        source.GetOutputSlot(0).Connect(layer.GetInputSlot(index))
    layer.GetOutputSlot(0).SetTensorInfo(info(*shape))
    return layer


convolution = ann.Convolution2dDescriptor()
convolution.m_StrideX = convolution.m_StrideY = 1
convolution.m_BiasEnabled = True
convolution.m_DataLayout = ann.DataLayout_NHWC
weights = ann.ConstTensor(info(2, 3, 3, 3), integers(2, 3, 3, 3))
biases = ann.ConstTensor(info(2), integers(2))
pooling = ann.Pooling2dDescriptor()
pooling.m_PoolType = ann.PoolingAlgorithm_Average
pooling.m_PoolWidth = pooling.m_PoolHeight = pooling.m_StrideX = pooling.m_StrideY = 2
pooling.m_DataLayout = ann.DataLayout_NHWC
activation = ann.ActivationDescriptor()
activation.m_Function = ann.ActivationFunction_ReLu
pad = ann.PadDescriptor([(0, 0), (1, 1), (1, 1), (0, 0)])

network = ann.INetwork()
relu = network.AddActivationLayer(activation)  # layers may be added in any order
image = connect(network.AddInputLayer(7, "image"), (1, 4, 4, 3))
shift = connect(network.AddInputLayer(3, "shift"), (1, 1, 1, 2))
padded = connect(network.AddPadLayer(pad), (1, 6, 6, 3), image)
features = connect(
    network.AddConvolution2dLayer(convolution, weights, biases), (1, 4, 4, 2), padded
)
shifted = connect(network.AddAdditionLayer(), (1, 4, 4, 2), features, shift)
connect(relu, (1, 4, 4, 2), shifted)
pooled = connect(network.AddPooling2dLayer(pooling), (1, 2, 2, 2), relu)
pooling.m_PoolType = ann.PoolingAlgorithm_L2  # the layer has its own copy
mean = connect(network.AddMeanLayer(ann.MeanDescriptor([], False)), (1,), pooled)
for number, layer in enumerate([pooled, mean, shift]):
    layer.GetOutputSlot(0).Connect(network.AddOutputLayer(number).GetInputSlot(0))

runtime = ann.IRuntime(ann.CreationOptions())
backends = [ann.BackendId("EthosNAcc"), ann.BackendId("CpuAcc"), ann.BackendId("CpuRef")]
optimized, messages = ann.Optimize(
    network, backends, runtime.GetDeviceSpec(), ann.OptimizerOptions()
)
number, message = runtime.LoadNetwork(optimized)
print(messages, number, repr(message))
input_infos = [(i, runtime.GetInputTensorInfo(number, i)) for i in (3, 7)]
outputs = ann.make_output_tensors([(i, runtime.GetOutputTensorInfo(number, i)) for i in (2, 0, 1)])
for _ in range(3):
    inputs = ann.make_input_tensors(input_infos, [integers(2), integers(1, 4, 4, 3)])
    print(runtime.EnqueueWorkload(number, inputs, outputs))
    for result in ann.workload_tensors_to_ndarray(outputs):
        print(result.dtype, result.tolist())
print(runtime.UnloadNetwork(number))
