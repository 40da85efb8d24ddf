"""All four convolutions as one problem on arrays indexed [n, z, y, x, channel]."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from tilewright.cpu.gemm.panels import Panels
from tilewright.cpu.machine.processor import Machine
from tilewright.kernels.epilogue import operand_strides
from tilewright.kernels.lines import Line
from tilewright.kernels.windows import Axis
from tilewright.language.memory import LONGEST_SHUFFLED_STRIDE
from tilewright.language.module import I32, DType
from tilewright.operations.convolution import ConvBackwardWeights, Convolution, Geometry
from tilewright.operations.specs import Shape
from tilewright.operations.windows import Slide
from tilewright.symbolic.traces import TooSpecific, is_symbolic, nominal

N, Z, Y, X, C = range(5)
CHANNELS_LAST, CHANNELS_FIRST = (N, Z, Y, X, C), (N, C, Z, Y, X)
_SHORT_ROW_VECTORS = 4


@dataclass(frozen=True)
class Problem:
    """target[n, p, g, o] = sum over taps j and inputs i of source[n, p @ j, g, i] * w[j, g, i, o]

    For the gradient of the weights, `target` is dy and is read, and `weights` is written.
    """

    operation: Convolution
    machine: Machine
    source: str
    target: str
    weights: str
    is_prepared: bool
    groups: int
    inputs: int  # the number of channels in one group
    outputs: int
    axes: tuple[Axis, ...]  # n, z, y, x
    strides: Mapping[str, Shape]  # for the source, the target, the bias and the post-ops' arrays
    weight_strides: Shape  # z, y, x, input, output, group
    unit: int = 1  # the elements of x that make a pixel, which a padding mode repeats as one

    @property
    def dtype(self) -> DType:
        """The type of the sums. The arrays may have others."""
        return I32 if self.operation.sums else self.operation.compute_type

    @cached_property
    def nominal(self) -> Problem:
        """The problem that estimates and schedules are made for. It has no symbolic size."""
        return nominal(self)

    def stored(self, name: str) -> DType:
        return self.operation._specs[name].dtype

    def channels(self, name: str) -> int:
        """The number of channels in one group of the source, or of the target."""
        return self.inputs if name == self.source else self.outputs

    def axes_of(self, name: str) -> tuple[Axis, ...]:
        """The axes along which an array is read: the source through the window, and dy as it is."""
        return self.axes if name == self.source else tuple(Axis.plain(a.targets) for a in self.axes)

    def is_converted(self, name: str) -> bool:
        """Whether an array must be accessed by `Pointer.read` and `write`."""
        return name in self.operation._converted

    def lies_ready(self, name: str) -> bool:
        """Whether a plain load gives a vector of an array's channels."""
        return self.has_adjacent_channels(name) and not self.is_converted(name)

    @property
    def is_gradient(self) -> bool:
        return self.weights in self.operation.outputs

    @property
    def lanes(self) -> int:
        return self.machine.target.lanes(self.dtype)

    @cached_property
    def panels(self) -> Panels:
        """How the register tile of a matrix product cuts the outputs of one group."""
        return Panels.choose(self.machine.target, self.dtype, self.outputs)

    @property
    def cells(self) -> Shape:
        return tuple(axis.cells for axis in self.axes)

    @property
    def window(self) -> Shape:
        return tuple(axis.window for axis in self.axes[Z:])

    @property
    def phases(self) -> int:
        return prod(axis.up for axis in self.axes)

    @property
    def phase_taps(self) -> int:
        """The most taps that one target has, and at least 1."""
        return prod(max(1, *(len(phase.offsets) for phase in axis.phases)) for axis in self.axes)

    @property
    def source_pixels(self) -> int:
        return prod(axis.sources for axis in self.axes)

    @property
    def target_pixels(self) -> int:
        return prod(axis.targets for axis in self.axes)

    @property
    def array_bytes(self) -> int:
        """The size of the source and the target together."""
        source = self.source_pixels * self.inputs * self.stored(self.source).itemsize
        target = self.target_pixels * self.outputs * self.stored(self.target).itemsize
        return self.groups * (source + target)

    @property
    def weight_count(self) -> int:
        return prod(self.window) * self.groups * self.inputs * self.outputs

    def order(self, name: str) -> Shape:
        """The order in which to sweep an array: whether its channels or its rows lie closer."""
        along_x, along_channels = map(abs, self.strides[name][X:])
        by_rows = not along_channels or 0 < along_x < along_channels
        return CHANNELS_FIRST if by_rows else CHANNELS_LAST

    def has_adjacent_channels(self, name: str) -> bool:
        return self.groups * self.channels(name) == 1 or self.strides[name][C] == 1


def as_problem(operation: Convolution, machine: Machine, constant: frozenset[str]) -> Problem:
    geometry, specs = operation.geometry, operation._specs
    if is_symbolic(
        [geometry.in_channels, geometry.out_channels, *(s.taps for s in geometry.slides)]
    ):
        raise TooSpecific  # kernels are made for the nominal problem, whose weights must be these
    if isinstance(operation, ConvBackwardWeights):
        target, source, weights = "dy", "x", "dw"
    else:
        source, target, weights = next(iter(operation.inputs)), next(iter(operation.outputs)), "w"

    physical = {name: specs[name].steps for name in (source, target)} | operand_strides(operation)
    logical = {name: geometry.layout.logical(steps, 0) for name, steps in physical.items()}
    if "bias" in specs:
        logical["bias"] = (0, sum(specs["bias"].steps), *[0] * len(geometry.slides))

    w = geometry.weights_layout.logical(specs[weights].steps, 0)
    batch, slides, unit = geometry.batch, dict(enumerate(geometry.slides)), 1
    # Spatial axes go from the slowest in memory to the fastest, after any that are missing.
    space = sorted(slides, key=lambda i: _slowness(logical[source][2 + i]))
    if joint := _pixels_in_rows(
        geometry, space, logical, machine.target.lanes(operation.compute_type)
    ):
        pixel, row, unit = joint
        slides[row] = _by_elements(slides[row], unit)
        logical = {n: (*s[: 2 + row], s[pixel], *s[3 + row :]) for n, s in logical.items()}
        batch, space = batch if pixel else 1, [i for i in space if 2 + i != pixel]
    elif _ends_in_colours(geometry, space[-1]):
        space.insert(0, space.pop())
    missing = 3 - len(space)

    def spatial(strides: Shape) -> Shape:
        return (*[0] * missing, *(strides[2 + i] for i in space))

    make_axis = Axis.adjoint if operation._is_adjoint else Axis.forward
    axes = [make_axis(slides[i]) for i in space]
    if weights == "w" and geometry.padding_mode == "zeros":
        axes = [axis.trimmed() for axis in axes]
    channels = (geometry.in_channels, w[1]), (geometry.out_channels, w[0])
    if operation._is_adjoint:
        channels = channels[::-1]
    (inputs, input_stride), (outputs, output_stride) = channels
    problem = Problem(
        operation=operation,
        machine=machine,
        source=source,
        target=target,
        weights=weights,
        is_prepared=weights in constant,
        groups=geometry.groups,
        inputs=inputs,
        outputs=outputs,
        axes=(Axis.plain(batch), *[Axis()] * missing, *axes),
        strides={name: (s[0], *spatial(s), s[1]) for name, s in logical.items()},
        weight_strides=(*spatial(w), input_stride, output_stride, w[0] * geometry.out_channels),
        unit=unit,
    )
    return _with_long_rows(problem)


def _slowness(stride: int) -> float:
    return -abs(stride) if stride else -float("inf")


def _pixels_in_rows(
    geometry: Geometry, space: Sequence[int], strides: Mapping[str, Shape], lanes: int
) -> tuple[int, int, int] | None:
    """A short fastest axis with no window, such as colours, if it can join the axis around it.

    Gives its logical axis, the spatial one around it, and its size.
    """
    slides = geometry.slides
    if geometry.groups * geometry.in_channels * geometry.out_channels > 1 or is_symbolic(slides):
        return None
    last = slides[space[-1]]
    options = [(0, space[-1], geometry.batch)] if not is_symbolic(geometry.batch) else []
    if len(space) > 1 and Line.forward(last, "zeros").is_plain:
        options.insert(0, (2 + space[-1], space[-2], last.size))
    for pixel, row, unit in options:
        adjoin = all(s[2 + row] == unit * s[pixel] for s in strides.values())
        is_dense = slides[row].stride == 1 and min(slides[row].size, slides[row].outputs) > 1
        if adjoin and is_dense and 1 < unit < _SHORT_ROW_VECTORS * lanes:
            return pixel, row, unit
    return None


def _by_elements(slide: Slide, unit: int) -> Slide:
    """The same windows on a row of elements, of which so many make a pixel."""
    size, taps, stride, *lengths = slide
    return Slide(size * unit, taps, stride, *(length * unit for length in lengths))


def _ends_in_colours(geometry: Geometry, last: int) -> bool:
    """Whether the fastest axis is too short for vectors, and is best taken by slices."""
    slides, channels = geometry.slides, geometry.groups * geometry.in_channels
    is_short = slides[last].taps == 1 and slides[last].size <= LONGEST_SHUFFLED_STRIDE
    return channels == 1 and is_short and any(slide.taps > 1 for slide in slides)


def _with_long_rows(problem: Problem) -> Problem:
    """Join outer axes to x where no window lies across them, as in a pointwise convolution."""
    for outer in (Y, Z, N):
        row, other = problem.axes[X], problem.axes[outer]
        adjoin = all(s[outer] == s[X] * row.targets for s in problem.strides.values())
        if row.is_plain and other.is_plain and (adjoin or row.targets == 1):
            axes = list(problem.axes)
            axes[outer], axes[X] = Axis(), Axis.plain(row.targets * other.targets)
            along = X if row.targets > 1 else outer
            strides = {name: (*s[:X], s[along], s[C]) for name, s in problem.strides.items()}
            problem = replace(problem, axes=tuple(axes), strides=strides)
    return problem
