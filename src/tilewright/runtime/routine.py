"""The part of a primitive that an engine supplies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Self

from tilewright.operations.intake import Array
from tilewright.operations.quantization import Quantization, Quantized, with_scale
from tilewright.runtime.steps import Step, Tensor
from tilewright.symbolic.sizes import Size
from tilewright.symbolic.traces import TooSpecific


class Prepared:
    """A snapshot of a constant input, with the forms that kernels want it in.

    Any primitive that takes an array of its shape accepts it, and adds its own form on first use.
    """

    def __init__(self, snapshot: Array, quantization: Quantization | None = None) -> None:
        self._snapshot, self._quantization = snapshot, quantization
        self._forms: dict[Hashable, Any] = {}

    @property
    def _given(self) -> Array | Quantized:
        """The snapshot as a caller would pass it."""
        return with_scale(self._snapshot, self._quantization)

    def _form(self, key: Hashable, make: Callable[[Array], Any]) -> Any:
        if (form := self._forms.get(key)) is None:
            form = self._forms[key] = make(self._snapshot)
        return form

    def __reduce__(self) -> tuple[type[Self], tuple[Array, Quantization | None]]:
        return type(self), (self._snapshot, self._quantization)

    def __repr__(self) -> str:
        return f"<prepared {self._snapshot.dtype} array of shape {self._snapshot.shape}>"


class Template(NamedTuple):
    """A routine that was planned on symbolic sizes. A sequence takes its program as an argument."""

    sizes: Sequence[Size]
    program: Callable[[Sequence[int]], object]  # from the values of those sizes
    form: Hashable  # equal for templates whose programs may take each other's place in a sequence
    # Like `Routine.as_steps`, with the tensor of the program in front.
    as_steps: Callable[..., Iterable[Step]]


class Routine(ABC):
    """Computes one operation on arrays that are known to fit. Making one compiles nothing."""

    # The inputs that `run` takes as a `Prepared` too.
    prepares: tuple[str, ...] = ()
    # The inputs that may be the very same view as the first output.
    in_place: tuple[str, ...] = ()

    @property
    def scratch_bytes(self) -> int:
        return 0

    def load(self) -> None:  # noqa: B027
        """Compile and link whatever `run` needs."""

    def prepare(self, name: str, prepared: Prepared) -> None:  # noqa: B027
        """Add the form that `run` wants of one of the inputs in `prepares`."""

    @abstractmethod
    def run(self, *arrays: Any) -> object:
        """Take the inputs, then the outputs. Each lies as its spec says; no output overlaps any."""

    def as_steps(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], in_place: Collection[int] = ()
    ) -> Iterable[Step]:
        """The steps of a sequence that do what `run` does. Only inputs in `prepares` are prepared.

        A routine that picks among others by what is prepared returns the steps of its pick.
        """
        return [Step(self.run, inputs, outputs, in_place)]

    def template(self, prepared: Collection[int]) -> Template:
        """The routine for all the sizes that the open trace allows, with some inputs prepared."""
        raise TooSpecific
