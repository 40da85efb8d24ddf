"""One module for each command, with `add_options` and `execute`. Its docstring is its help."""

__all__: list[str] = []
