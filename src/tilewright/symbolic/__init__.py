"""Sizes that vary from run to run, and the traces that turn code on them into formulas. Private."""

__all__: list[str] = []
