"""Graphs as TOSA 1.0, in MLIR's generic syntax. Private."""
