"""Classifies some images with a quantised TFLite file, as PyArmNN's applications do."""

import json
import os

import numpy as np
import pyarmnn as ann

parser = ann.ITfLiteParser()
network = parser.CreateNetworkFromBinaryFile(os.environ["MODEL"])
graph = parser.GetSubgraphCount() - 1
(image,) = parser.GetSubgraphInputTensorNames(graph)
names = parser.GetSubgraphOutputTensorNames(graph)
source = parser.GetNetworkInputBindingInfo(graph, image)
result = parser.GetNetworkOutputBindingInfo(graph, names[0])
print(graph, image, names, *source, *result, sep="\n")

runtime = ann.IRuntime(ann.CreationOptions())
backends = [ann.BackendId("CpuAcc"), ann.BackendId("CpuRef")]
optimized, messages = ann.Optimize(network, backends, runtime.GetDeviceSpec())
number, _ = runtime.LoadNetwork(optimized)
print(messages, runtime.GetInputTensorInfo(number, source[0]))
profiler = runtime.GetProfiler(number)
print(profiler.IsProfilingEnabled(), json.loads(profiler.as_json()))
profiler.EnableProfiling(True)

outputs, info = ann.make_output_tensors([result]), result[1]
for seed in range(4):
    pixels = np.random.RandomState(seed).randint(0, 256, tuple(source[1].GetShape()), np.uint8)
    runtime.EnqueueWorkload(number, ann.make_input_tensors([source], [pixels]), outputs)
    (scores,) = ann.workload_tensors_to_ndarray(outputs)[0]
    scale, offset = info.GetQuantizationScale(), info.GetQuantizationOffset()
    print(scores.tolist(), ann.dequantize(scores.max(), scale, offset, "uint8"))

times = json.loads(profiler.as_json())["ArmNN"]["inference_measurements_#1"]["Wall clock time_#1"]
print(len(times["raw"]), times["unit"], profiler.event_log().splitlines()[0])
for call in (parser.CreateNetworkFromBinaryFile, lambda n: parser.GetNetworkInputBindingInfo(0, n)):
    try:
        call("missing")
    except RuntimeError:
        print("refused")
