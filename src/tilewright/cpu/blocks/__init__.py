"""Moving blocks of data: transposes, conversions, epilogues and streaming stores. Private."""
