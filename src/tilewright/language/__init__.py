"""The kernel language and its compiler. Private.

A kernel is a Python function that is traced once. `with k.loop(...)` is a loop in the machine
code, while Python's own `for` and `if` run during tracing, so they unroll and specialise.
"""

__all__: list[str] = []
