"""Engines by name, planning, settings and saving. Private."""

__all__: list[str] = []
