"""What the kernels of both engines are made of: views, grids, windows and formulas. Private."""

__all__: list[str] = []
