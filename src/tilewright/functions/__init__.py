"""The one-call functions. Private: `tilewright` exports them."""

__all__: list[str] = []
