"""What runs on Tilewright in a converted model, what does not, and why."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from tilewright.interop.torch._modules import can_convert, forward_of, modules_of
from tilewright.interop.torch._serving.forward import LAYERS


class Entry(NamedTuple):
    layer: str  # its name in the model
    kind: str  # the name of its class
    call: str  # the function of `torch.nn.functional`, or "forward"
    reason: str | None  # why the call was left to PyTorch, or None if it ran on Tilewright


class Report(tuple[Entry, ...]):
    """The entries of a `report`. Print it to see them as a table."""

    def __repr__(self) -> str:
        rows = [("layer", "class", "call", "runs on")]
        for layer, kind, call, reason in self:
            where = reason and (
                reason if reason in (_UNKNOWN, _AS_PARENT) else f"PyTorch: {reason}"
            )
            rows.append((layer or "(the model)", kind, call, where or "Tilewright"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


_UNKNOWN = "not called yet, and its input will decide"
_AS_PARENT = "not converted itself, so its calls count as those of the module around it"


def report(model: nn.Module) -> Report:
    """Where each layer's calls have run since `convert`, and why any were left to PyTorch.

    That depends on the input, so run the model first. Each entry is the named (layer, kind, call,
    reason), whose reason is None for a call that ran on Tilewright.
    """
    modules = modules_of("report", model).items()
    is_converted = forward_of(model) is not None
    return Report(
        Entry(name, type(module).__name__, *note)
        for name, module in modules
        for note in _notes(module, is_converted)
    )


def _notes(module: nn.Module, is_within: bool) -> Iterator[tuple[str, str | None]]:
    forward = forward_of(module)
    if forward and forward.notes:
        yield from list(forward.notes)
    elif not can_convert(module):
        yield "forward", "it is scripted, traced or compiled, or has its own way to be copied"
    elif isinstance(module, LAYERS):
        yield "forward", _UNKNOWN if forward else _AS_PARENT if is_within else "it is not converted"
    elif next(module.children(), None) is None:
        yield "forward", "it has made no call that Tilewright serves"
