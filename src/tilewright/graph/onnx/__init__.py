"""Reads ONNX models. Private, and the only part of the package that needs `onnx`."""
