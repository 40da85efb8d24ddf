"""Graphs as TOSA 1.0, in MLIR's generic syntax. Private."""

__all__: list[str] = []
