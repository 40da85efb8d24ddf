"""The engine for NVIDIA GPUs. Private, and imported only when a GPU is asked for."""

__all__: list[str] = []
