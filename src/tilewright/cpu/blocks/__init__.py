"""Moving blocks of data: transposes, conversions, epilogues and streaming stores. Private."""

__all__: list[str] = []
