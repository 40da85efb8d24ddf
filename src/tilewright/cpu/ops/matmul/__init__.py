"""The matrix product and its gradient on the CPU. Private."""

__all__: list[str] = []
