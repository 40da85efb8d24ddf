"""Operators: their definition in PyTorch, their derivatives, and the way past its dispatcher.

A plain call goes straight to the launch for its signature. Compilers, profilers and other tools
see an operator in `torch.ops.tilewright`, which ends in the same launch.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewright.errors import ArgumentError, UnsupportedError
from tilewright.interop.torch._core.fills import fill
from tilewright.interop.torch._core.launching import Launch
from tilewright.interop.torch._core.signatures import (
    are_plain,
    is_transformed,
    needs_dispatcher,
    signature,
)
from tilewright.interop.torch._core.tensors import Form
from tilewright.operations.operation import Operation
from tilewright.planning.plans import primitives

# How to compute the gradient of each argument. Only those that autograd wants are called.
Gradients: TypeAlias = Mapping[str, Callable[[], Tensor | None]]

OPERATORS: dict[Any, Operator] = {}  # by what stands for each in PyTorch's graphs
# While this is set, operators compute nothing, and add their calls and results to it.
rehearsal: ContextVar[list[tuple[Operator, Sequence[Any], Any]]] = ContextVar("rehearsal")


class Call(NamedTuple):
    """What is kept of a forward call. Each tensor that was not saved is replaced by its `Form`."""

    arguments: list[Any]
    results: Sequence[Tensor]
    needed: Sequence[str]  # the arguments whose gradients autograd wants


class Derivative(NamedTuple):
    """An operator's backward formula and what it needs, as `differentiate` describes them."""

    formula: Callable[..., Gradients]
    saved: Sequence[str] = ()
    linear_kinds: Sequence[str] = ()
    constants: int | None = None
    is_bilinear: bool = False


class Operator:
    """`torch.ops.tilewright.name`, by default with the signature of a function `_name`."""

    def __init__(self, function: Callable[..., Any], name: str = "", schema: str = "") -> None:
        self.function, self.name = function, name or function.__name__.lstrip("_")
        self.derivative = Derivative(self._refuse)
        schema = schema or torch.library.infer_schema(function, mutates_args=())
        defined = torch.library.custom_op(
            f"tilewright::{self.name}",
            self._run,
            mutates_args=(),
            device_types="cpu",
            schema=schema,
        )
        defined.register_fake(function)
        defined.register_autograd(_backward_of_all, setup_context=self._keep_all)
        self.overload = defined._opoverload
        self.schema = self.overload._schema
        self.names = [argument.name for argument in self.schema.arguments]
        self.node: Any = type(f"tilewright_{self.name}", (_Node,), {})
        # Python's `apply` only serves `torch.func`, and takes longer than a small kernel.
        self.apply_node = vars(torch._C._FunctionBase)["apply"].__get__(None, self.node)
        OPERATORS[self.overload] = self

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.overload(*arguments)
        if (calls := rehearsal.get(None)) is not None:
            calls.append((self, arguments, results := self.function(*arguments)))
            return results
        if torch._C._are_functorch_transforms_active():  # PyTorch's definition has no rules for it
            tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
            _refuse_forward_mode(self.name)
            return self.node.apply(Binding(self, arguments), *tensors)
        if not (needs_dispatcher() or is_transformed()) and (found := self.bound(arguments)):
            return found[0].apply(found[1])
        return self.overload(*arguments)

    def bound(self, arguments: Sequence[Any]) -> tuple[Binding, list[Tensor]] | None:
        """The binding for plain arguments, and the tensors among them."""
        key: list[Any] = [self]
        if (tensors := signature(key, arguments)) is None:
            return None
        if (binding := primitives.get(known := tuple(key))) is None:
            if not (are_plain(arguments) and self._has_tensors_in_place(arguments)):
                return None
            primitives.put(known, binding := Binding(self, arguments, is_launched=True))
        return binding, tensors

    def _has_tensors_in_place(self, arguments: Sequence[Any]) -> bool:
        """Whether just those arguments are tensors that should be. If not, PyTorch has rules."""
        pairs = zip(arguments, self.schema.arguments, strict=True)
        return all(
            a is None or isinstance(a, Tensor) == ("Tensor" in str(p.type)) for a, p in pairs
        )

    def _run(self, *arguments: Any) -> Any:
        _refuse_forward_mode(self.name)
        plain = [Tensor.as_subclass(a, Tensor) if isinstance(a, Tensor) else a for a in arguments]
        if (found := self.bound(plain)) is None:
            raise ArgumentError(f"{self.name}: a tensor has had its storage freed")
        return found[0].run(found[1])

    def _keep_all(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        _Node.setup_context(ctx, (Binding(self, inputs), *tensors), output)

    def _refuse(self, *_: Any) -> Gradients:  # every forward operator has another formula
        raise UnsupportedError(
            f"{self.name.removesuffix('_backward')} has no second derivative with these arguments. "
            "Use PyTorch's own operator for that step."
        )


class Binding:
    """A call of an operator less its tensors, which serves all calls of the same signature."""

    def __init__(
        self, operator: Operator, arguments: Sequence[Any], is_launched: bool = False
    ) -> None:
        self.operator, derivative = operator, operator.derivative
        self.arguments = [Form.of(a) if isinstance(a, Tensor) else a for a in arguments]
        self.positions = [i for i, a in enumerate(arguments) if isinstance(a, Tensor)]
        self.has_gradient = any(arguments[i].requires_grad for i in self.positions)
        kind = next((argument for argument in arguments if isinstance(argument, str)), None)
        saved = () if kind in derivative.linear_kinds else derivative.saved
        if derivative.is_bilinear:
            needing = [operator.names[i] for i in self.positions if arguments[i].requires_grad]
            saved = [
                name for name, other in zip(saved, saved[::-1], strict=True) if other in needing
            ]
        self.is_saved = [operator.names[i] in saved for i in self.positions]
        self.launch = Launch(operator.function, arguments) if is_launched else None
        self._has_several = not (self.launch and isinstance(self.launch.results, Tensor))

    def apply(self, tensors: Sequence[Tensor]) -> Any:
        """The results, with a node in autograd's graph if they need one."""
        if self.has_gradient and torch.is_grad_enabled():
            return self.operator.apply_node(self, *tensors)
        return self.run(tensors)

    def run(self, tensors: Sequence[Tensor], *out: Tensor) -> Any:
        if self.launch is None:
            return self.operator.overload(*self._with(self.positions, tensors))
        results = self.launch.run(tensors, out)
        return tuple(results) if self._has_several else results[0]

    def keep(self, ctx: Any, tensors: Sequence[Tensor], output: Any) -> None:
        saved, constants = self.operator.derivative.saved, self.operator.derivative.constants
        results: Sequence[Tensor] = ()
        if constants is not None:
            ctx.mark_non_differentiable(*(results := output[constants:]))
            ctx.set_materialize_grads(False)
        if "result" in saved:
            results = output if isinstance(output, Tensor) else output[0], *results
        ctx.binding = self
        ctx.save_for_backward(*compress(tensors, self.is_saved), *results)

    def gradients(self, ctx: Any, are_needed: Sequence[bool], *given: Any) -> list[Tensor | None]:
        """The gradient of each tensor among the arguments, given those of the results."""
        operator, tensors = self.operator, ctx.saved_tensors
        names = [operator.names[i] for i in self.positions]
        if not (needed := list(compress(names, are_needed)) if given[0] is not None else []):
            return [None] * len(names)
        positions = list(compress(self.positions, self.is_saved))
        call = Call(self._with(positions, tensors), tensors[len(positions) :], needed)
        ways = operator.derivative.formula(call, *given)
        if lacking := [name for name in needed if name not in ways]:
            raise UnsupportedError(f"{operator.name} has no gradient for {lacking[0]}; detach it")
        return [ways[name]() if name in needed else None for name in names]

    def _with(self, positions: Sequence[int], tensors: Sequence[Tensor]) -> list[Any]:
        arguments = self.arguments.copy()
        for position, tensor in zip(positions, tensors, strict=False):
            arguments[position] = tensor
        return arguments


class _Node(torch.autograd.Function):
    """A call in autograd's graph. Each operator has a subclass, which gives its name."""

    generate_vmap_rule = True

    @staticmethod
    def forward(binding: Binding, *tensors: Tensor) -> Any:
        return binding.run(tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        inputs[0].keep(ctx, inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.binding.gradients(ctx, ctx.needs_input_grad[1:], *gradients)


def _backward_of_all(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
    """The gradients for all of an operator's arguments, be they tensors or not."""
    positions, are_needed = ctx.binding.positions, ctx.needs_input_grad
    found = ctx.binding.gradients(ctx, [are_needed[i] for i in positions], *gradients)
    return tuple(map(dict(zip(positions, found, strict=True)).get, range(len(are_needed))))


def _refuse_forward_mode(name: str) -> None:
    if forward_ad._current_level >= 0:  # PyTorch would take the derivative for zero, without a word
        raise UnsupportedError(f"{name} has no forward-mode derivative")


def differentiate(
    operator: Operator,
    *saved: str,
    linear_kinds: Sequence[str] = (),
    constants: int | None = None,
    is_bilinear: bool = False,
) -> Callable[[Callable[..., Gradients]], None]:
    """Decorates an operator's backward formula, which takes a `Call` and the results' gradients.

    Only the tensors named in `saved` are kept for it, and none where the first text among the
    arguments is one of `linear_kinds`. The name "result" stands for the first result. The results
    from position `constants` on have no gradient, and are kept too. With `is_bilinear`, each of two
    tensors is kept only if the other needs a gradient.
    """

    def register(formula: Callable[..., Gradients]) -> None:
        operator.derivative = Derivative(formula, saved, linear_kinds, constants, is_bilinear)

    return register


def joint_gradients(
    forward: Operator,
    kind: type[Operation],
    kept: Sequence[str],
    **allocators: Callable[[Tensor, Tensor], Tensor],
) -> Callable[[Call, Tensor], Gradients]:
    """Define the operator for an operation that computes several gradients, and return its formula.

    The operation takes dy, the arguments of the operator `forward`, and its results named in
    `kept`. It is asked only for the gradients that autograd needs, which come first. An allocator
    has the name of an argument, and makes an uninitialised gradient from dy and that argument.
    """
    names = ["dy", *forward.names, *kept]

    def compute(wanted: str, *values: Any) -> tuple[Tensor, ...]:
        given = dict(zip(names, values, strict=True))
        out = {f"d{name}": allocators[name](given["dy"], given[name]) for name in wanted.split()}
        unused = (given["dy"].new_empty(0) for _ in range(len(allocators) - len(out)))
        return *fill(tuple(out.values()), kind, **given, results=tuple(out)), *unused

    own = str(forward.schema).partition("(")[2].partition(")")[0]
    parameters = ", ".join(["str wanted", "Tensor dy", own, *(f"Tensor? {name}" for name in kept)])
    defined = Operator(
        compute, kind.name, f"({parameters}) -> ({', '.join(['Tensor'] * len(allocators))})"
    )

    def formula(call: Call, dy: Tensor) -> Gradients:
        wanted = [name for name in allocators if name in call.needed]
        results = defined(" ".join(wanted), dy, *call.arguments, *call.results) if wanted else ()
        return computed(wanted, results[: len(wanted)])

    return formula


def computed(names: Sequence[str], gradients: Sequence[Tensor]) -> Gradients:
    """Gradients that are already at hand, in the form that a backward formula returns."""
    by_name = dict(zip(names, gradients, strict=True))
    return {name: partial(by_name.get, name) for name in names}
