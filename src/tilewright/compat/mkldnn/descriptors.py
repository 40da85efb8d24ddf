"""The bases of operation descriptors and primitive descriptors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeAlias

from tilewright.compat._members import member
from tilewright.compat.mkldnn import formats
from tilewright.compat.mkldnn.attributes import primitive_attr
from tilewright.compat.mkldnn.copying import Copyable
from tilewright.compat.mkldnn.engines import engine, engine_for
from tilewright.compat.mkldnn.enums import FLOATS, data_type, query
from tilewright.compat.mkldnn.errors import NotRequired, as_mkldnn_errors, expect
from tilewright.compat.mkldnn.memories import MemoryDesc, MemoryPrimitiveDesc, as_desc
from tilewright.compat.mkldnn.translation import Place, Translation
from tilewright.compat.mkldnn.values import Value, register
from tilewright.errors import ArgumentError, ShapeError, UnsupportedError
from tilewright.operations.elements import DType
from tilewright.operations.parameters import integer, show
from tilewright.planning import saving
from tilewright.planning.plans import plans
from tilewright.runtime.plan import Plan

Tensors: TypeAlias = dict[str, MemoryDesc]

_DATA = ("src", "dst", "diff_dst", "diff_src")
_STATISTICS = ("mean", "variance")


class OperationDesc(Value):
    """What to compute. Tensors go by MKL-DNN's names for them, such as "diff_dst"."""

    _needs_workspace: ClassVar[bool] = True  # whether a backward pass cannot do without its own

    def _inputs(self) -> Tensors:
        """The input tensors, in the order in which the primitive's constructor takes them."""
        raise NotImplementedError

    def _outputs(self) -> Tensors:
        raise NotImplementedError

    def _translate(self, translation: Translation) -> None:
        raise NotImplementedError

    def _problem(self) -> dict[str, Any]:
        """What a backward pass and its hint must agree on."""
        return {}

    def _attribute_uses(self) -> Collection[str]:
        return ()

    def _best_format(self, name: str, tensor: MemoryDesc) -> formats.format:
        return formats.best_for_data(tensor.ndims)

    def _plans(self, translation: Translation, on: engine) -> list[Plan]:
        return plans(translation.main.operation, on._engine)


class PairDesc(OperationDesc):
    """The base of operations with descriptors for a source and a result, or for their gradients."""

    @property
    def _src(self) -> MemoryDesc:
        return self._either("src_desc")

    @property
    def _dst(self) -> MemoryDesc:
        return self._either("dst_desc")

    def _either(self, name: str) -> MemoryDesc:
        found: MemoryDesc = vars(self).get(name) or vars(self)[f"diff_{name}"]
        return found


class DataDesc(OperationDesc):
    """The base of operations whose source and result share one descriptor, as do the gradients."""

    data_desc: MemoryDesc
    diff_data_desc: MemoryDesc  # only in a backward pass

    def _define_gradient(self, given: Any, name: str = "diff_data_desc") -> None:
        gradient, data = as_desc(name, given), self.data_desc
        if gradient.dims != data.dims:
            raise ShapeError(f"the gradient has dims {gradient.dims}, but the data {data.dims}")
        self._define(**{name: gradient})

    def _gradient_places(
        self, translation: Translation, data: str = "src", dtype: DType | None = None
    ) -> tuple[Place, Place, Place]:
        """Check the types of a backward pass, and return the places of dy, the data and dx."""
        for name in (data, "diff_dst"):
            require_type(name, translation.tensors[name], FLOATS, "in a gradient")
        dy, x = translation.source("diff_dst", dtype), translation.source(data, dtype)
        return dy, x, translation.target("diff_src", dtype)


@dataclass
class State:
    """An open primitive descriptor."""

    desc: OperationDesc
    attr: primitive_attr
    engine: engine
    hint: State | None
    translation: Translation
    plans: list[Plan]
    position: int = 0

    @property
    def plan(self) -> Plan:
        return self.plans[self.position]

    @property
    def names(self) -> list[str]:
        """The names of the plans. Variants of one kernel are numbered, as in "winograd:2"."""
        names = [plan.name for plan in self.plans]
        counts = (names[: i + 1].count(name) for i, name in enumerate(names))
        return [f"{name}:{n}" if n > 1 else name for name, n in zip(names, counts, strict=True)]

    def key(self) -> tuple[object, ...]:
        return self.desc, self.attr, self.engine, self.translation.tensors, self.position


def _accessor(name: str) -> Callable[[primitive_desc], MemoryPrimitiveDesc]:
    """Make a method such as `src_primitive_desc`, which describes one tensor."""

    def method(self: primitive_desc) -> MemoryPrimitiveDesc:
        return self._tensor(name)

    method.__name__, method.__doc__ = f"{name}_primitive_desc", f"How {name} must lie."
    return method


class primitive_desc(Copyable):
    """A descriptor with every format chosen, and one of the plans that can compute it.

    Two are equal if they compute the same in the same formats, by the same plan. After `close()`,
    or a `with` block, any use raises; the primitives that were made from it still run.
    """

    _desc_kind: ClassVar[type[OperationDesc]]
    _hint_kind: ClassVar[type[primitive_desc] | None] = None
    _state: State | None

    src_primitive_desc = _accessor("src")
    weights_primitive_desc = _accessor("weights")
    bias_primitive_desc = _accessor("bias")
    mean_primitive_desc = _accessor("mean")
    variance_primitive_desc = _accessor("variance")
    dst_primitive_desc = _accessor("dst")
    workspace_primitive_desc = _accessor("workspace")
    diff_src_primitive_desc = _accessor("diff_src")
    diff_weights_primitive_desc = _accessor("diff_weights")
    diff_bias_primitive_desc = _accessor("diff_bias")
    diff_dst_primitive_desc = _accessor("diff_dst")

    def __init_subclass__(
        cls, of: type[OperationDesc] | None = None, hint: type[primitive_desc] | None = None
    ) -> None:
        if of is None:  # a caller's own subclass
            return
        cls._desc_kind, cls._hint_kind = of, hint
        register(of)
        saving.register(
            f"mkldnn.{cls.__qualname__}",
            cls,
            lambda pd: _saved_fields(pd._open()),
            lambda engine, **fields: cls._restore(engine_for(engine), **fields),
            takes_engine=True,
        )

    def __init__(self, desc: OperationDesc, *arguments: Any, **keywords: Any) -> None:
        """(desc, [attr,] engine), and then for a backward pass `hint_fwd_pd`."""
        if not hasattr(self, "_desc_kind"):
            raise ArgumentError("use that of a primitive, such as convolution_forward's")
        self._start(desc, **self._by_name(arguments, keywords))

    def get_engine(self) -> engine:
        return self._open().engine

    def get_primitive_attr(self) -> primitive_attr:
        """A copy of the attributes."""
        return copy(self._open().attr)

    def impl_info_str(self) -> str:
        """The name of the present plan."""
        state = self._open()
        return state.names[state.position]

    def next_impl(self) -> bool:
        """Move on to the next cheapest plan. At the last, stay there and return False."""
        state = self._open()
        has_next = state.position + 1 < len(state.plans)
        state.position += has_next
        return has_next

    def query_mpd(self, what: query | str, idx: int = 0) -> MemoryPrimitiveDesc:
        """A tensor's memory primitive descriptor. An absent one raises, with `not_required`."""
        with as_mkldnn_errors(f"{self._name}.query_mpd"):
            what, idx = member(query, "what", what), integer("idx", idx, least=0)
        names = _answers(what, self._open().desc)
        return self._tensor(names[idx] if idx < len(names) else f"{what} {idx}")

    def close(self) -> None:
        self._state = None

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, primitive_desc):
            return NotImplemented
        if self._state is None or other._state is None:
            return self is other
        return self._state.key() == other._state.key()

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        state = self._open()
        return _unpickle, (type(self), state.engine, _saved_fields(state), self.impl_info_str())

    def __repr__(self) -> str:
        return f"<{self._name}: {self.impl_info_str() if self._state else 'closed'}>"

    @property
    def _name(self) -> str:
        return type(self).__qualname__

    def _new_handle(self) -> Self:
        """A copy that `next_impl` and `close` of the original do not reach."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _state=replace(self._open()))
        return twin

    def _open(self) -> State:
        if self._state is None:
            with as_mkldnn_errors(self._name):
                raise ArgumentError("it was closed, and cannot be used any more")
        return self._state

    def _tensor(self, name: str) -> MemoryPrimitiveDesc:
        state = self._open()
        if name not in (tensors := state.translation.tensors):
            raise NotRequired(f"{self._name} has no {name}, only {', '.join(tensors)}")
        return MemoryPrimitiveDesc(tensors[name], state.engine)

    def _by_name(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        names = ["engine", "hint_fwd_pd"] if self._hint_kind else ["engine"]
        usage = f"it takes (desc, [attr,] {', '.join(names)})"
        if arguments and (arguments[0] is None or isinstance(arguments[0], primitive_attr)):
            keywords, arguments = keywords | {"attr": arguments[0]}, arguments[1:]
        given = [*names[: len(arguments)], *keywords.keys() - {"attr"}]
        if len(arguments) > len(names) or sorted(given) != names:
            got = [type(argument).__qualname__ for argument in arguments]
            raise ArgumentError(f"{usage}; after desc and attr it got {[*got, *keywords]}")
        named = dict(zip(names, arguments, strict=False)) | keywords
        return {"attr": named.get("attr"), "on": named["engine"], "hint": named.get("hint_fwd_pd")}

    def _start(self, desc: Any, attr: Any, on: Any, hint: Any) -> None:
        desc, on = expect("desc", desc, self._desc_kind), expect("engine", on, engine)
        attr = primitive_attr() if attr is None else copy(expect("attr", attr, primitive_attr))
        if refused := attr._uses.difference(desc._attribute_uses()):
            raise UnsupportedError(f"it cannot apply {' or '.join(sorted(refused))}")
        forward = self._checked_hint(desc, hint) if self._hint_kind else None
        translation = Translation(_settled(desc, forward), attr)
        desc._translate(translation)
        self._state = State(desc, attr, on, forward, translation, desc._plans(translation, on))
        self._hash = hash(desc)

    def _checked_hint(self, desc: OperationDesc, hint: Any) -> State | None:
        assert self._hint_kind is not None
        forward = None if hint is None else expect("hint_fwd_pd", hint, self._hint_kind)._open()
        theirs = (forward.desc if forward else desc)._problem()
        for name, own in desc._problem().items():
            if (other := theirs[name]) != own:
                raise ArgumentError(
                    f"hint_fwd_pd is for another problem: it has {name} {other}, not {own}"
                )
        has_workspace = forward and "workspace" in forward.translation.tensors
        if "workspace" in desc._inputs() and desc._needs_workspace and not has_workspace:
            raise ArgumentError(
                "it reads a workspace, so hint_fwd_pd must be a forward_training pass that has one"
            )
        return forward

    @classmethod
    def _restore(cls, on: engine, desc: Any, attr: Any, hint: Any = None) -> Self:
        if hint is not None and cls._hint_kind is None:
            raise ArgumentError(f"only a backward pass has a hint, got {show(hint)}")
        forward = cls._hint_kind and hint and cls._hint_kind._restore(on, *hint)
        restored = cls.__new__(cls)
        with as_mkldnn_errors(restored._name):
            restored._start(desc, attr, on, forward)
        return restored


def require_type(name: str, tensor: MemoryDesc, allowed: Collection[data_type], why: str) -> None:
    if tensor.data_type not in allowed:
        types = " or ".join(map(str, dict.fromkeys(allowed)))
        raise UnsupportedError(f"{name} has type {tensor.data_type}, but must be {types} {why}")


def _settled(desc: OperationDesc, hint: State | None) -> Tensors:
    """The tensors, with `any` as the hint's format, else the other data's, else the best one."""
    tensors = desc._inputs() | desc._outputs()
    forward: Mapping[str, MemoryDesc] = hint.translation.tensors if hint else {}
    given = [tensors[name] for name in _DATA if name in tensors and not tensors[name]._is_any]
    plain = [tensor for tensor in given if not tensor._layout.blocks]
    for name, tensor in tensors.items():
        if tensor._is_any:
            like = forward.get(name.removeprefix("diff_"))
            if like is None and plain and name in (*_DATA, "workspace"):
                like = plain[0]
            fits = like is not None and like.ndims == tensor.ndims
            chosen = like.format if like and fits else desc._best_format(name, tensor)
            tensors[name] = MemoryDesc(tensor.dims, tensor.data_type, chosen)
    return tensors


def _answers(what: query, desc: OperationDesc) -> list[str]:
    """The tensors that a query's indices stand for."""
    inputs, outputs, name = desc._inputs(), desc._outputs(), what.name.removesuffix("_pd")
    if what in (query.input_pd, query.output_pd):
        return list(inputs if what is query.input_pd else outputs)
    if what in (query.src_pd, query.dst_pd):
        beside = inputs if what is query.src_pd else outputs
        return [name, *(other for other in _STATISTICS if other in beside)]
    return [name, name.replace("weights", "bias")] if name.endswith("weights") else [name]


def _saved_fields(state: State) -> dict[str, Any]:
    hint = {"hint": (state.hint.desc, state.hint.attr)} if state.hint else {}
    return {"desc": state.desc, "attr": state.attr, **hint}


def _unpickle(
    kind: type[primitive_desc], on: engine, fields: dict[str, Any], plan: str
) -> primitive_desc:
    """A primitive descriptor at the pickled plan if this machine has it, else the cheapest."""
    restored = kind._restore(on, **fields)
    state = restored._open()
    state.position = state.names.index(plan) if plan in state.names else 0
    return restored
