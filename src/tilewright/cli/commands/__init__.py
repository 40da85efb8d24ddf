"""One module for each command, with `add_options` and `execute`. Its docstring is its help."""
