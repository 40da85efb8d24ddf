"""How to serve each call of a converted model, worked out once for each signature."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from tilewright.errors import Error
from tilewright.interop.torch._core.operators import Binding, rehearsal
from tilewright.interop.torch._core.signatures import (
    are_plain,
    needs_dispatcher,
    signature,
    watcher,
)
from tilewright.interop.torch._core.tensors import without_memory
from tilewright.interop.torch._serving.activations import ACTIVATIONS, may_overwrite, overwrite
from tilewright.interop.torch._serving.functional import OTHERS, PRODUCTS, translate
from tilewright.interop.torch._serving.gains import is_gainful
from tilewright.interop.torch._serving.pools import POOLS
from tilewright.planning.plans import primitives

Function: TypeAlias = Callable[..., Any]
Arguments: TypeAlias = Sequence[Any]
Keywords: TypeAlias = Mapping[str, Any]

_BY_NAME = {**PRODUCTS, **OTHERS, **POOLS, **ACTIVATIONS}
NAMES = {getattr(functional, name): name for name in _BY_NAME}
TRANSLATIONS = {function: _BY_NAME[name] for function, name in NAMES.items()}
_is_autocast, _is_fused = torch.is_autocast_enabled, torch._C._get_flash_sdp_enabled


class Way(NamedTuple):
    """The way for the calls of one signature. With neither field, each is translated anew."""

    reason: str | None = None  # to leave them to PyTorch
    binding: Binding | None = None  # if their result is just the first one of an operator
    picks: Sequence[int] = ()  # the places of that operator's tensors among the call's
    casts: Sequence[int] = ()  # the places of those that autocast narrows


def serve(
    function: Function, algorithm: str, arguments: Arguments, keywords: Keywords
) -> tuple[Any, str | None]:
    """The result of a call, and the reason if it was PyTorch that computed it."""
    key: list[Any] = [function, algorithm, *keywords, _is_fused(), torch.is_grad_enabled()]
    if _is_autocast("cpu"):
        key.append(torch.get_autocast_dtype("cpu"))
    tensors = signature(key, (*arguments, *keywords.values()) if keywords else arguments)
    if (reason := watcher()) or tensors is None:
        return function(*arguments, **keywords), reason or "it has a tensor of a special kind"
    try:
        way: Way | None = primitives.get(known := tuple(key))
    except TypeError:  # a sequence holds something that has no hash
        way = None
    reason, binding, picks, casts = way or _learnt(known, function, algorithm, arguments, keywords)
    if binding and keywords.get("inplace"):
        if may_overwrite(tensors[0]):
            return overwrite(binding, tensors[0]), None
        reason = "it overwrites a leaf, a view or a tensor of inference mode"
    if reason:
        return function(*arguments, **keywords), reason
    if binding is None or needs_dispatcher():
        return translate(TRANSLATIONS[function], algorithm, arguments, keywords), None
    for place in casts:
        tensors[place] = tensors[place].bfloat16()
    results = binding.apply([tensors[place] for place in picks])
    return results[0] if type(results) is tuple else results, None


def _learnt(
    key: tuple[Any, ...],
    function: Function,
    algorithm: str,
    arguments: Arguments,
    keywords: Keywords,
) -> Way:
    if not are_plain((*arguments, *keywords.values())):
        return Way("it is not on dense CPU tensors and plain numbers")
    try:
        way = _rehearsed(function, algorithm, arguments, keywords)
    except (Error, RuntimeError, TypeError, AttributeError, IndexError) as error:
        way = Way(f"Tilewright refuses it ({error})")  # PyTorch may too, in its own words
    primitives.put(key, way)
    return way


def _rehearsed(function: Function, algorithm: str, arguments: Arguments, keywords: Keywords) -> Way:
    """The way for a call, found by translating it on tensors without memory."""
    is_narrowed = _is_autocast("cpu") and NAMES[function] in PRODUCTS
    tensors, casts, calls = list[Tensor](), list[int](), list[Any]()

    def stand_in(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        tensor = without_memory(value)
        if is_narrowed and value.dtype == torch.float32:
            casts.append(len(tensors))
            tensor = tensor.bfloat16()
        tensors.append(tensor.requires_grad_(value.requires_grad))
        return tensor

    has_gradient, token = torch.is_grad_enabled(), rehearsal.set(calls)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            given = list(map(stand_in, arguments)), {n: stand_in(v) for n, v in keywords.items()}
            result = translate(TRANSLATIONS[function], algorithm, *given)
    finally:
        rehearsal.reset(token)
    if isinstance(result, str):
        return Way(result)
    ((operator, own, results),) = calls
    binding = Binding(operator, own, is_launched=True)
    assert binding.launch is not None
    is_asked_for = algorithm != "auto" and operator.name.startswith("conv")
    has_gradient = has_gradient and binding.has_gradient
    if not (is_asked_for or is_gainful(binding.launch.operation, has_gradient)):
        return Way("it is too small to gain")
    places = {id(tensor): place for place, tensor in enumerate(tensors)}
    picks = [places.get(id(value), -1) for value in own if isinstance(value, Tensor)]
    is_first = result is (results if isinstance(results, Tensor) else results[0])
    is_all = is_first and sorted(picks) == list(range(len(tensors)))
    return Way(None, binding, picks, casts) if is_all else Way()
