"""The thread pool, its launcher, the programs that it runs and their scratch. Private."""

__all__: list[str] = []
