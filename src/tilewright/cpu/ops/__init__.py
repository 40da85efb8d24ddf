"""The candidates and kernels of each operation. Private."""

__all__: list[str] = []
