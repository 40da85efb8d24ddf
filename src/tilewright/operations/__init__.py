"""What to compute: frozen, validated descriptions that hold no arrays and no code. Private."""

__all__: list[str] = []
