"""The errors that Tilewright raises. Each is also the built-in error that fits it."""

__all__: list[str] = []  # `tilewright` exports them


class Error(Exception):
    """The base of every error that Tilewright raises."""


class ShapeError(Error, ValueError):
    """Shapes do not fit each other or the parameters."""


class ArgumentError(Error, ValueError):
    """A parameter has a value that it cannot take."""


class DTypeError(Error, TypeError):
    """An array has the wrong element type, or is no array."""


class UnsupportedError(Error, NotImplementedError):
    """The request is valid, but the engine or algorithm asked for cannot serve it."""


class FormatError(Error, ValueError):
    """Saved data is damaged, or comes from a newer version."""


class DeviceError(Error, RuntimeError):
    """A GPU or its driver failed. For want of memory, it is also a `MemoryError`."""
