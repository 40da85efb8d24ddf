"""Concatenation and the scaled sum, which take a list of inputs."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, ClassVar

from tilewright import post
from tilewright.compat.mkldnn import descriptors, formats
from tilewright.compat.mkldnn.descriptors import OperationDesc, Tensors
from tilewright.compat.mkldnn.enums import data_type
from tilewright.compat.mkldnn.memories import MemoryDesc, as_desc, as_primitive_desc, memory
from tilewright.compat.mkldnn.primitives import At, primitive
from tilewright.compat.mkldnn.translation import Translation, copying
from tilewright.compat.mkldnn.values import axis_of, finite
from tilewright.errors import ArgumentError, DTypeError, ShapeError
from tilewright.operations.elements import FLOAT32, FLOAT64
from tilewright.operations.parameters import is_sequence, show
from tilewright.operations.post_ops import MOST_POST_OPS
from tilewright.operations.specs import Shape, dense

MOST_INPUTS = 4096


class CombiningDesc(OperationDesc):
    inputs: tuple[MemoryDesc, ...]
    output: MemoryDesc

    _setting: ClassVar[str]  # the constructor's parameter between the output and the inputs

    def _define_inputs(self, inputs: Any) -> None:
        self._define(inputs=tuple(as_desc("an input", each) for each in _listed(inputs)))
        if len(types := dict.fromkeys(str(each.data_type) for each in self.inputs)) > 1:
            raise DTypeError(f"the inputs must have one type, got {' and '.join(types)}")

    def _check_inputs(self, but: int | None = None) -> None:
        """All must have the first one's dims, but along one axis."""
        first = self.inputs[0].dims
        for i, each in enumerate(self.inputs):
            pairs = enumerate(zip(each.dims, first, strict=False))
            if each.ndims != len(first) or any(a != b and axis != but for axis, (a, b) in pairs):
                rule = "" if but is None else f". They may differ only along axis {but}."
                raise ShapeError(f"input {i} has dims {each.dims}, but input 0 has {first}{rule}")

    def _define_output(self, output: Any, dims: Shape) -> None:
        usual = dims, self.inputs[0].data_type, "any"
        self._define(output=as_desc("output", usual if output is None else output))
        if self.output.dims != dims:
            raise ShapeError(f"the output has dims {self.output.dims}, but the inputs give {dims}")

    def _inputs(self) -> Tensors:
        return {f"input {i}": each for i, each in enumerate(self.inputs)}

    def _outputs(self) -> Tensors:
        return {"dst": self.output}

    def _best_format(self, name: str, tensor: MemoryDesc) -> formats.format:
        return max((each.format for each in self.inputs), key=list(formats.format).index)


class ConcatDesc(CombiningDesc):
    concat_dimension: int

    _setting = "concat_dimension"

    def __init__(self, output: Any, concat_dimension: int, inputs: Sequence[MemoryDesc]) -> None:
        self._define_inputs(inputs)
        dims = list(self.inputs[0].dims)
        self._define(concat_dimension=axis_of("concat_dimension", concat_dimension, tuple(dims)))
        self._check_inputs(but=self.concat_dimension)
        dims[self.concat_dimension] = self._starts[-1]
        self._define_output(output, tuple(dims))

    @property
    def _starts(self) -> list[int]:
        """Where each input starts along the axis, and then where the last ends."""
        return [0, *accumulate(each.dims[self.concat_dimension] for each in self.inputs)]

    def _best_format(self, name: str, tensor: MemoryDesc) -> formats.format:
        """As in MKL-DNN, a blocked format serves only if the inputs keep to its blocks."""
        chosen = super()._best_format(name, tensor)
        block = formats.layout_of(chosen).block
        sizes = [(size, block(axis)) for each in self.inputs for axis, size in enumerate(each.dims)]
        is_ragged = any(size > whole and size % whole for size, whole in sizes)
        is_cut = any(start % block(self.concat_dimension) for start in self._starts[:-1])
        return formats.plain(tensor.ndims) if is_ragged or is_cut else chosen

    def _translate(self, translation: Translation) -> None:
        y = translation.target("dst")
        for i, (name, start) in enumerate(zip(self._inputs(), self._starts, strict=False)):
            x = translation.source(name)
            starts = tuple(start * (axis == self.concat_dimension) for axis in range(x.spec.ndim))
            translation.add(copying(x, y.part(starts, x.spec.shape)), is_main=not i)


class SumDesc(CombiningDesc):
    scales: tuple[float, ...]

    _setting = "scales"

    def __init__(self, output: Any, scales: Sequence[float], inputs: Sequence[MemoryDesc]) -> None:
        self._define_inputs(inputs)
        if not is_sequence(scales) or len(scales) != len(self.inputs):
            raise ArgumentError(f"scales must list {len(self.inputs)} numbers, got {show(scales)}")
        self._define(scales=tuple(finite("a scale", scale) for scale in scales))
        self._check_inputs()
        self._define_output(output, self.inputs[0].dims)

    def _translate(self, translation: Translation) -> None:
        (x, *others), y = map(translation.source, self._inputs()), translation.target("dst")
        steps = [post.linear(self.scales[0])] if self.scales[0] != 1 else []
        steps += map(post.add, others, self.scales[1:])
        if len(steps) > MOST_POST_OPS:
            is_wide = data_type.s32 in (self.inputs[0].data_type, self.output.data_type)
            total = translation.temporary(dense(y.spec, FLOAT64 if is_wide else FLOAT32))
            while len(steps) > MOST_POST_OPS:
                translation.add(copying(x, total, *steps[:MOST_POST_OPS]))
                x, steps = total, steps[MOST_POST_OPS:]
        translation.add(copying(x, y, *steps), is_main=True)


class CombiningPrimitiveDesc(descriptors.primitive_desc):
    _desc_kind: ClassVar[Any]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        names = ["output", self._desc_kind._setting, "inputs"]
        names = names[len(arguments) + len(keywords) < len(names) :]
        given = dict(zip(names, arguments, strict=False)) | keywords
        if len(arguments) + len(keywords) != len(names) or given.keys() != set(names):
            raise ArgumentError(
                f"it takes ([output,] {', '.join(names[-2:])}); got {len(arguments)} arguments "
                f"and the keywords {list(keywords)}"
            )
        pds = [as_primitive_desc("an input", each) for each in _listed(given.pop("inputs"))]
        desc = self._desc_kind(**{"output": None} | given, inputs=[pd.desc() for pd in pds])
        self._start(desc, None, pds[0].get_engine(), None)


class Combining(primitive):
    def __init__(
        self, pd: CombiningPrimitiveDesc, inputs: Sequence[memory | primitive | At], output: memory
    ) -> None:
        super().__init__(pd, *_listed(inputs), output)


class concat(Combining):
    """concat(pd, inputs, output). Its gradient is a `reorder` from a `view` for each input."""

    class primitive_desc(CombiningPrimitiveDesc, of=ConcatDesc):
        """primitive_desc([output,] concat_dimension, inputs), on the first input's engine."""


class sum(Combining):
    """sum(pd, inputs, output). The output may be any of the inputs."""

    class primitive_desc(CombiningPrimitiveDesc, of=SumDesc):
        """primitive_desc([output,] scales, inputs), on the first input's engine."""


def _listed(inputs: Any) -> Sequence[Any]:
    if not isinstance(inputs, list | tuple) or isinstance(inputs, At):
        raise ArgumentError(f"inputs must be a list, got {show(inputs)}")
    if not 1 <= len(inputs) <= MOST_INPUTS:
        raise ArgumentError(f"it takes 1 to {MOST_INPUTS:,} inputs, got {len(inputs):,}")
    return inputs
