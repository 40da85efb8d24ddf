"""Prints what PyArmNN's objects hold, and which errors their misuse gives."""

import copy

import numpy as np
import pyarmnn as ann

ENUMERATORS = {
    "ActivationFunction": "Sigmoid TanH Linear ReLu BoundedReLu SoftReLu LeakyReLu Abs Sqrt Square",
    "DataLayout": "NCHW NHWC",
    "DataType": "Float16 Float32 QAsymmU8 Signed32 Boolean QSymmS16 QSymmS8 QAsymmS8",
    "OutputShapeRounding": "Floor Ceiling",
    "PaddingMethod": "IgnoreValue Exclude",
    "PoolingAlgorithm": "Max Average L2",
}
DESCRIPTORS = "Pooling2d Convolution2d DepthwiseConvolution2d BatchNormalization Mean Activation"


def raises(kind, function, *arguments):
    try:
        function(*arguments)
    except kind:
        return True
    return False


print(ann.GetVersion(), ann.GetMajorVersion(), ann.GetMinorVersion(), ann.ARMNN_VERSION)
print(ann.__version__, ann.__arm_ml_version__)
print(ann.quantize(np.array(2.5), 1, 0, "int8"), ann.dequantize(np.float32(3.7), 1, 9, "uint8"))
print(raises(ValueError, ann.dequantize, 2**40, 1.0, 0, "int32"))
for family, names in ENUMERATORS.items():
    print(family, [getattr(ann, f"{family}_{name}") for name in names.split()])

for name in DESCRIPTORS.split():
    kind = getattr(ann, f"{name}Descriptor")
    members = {key: getattr(kind(), key) for key in dir(kind) if key.startswith("m_")}
    print(name, members, kind() == kind(), kind() == 3)
pad = ann.PadDescriptor([(1, 2), (0, 3)], 0.1)
print(pad.m_PadList, pad.m_PadValue, ann.MeanDescriptor((1, 2), True).m_Axis)
options = ann.OptimizerOptions(False, True)
print(options.m_ReduceFp32ToFp16, options.m_Debug, options.m_ReduceFp32ToBf16)
pooling = ann.Pooling2dDescriptor()
print(raises(OverflowError, setattr, pooling, "m_PadLeft", -1))
print(raises(TypeError, setattr, pooling, "m_PadLeft", 1.0))

shape = ann.TensorShape((2, 3))
shape[1] = 4
print(shape, list(shape), shape[0], raises(ValueError, shape.__getitem__, 2))
print(raises(RuntimeError, ann.TensorShape, ()), raises(RuntimeError, ann.TensorShape, (1,) * 6))
floats = ann.TensorInfo(shape, ann.DataType_Float32)
for name in ENUMERATORS["DataType"].split():
    info = ann.TensorInfo(shape, getattr(ann, f"DataType_{name}"), 0.1, 3)
    other = ann.TensorInfo(info)
    other.SetQuantizationOffset(4)
    print(info, info.GetNumBytes(), info.GetQuantizationScale(), info.IsTypeSpaceMatch(other))
print(floats, ann.TensorInfo(), ann.Tensor(), ann.Tensor().get_memory_area())

constant = ann.ConstTensor(floats, np.arange(8, dtype=np.float32))
tensor = ann.Tensor(floats)
print(constant, copy.copy(constant).get_memory_area(), constant.GetInfo(), constant.GetShape())
print(tensor, tensor.get_memory_area().shape, ann.ConstTensor(tensor))
print(raises(TypeError, ann.ConstTensor, floats, np.zeros(8)))
print(raises(ValueError, ann.ConstTensor, floats, np.zeros(7, np.float32)))
print(raises(ValueError, ann.make_input_tensors, [(0, floats)], []))

network = ann.INetwork()
source, first, second = network.AddInputLayer(0, "x"), *map(network.AddOutputLayer, (0, 1))
slot = source.GetOutputSlot(0)
print(source.GetName(), repr(first.GetName()), first.GetNumInputSlots(), first.GetNumOutputSlots())
print(slot.IsTensorInfoSet(), slot.GetTensorInfo(), first.GetInputSlot(0).GetConnection())
print(slot.Connect(first.GetInputSlot(0)), slot.Connect(second.GetInputSlot(0)), len(slot))
print(
    slot[1].GetConnection().GetOwningLayerGuid() == source.GetGuid(), slot.CalculateIndexOnOwner()
)
print(raises(RuntimeError, slot.Connect, first.GetInputSlot(0)))
print(raises(RuntimeError, slot.GetConnection, 2), raises(RuntimeError, network.AddInputLayer, 0))
slot.SetTensorInfo(floats)
slot.Disconnect(second.GetInputSlot(0))
print(slot.IsTensorInfoSet(), slot.GetNumConnections())

runtime = ann.IRuntime(ann.CreationOptions())
device, reference = runtime.GetDeviceSpec(), ann.BackendId("CpuRef")
print(reference, reference.Get(), reference.IsCpuRef(), ann.BackendId("CpuAcc").IsCpuRef())
print(raises(RuntimeError, ann.Optimize, network, [reference], device, ann.OptimizerOptions()))
slot.Connect(second.GetInputSlot(0))
for backends in ([], [ann.BackendId("Unknown")], [ann.BackendId("Unknown"), reference]):
    print(raises(RuntimeError, ann.Optimize, network, backends, device, ann.OptimizerOptions()))
print(raises(RuntimeError, runtime.UnloadNetwork, 5))
