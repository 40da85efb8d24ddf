"""Bridges to other systems. Each needs that system, and is imported on its own."""

__all__: list[str] = []
