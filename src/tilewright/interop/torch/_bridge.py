"""What the operators share: their definition, their results' memory, and the way to the kernels.

An operator allocates its results, then has `fill` write them. While PyTorch traces, the results
have no memory and `fill` does nothing. So one function says what an operator returns, and what
the compiler is told cannot differ from what happens.
"""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import cache, partial
from itertools import compress, pairwise
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from tilewright.cpu.threading.pool import OpenMP, pool
from tilewright.errors import DTypeError, UnsupportedError
from tilewright.interop.torch._post_ops import decode_post_ops
from tilewright.operations.intake import as_array
from tilewright.planning.lookup import CPU

# How to compute the gradient of each argument. Only those that autograd wants are called.
Gradients: TypeAlias = Mapping[str, Callable[[], Tensor | None]]
Out = TypeVar("Out")

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_LEAST_HUGE_BYTES = 4 << 20  # as in NumPy


def operator(function: Callable[..., Any], name: str = "", schema: str | None = None) -> Any:
    """Define `torch.ops.tilewright.name`, by default from the signature of a function `_name`."""
    name = name or function.__name__.lstrip("_")
    defined = torch.library.custom_op(
        f"tilewright::{name}", function, mutates_args=(), device_types="cpu", schema=schema
    )
    defined.register_fake(function)

    def refuse(*_: Any) -> None:  # every forward operator replaces this through `differentiate`
        raise UnsupportedError(
            f"{name.removesuffix('_backward')} has no second derivative with these arguments. "
            "Use PyTorch's own operator for that step."
        )

    defined.register_autograd(refuse)
    return defined


def differentiate(
    defined: Any, *saved: str, linear_kinds: Sequence[str] = (), constants: int | None = None
) -> Callable[[Callable[..., Gradients]], None]:
    """Decorates an operator's backward formula, which takes a `Call` and the results' gradients.

    Only the tensors named in `saved` are kept for it, and none where the argument `kind` is one of
    `linear_kinds`. The name "result" stands for the first result. The results from position
    `constants` on have no gradient, and are kept too.
    """
    schema = defined._opoverload._schema
    names = [argument.name for argument in schema.arguments]

    def keep(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        given = dict(zip(names, inputs, strict=True))
        results = () if constants is None else output[constants:]
        ctx.mark_non_differentiable(*results)
        if "result" in saved:
            results = output if isinstance(output, Tensor) else output[0], *results
        ctx.saved = () if given.get("kind") in linear_kinds else [n for n in saved if n in given]
        ctx.save_for_backward(*(given[name] for name in ctx.saved), *results)
        ctx.given = {name: Form.of(v) if isinstance(v, Tensor) else v for name, v in given.items()}

    def register(formula: Callable[..., Gradients]) -> None:
        def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
            tensors, needed = ctx.saved_tensors, list(compress(names, ctx.needs_input_grad))
            given = ctx.given | dict(zip(ctx.saved, tensors, strict=False))
            ways = formula(Call([*given.values()], tensors[len(ctx.saved) :], needed), *gradients)
            if lacking := [name for name in needed if name not in ways]:
                raise UnsupportedError(f"{schema.name} has no gradient for {lacking[0]}; detach it")
            return tuple(ways[name]() if name in needed else None for name in names)

        defined.register_autograd(backward, setup_context=keep)

    return register


def joint_gradients(
    forward: Any,
    function: Callable[..., Any],
    kept: Sequence[str],
    **allocators: Callable[[Tensor, Tensor], Tensor],
) -> Callable[[Call, Tensor], Gradients]:
    """Define the operator for a function that computes several gradients, and return its formula.

    The function takes dy, the arguments of the operator `forward`, and its results named in `kept`.
    It is asked only for the gradients that autograd needs. An allocator has the name of an
    argument, and makes an uninitialised gradient from dy and that argument.
    """
    schema = forward._opoverload._schema
    names = ["dy", *(argument.name for argument in schema.arguments), *kept]

    def compute(wanted: str, *values: Any) -> list[Tensor]:
        given = dict(zip(names, values, strict=True))
        out = {f"d{name}": allocators[name](given["dy"], given[name]) for name in wanted.split()}
        return list(fill(tuple(out.values()), function, **given, results=tuple(out)))

    own = str(schema).partition("(")[2].partition(")")[0]
    parameters = ", ".join(["str wanted", "Tensor dy", own, *(f"Tensor {name}" for name in kept)])
    defined = operator(compute, function.__name__, f"({parameters}) -> Tensor[]")

    def formula(call: Call, dy: Tensor) -> Gradients:
        wanted = [name for name in allocators if name in call.needed]
        results = defined(" ".join(wanted), dy, *call.arguments, *call.results) if wanted else ()
        return computed(wanted, results)

    return formula


def computed(names: Sequence[str], gradients: Sequence[Tensor]) -> Gradients:
    """Gradients that are already at hand, in the form that a backward formula returns."""
    by_name = dict(zip(names, gradients, strict=True))
    return {name: partial(by_name.get, name) for name in names}


class Call(NamedTuple):
    """What is kept of a forward call. Each tensor that was not saved is replaced by its `Form`."""

    arguments: list[Any]
    results: Sequence[Tensor]
    needed: Sequence[str]  # the arguments whose gradients autograd wants


class Form(NamedTuple):
    """What a gradient needs of a tensor whose values it can do without."""

    shape: Sequence[int]
    channels_last: bool

    @classmethod
    def of(cls, tensor: Tensor | Form) -> Form:
        return cls(tensor.shape, is_channels_last(tensor)) if isinstance(tensor, Tensor) else tensor


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise DTypeError(f"{name} must be a torch.Tensor, got a {type(value).__name__}")


def is_forward_mode() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def is_traced(tensor: Tensor) -> bool:
    """Whether a tensor has no memory, since PyTorch is only tracing."""
    return bool(tensor.untyped_storage().device.type == "meta")


def is_channels_last(tensor: Tensor) -> bool:
    """Whether an image or a volume is channels last. As in PyTorch, an ambiguous one is not."""
    if tensor.ndim not in (4, 5):
        return False
    batch, channel, *space = tensor.stride()
    return 0 < channel < space[0] and all(a >= b for a, b in pairwise([batch, *space, channel]))


def empty(like: Tensor, shape: Sequence[int], channels_last: bool, dtype: Any = None) -> Tensor:
    """An uninitialised result. A negative size becomes 0, for the operation to refuse."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
    return torch.empty(
        [torch.sym_max(size, 0) for size in shape],
        dtype=dtype or like.dtype,
        device=like.device,
        memory_format=formats.get(len(shape), torch.contiguous_format),
    )


def empty_like(x: Tensor) -> Tensor:
    return empty(x, x.shape, is_channels_last(x))


def compute_type(x: Tensor) -> torch.dtype:
    """The type of the arithmetic on x, and of its statistics."""
    return torch.promote_types(x.dtype, torch.float32)


def fill(out: Out, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Out:
    """Call one of the NumPy functions on the tensors' own memory, and return `out`.

    An operator whose parameters have the function's names may pass its `locals()`.
    """
    name, first = function.__name__, (*arguments, *keywords.values())[0]
    results: tuple[Tensor, ...] = out if isinstance(out, tuple) else (out,)
    if first.dtype not in _FLOATS:
        raise DTypeError(f"{name} needs a floating-point tensor, got {first.dtype}")
    if is_forward_mode():  # PyTorch would take the derivative for zero, without a word
        raise UnsupportedError(f"{name} has no forward-mode derivative")
    if is_traced(results[0]):
        return out

    def shared(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        # Not `.numpy()`, after which PyTorch refuses to resize the tensor's storage.
        tensor = value.detach()
        return as_array(name, tensor) if tensor.dtype == torch.bfloat16 else np.from_dlpack(tensor)

    for result in results:
        _ask_for_huge_pages(result)
    if "post_ops" in keywords:
        keywords["post_ops"] = decode_post_ops(keywords["post_ops"], keywords.pop("numbers"))
    arrays = {key: shared(value) for key, value in keywords.items()}
    with pool.as_guest(_openmp(), torch.get_num_threads()) if CPU.target else nullcontext():
        function(*map(shared, arguments), **arrays, out=tuple(map(shared, results)))
    return out


def _ask_for_huge_pages(tensor: Tensor) -> None:
    """Ask for huge pages, as NumPy does: page faults can take longer than computing a result."""
    if tensor.nbytes >= _LEAST_HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise()(tensor.data_ptr() + skipped, tensor.nbytes - skipped, mmap.MADV_HUGEPAGE)


@cache
def _madvise() -> Callable[[int, int, int], int]:
    kind = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return kind(("madvise", ctypes.CDLL(None)))


@cache
def _openmp() -> OpenMP:
    """The OpenMP runtime that PyTorch's calls reach. One that is preloaded comes before its own."""
    if torch.backends.openmp.is_available():
        for path in (None, torch._C.__file__):
            with suppress(AttributeError, OSError, TypeError):  # Windows has neither
                return OpenMP.of(ctypes.CDLL(path))
    return OpenMP()
