"""Activation functions: their descriptor, their kernels, and their place in other kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

from tilewright import post
from tilewright.compat._members import member
from tilewright.compat.mps import images
from tilewright.compat.mps.devices import MTLDevice, instance
from tilewright.compat.mps.encoding import Argument, Data, Encoder
from tilewright.compat.mps.enums import MPSCNNNeuronType
from tilewright.compat.mps.gradients import PointwiseGradient
from tilewright.compat.mps.kernel import MPSKernel
from tilewright.compat.mps.regions import positive
from tilewright.compat.mps.resources import numbers_in
from tilewright.compat.mps.settings import Numbers, Setting
from tilewright.compat.mps.windows import ForwardKernel
from tilewright.errors import ArgumentError, ShapeError
from tilewright.operations.elements import FLOAT32
from tilewright.operations.elementwise import Elementwise, ElementwiseBackward
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.operations.parameters import real
from tilewright.operations.post_ops import PostOp
from tilewright.operations.specs import TensorSpec


class _Formula(NamedTuple):
    post_op: Callable[..., PostOp]
    defaults: tuple[float, ...] = ()  # of the parameters that it takes: a, b and then c


def _base(c: float) -> float:
    """The base of an exponential or a logarithm. MPS writes e as -1."""
    return math.e if c == -1 else c


_FORMULAS: Mapping[str, _Formula] = {
    "relu": _Formula(post.relu, (0,)),
    "linear": _Formula(post.linear, (1, 0)),
    "sigmoid": _Formula(post.sigmoid),
    "hard_sigmoid": _Formula(post.hard_sigmoid, (0.2, 0.5)),
    "tanh": _Formula(post.tanh, (1, 1)),
    "absolute": _Formula(post.abs),
    "soft_plus": _Formula(post.softplus, (1, 1)),
    "soft_sign": _Formula(post.softsign),
    "elu": _Formula(post.elu, (1,)),
    "relun": _Formula(lambda a, b: post.bounded_relu(b, a), (1, 6)),
    "power": _Formula(lambda a, b, c: post.power(c, a, b), (1, 0, 1)),
    "exponential": _Formula(lambda a, b, c: post.exp(_base(c), a, b), (1, 0, -1)),
    "logarithm": _Formula(lambda a, b, c: post.log(_base(c), a, b), (1, 0, -1)),
    "gelu": _Formula(post.gelu),
}


def _defaults(kind: MPSCNNNeuronType) -> tuple[float, ...]:
    return _FORMULAS[kind.name].defaults if kind.name in _FORMULAS else ()


@dataclass(slots=True)
class MPSNNNeuronDescriptor:
    """A function and its parameters. Those left out have the header's defaults for the type."""

    neuron_type: MPSCNNNeuronType | str = MPSCNNNeuronType.none
    a: float | None = None
    b: float | None = None
    c: float | None = None
    data: Any = None  # PReLU's slope for each channel

    def __post_init__(self) -> None:
        self.neuron_type = member(MPSCNNNeuronType, "neuron_type", self.neuron_type)
        for name, default in zip("abc", (*_defaults(self.neuron_type), 0, 0, 0), strict=False):
            value = getattr(self, name)
            setattr(self, name, real(name, default if value is None else value))

    @classmethod
    def prelu(cls, data: Any) -> Self:
        return cls(MPSCNNNeuronType.prelu, data=data)


class Activated(MPSKernel):
    """The base of the kernels that end in a neuron."""

    neuron_type = Setting(partial(member, MPSCNNNeuronType), MPSCNNNeuronType.none, fixed=True)
    neuron_parameter_a = Setting(real, 0.0, fixed=True)
    neuron_parameter_b = Setting(real, 0.0, fixed=True)
    neuron_parameter_c = Setting(real, 0.0, fixed=True)

    def _post_ops(self, slopes: Array | None = None) -> list[PostOp]:
        if slopes is not None:
            return [post.prelu(slopes)]
        if not self.neuron_type:
            return []
        post_op, defaults = _FORMULAS[self.neuron_type.name]
        numbers = self.neuron_parameter_a, self.neuron_parameter_b, self.neuron_parameter_c
        return [post_op(*numbers[: len(defaults)])]


class Fused(Activated):
    """The base of the kernels that take their neuron from a descriptor, and so may have PReLU."""

    neuron_slopes = Numbers()

    @property
    def fused_neuron_descriptor(self) -> MPSNNNeuronDescriptor:
        numbers = self.neuron_parameter_a, self.neuron_parameter_b, self.neuron_parameter_c
        return MPSNNNeuronDescriptor(self.neuron_type, *numbers, self.neuron_slopes)

    def _take_neuron(self, descriptor: MPSNNNeuronDescriptor | None) -> None:
        if descriptor is None:
            return
        instance(MPSNNNeuronDescriptor, f"{self._name}: the neuron descriptor", descriptor)
        self._assign(
            neuron_type=descriptor.neuron_type,
            neuron_parameter_a=descriptor.a,
            neuron_parameter_b=descriptor.b,
            neuron_parameter_c=descriptor.c,
        )
        if self.neuron_type is MPSCNNNeuronType.prelu and descriptor.data is not None:
            slopes = numbers_in(f"{self._name}: PReLU's slopes", descriptor.data, FLOAT32)
            self._assign(neuron_slopes=slopes)

    def _settle(self) -> None:
        if (self.neuron_type is MPSCNNNeuronType.prelu) != (self.neuron_slopes is not None):
            raise ArgumentError(
                f"{self._name}: prelu, and no other neuron, needs a slope for each channel. "
                "Use MPSNNNeuronDescriptor.prelu(slopes)."
            )

    def _check_slopes(self, slopes: Array | None, channels: int) -> None:
        if slopes is not None and len(slopes) != channels:
            raise ShapeError(f"{self._name} has {len(slopes)} slopes for {channels} channels")


class _Neuron(Fused):
    def __init__(self, device: MTLDevice, neuron_descriptor: MPSNNNeuronDescriptor) -> None:
        super().__init__(device)
        name = f"{self._name}: neuron_descriptor"
        self._take_neuron(instance(MPSNNNeuronDescriptor, name, neuron_descriptor))
        self._settle()

    @property
    def a(self) -> float:
        return self.neuron_parameter_a

    @property
    def b(self) -> float:
        return self.neuron_parameter_b

    @property
    def c(self) -> float:
        return self.neuron_parameter_c

    @property
    def data(self) -> Array | None:
        return self.neuron_slopes

    def _constants(self) -> Sequence[Argument]:
        return [self.neuron_slopes]


class MPSCNNNeuron(_Neuron, ForwardKernel):
    """The function of a descriptor, applied to each element."""

    _kind = "neuron"

    def _sample(self) -> Operation:
        return Elementwise(TensorSpec((4,)), "relu")

    def _fill(self, encoder: Encoder, target: Array, source: Array, *constants: Any) -> None:
        self._check_slopes(slopes := constants[0], target.shape[3])
        x = images.values_in(self._under(encoder, target, source))
        encoder.map(x, *self._post_ops(slopes), into=images.values_in(target))


class MPSCNNNeuronGradient(_Neuron, PointwiseGradient):
    _kind = "neuron_backward"

    def _sample(self) -> Operation:
        return ElementwiseBackward(TensorSpec((4,)), TensorSpec((4,)), "relu")

    def _operation(self, dy: Data, x: Data, *constants: Any) -> Operation:
        self._check_slopes(slopes := constants[0], x.shape[3])
        return ElementwiseBackward(dy, x, self._post_ops(slopes))


class _OneNeuron(MPSCNNNeuron):
    """The base of the neurons of one type, which is their `_kind`."""

    def __init__(
        self,
        device: MTLDevice,
        a: float | None = None,
        b: float | None = None,
        c: float | None = None,
    ) -> None:
        wanted = "abc"[: len(_FORMULAS[self._kind].defaults)]
        given = "".join(name for name, n in zip("abc", (a, b, c), strict=True) if n is not None)
        if given != wanted:
            raise ArgumentError(
                f"{self._name} takes ({', '.join(['device', *wanted])}), "
                f"got ({', '.join(['device', *given])})"
            )
        super().__init__(device, MPSNNNeuronDescriptor(self._kind, a, b, c))


class MPSCNNNeuronPReLU(MPSCNNNeuron):
    """x where x >= 0, else a[channel] * x."""

    _kind = "prelu"

    def __init__(self, device: MTLDevice, a: Any, count: int | None = None) -> None:
        super().__init__(device, MPSNNNeuronDescriptor.prelu(a))
        if count is not None:
            self._check_slopes(self.neuron_slopes, positive(f"{self._name}: count", count))


class MPSCNNNeuronReLU(_OneNeuron):
    """x where x >= 0, else a * x."""

    _kind = "relu"


class MPSCNNNeuronReLUN(_OneNeuron):
    """The lesser of b and `MPSCNNNeuronReLU`."""

    _kind = "relun"


class MPSCNNNeuronLinear(_OneNeuron):
    """a * x + b."""

    _kind = "linear"


class MPSCNNNeuronSigmoid(_OneNeuron):
    """1 / (1 + e**-x)."""

    _kind = "sigmoid"


class MPSCNNNeuronHardSigmoid(_OneNeuron):
    """a * x + b, limited to [0, 1]."""

    _kind = "hard_sigmoid"


class MPSCNNNeuronTanH(_OneNeuron):
    """a * tanh(b * x)."""

    _kind = "tanh"


class MPSCNNNeuronAbsolute(_OneNeuron):
    """|x|."""

    _kind = "absolute"


class MPSCNNNeuronSoftPlus(_OneNeuron):
    """a * log(1 + e**(b * x))."""

    _kind = "soft_plus"


class MPSCNNNeuronSoftSign(_OneNeuron):
    """x / (1 + |x|)."""

    _kind = "soft_sign"


class MPSCNNNeuronELU(_OneNeuron):
    """x where x >= 0, else a * (e**x - 1)."""

    _kind = "elu"


class MPSCNNNeuronPower(_OneNeuron):
    """(a * x + b) ** c."""

    _kind = "power"


class MPSCNNNeuronExponential(_OneNeuron):
    """c ** (a * x + b), where c = -1 means e."""

    _kind = "exponential"


class MPSCNNNeuronLogarithm(_OneNeuron):
    """The logarithm of a * x + b to the base c, where c = -1 means e."""

    _kind = "logarithm"
