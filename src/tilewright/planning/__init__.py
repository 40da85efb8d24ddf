"""Engines by name, plans, settings and saving. Private."""

__all__: list[str] = []
