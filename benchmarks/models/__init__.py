"""Whole networks as ONNX files, and the runtimes that run them."""
