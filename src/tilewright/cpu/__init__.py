"""The CPU engine: its threads, its candidates and their kernels. Private."""

__all__: list[str] = []
