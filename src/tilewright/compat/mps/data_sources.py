"""The objects that kernels ask for their weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from tilewright.errors import ArgumentError
from tilewright.operations.parameters import show


class MPSCNNConvolutionDataSource(Protocol):
    """Gives a descriptor, and weights as [output][row][column][input].

    It may also have `bias_terms`, `data_type`, `label`, `load` and `purge`. Weights of uint8 need
    `ranges_for_uint8_kernel` or `lookup_table_for_uint8_kernel`.
    """

    def descriptor(self) -> Any: ...

    def weights(self) -> Any: ...


class MPSCNNBatchNormalizationDataSource(Protocol):
    """Gives the number of channels.

    It may also have `gamma`, `beta`, `mean`, `variance`, `epsilon`, `label`, `load` and `purge`.
    """

    def number_of_feature_channels(self) -> int: ...


def ask(source: object, name: str, default: Any = None) -> Any:
    """A data source's answer, from a method or a plain attribute."""
    answer = getattr(source, name, None)
    answer = answer() if callable(answer) else answer
    return default if answer is None else answer


@contextmanager
def loaded(name: str, source: object, *required: str) -> Iterator[None]:
    """A block between a data source's `load` and its `purge`."""
    if not ask(source, "load", True):
        raise ArgumentError(f"{name}: the data source failed to load: {show(source)}")
    try:
        if missing := [member for member in required if not hasattr(source, member)]:
            raise ArgumentError(
                f"{name} needs a data source with {' and '.join(missing)}, got {show(source)}"
            )
        yield
    finally:
        ask(source, "purge")
