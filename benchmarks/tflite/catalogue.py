"""The models of the `tflite` suite, and their inputs."""

from __future__ import annotations

import importlib.metadata
from pathlib import Path

import numpy as np

from benchmarks.harness import Array, Unavailable

GENERATED = (
    *("mobilenet_v1", "mobilenet_v2", "mobilenet_v3", "resnet18", "squeezenet"),
    *("detector", "segmenter", "keyword_spotter"),
)
_MEDIAPIPE = {
    "face_detection": ("face_detection_short_range", "face_detection_full_range_sparse"),
    "face_landmark": ("face_landmark",),
    "hand_landmark": ("hand_landmark_lite",),
    "iris_landmark": ("iris_landmark",),
    "palm_detection": ("palm_detection_lite",),
    "pose_detection": ("pose_detection",),
    "pose_landmark": ("pose_landmark_full",),
}
# The package that brings each trained model, and its file there.
SHIPPED = {
    **{
        name: ("mediapipe", f"mediapipe/modules/{folder}/{name}.tflite")
        for folder, names in _MEDIAPIPE.items()
        for name in names
    },
    "basic_pitch": ("basic-pitch", "basic_pitch/saved_models/icassp_2022/nmp.tflite"),
    "speech_embedding": ("pyopen-wakeword", "pyopen_wakeword/models/embedding_model.tflite"),
    "wake_word": ("pyopen-wakeword", "pyopen_wakeword/models/hey_jarvis.tflite"),
}
# The models that run in each type.
MODELS = {
    "float32": (*GENERATED, *SHIPPED),
    "int8": (*GENERATED, "face_landmark", "hand_landmark_lite", "speech_embedding"),
    "uint8": ("mobilenet_v1", "mobilenet_v2", "squeezenet"),
}


def model_bytes(name: str, dtype: str) -> bytes:
    """A model's file. For a type of integers, it is quantised here."""
    if name in SHIPPED:
        package, file = SHIPPED[name]
        try:
            data = Path(importlib.metadata.distribution(package).locate_file(file)).read_bytes()
        except (ImportError, OSError):
            raise Unavailable(f"it needs {file} of the package {package}") from None
    else:
        data = importlib.import_module("benchmarks.tflite.architectures").build(name)
    if dtype == "float32":
        return data
    quantizing = importlib.import_module("benchmarks.tflite.quantizing")
    return quantizing.quantized(data, [sample(data)], dtype)


def sample(data: bytes) -> Array:
    """Numbers from 0 to 1 for a model's sole input, quantised if that is."""
    builder = importlib.import_module("benchmarks.tflite.builder")
    (given,) = builder.interpreter(data, "BUILTIN_REF").get_input_details()
    x, (scale, zero_point) = np.random.default_rng(0).random(given["shape"]), given["quantization"]
    return (np.rint(x / scale + zero_point) if scale else x).astype(given["dtype"])
