"""oneDNN's pooling and its gradient, on data in the memory order that it is given in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.harness import Array
from benchmarks.peers import onednn
from benchmarks.peers.onednn import Argument

_ALGORITHMS = {"max": 511, "average with padding": 767, "average": 1023}


@dataclass(frozen=True)
class Pooling:
    """Its y lies as dy does. As everywhere in oneDNN, dense windows have a dilation of 0."""

    algorithm: str
    x: Array
    dy: Array
    stride: Sequence[int]
    size: Sequence[int]
    dilation: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]

    def forward(self) -> onednn.Primitive:
        plan = onednn.plan("pooling_forward", onednn.INFERENCE, *self._operands())
        return onednn.Primitive(plan, {Argument.SRC: self.x})

    def training_passes(self) -> tuple[onednn.Primitive, onednn.Primitive]:
        """Forward and backward. The first has run once, to fill the workspace of a maximum."""
        hint = onednn.plan("pooling_forward", onednn.TRAINING, *self._operands())
        forward = onednn.Primitive(hint, {Argument.SRC: self.x})
        forward()
        inputs: dict[Argument, Array | onednn.Memory] = {Argument.DIFF_DST: self.dy}
        if self.algorithm == "max":
            inputs[Argument.WORKSPACE] = forward.memory[Argument.WORKSPACE]
        plan = onednn.plan("pooling_backward", *self._operands(), hint)
        return forward, onednn.Primitive(plan, inputs)

    def results(self) -> tuple[Array, Array]:
        """y and dx."""
        forward, backward = self.forward(), self.training_passes()[1]
        forward()
        backward()
        y = forward.read(Argument.DST, self.dy.shape)
        return y, backward.read(Argument.DIFF_SRC, self.x.shape)

    def _operands(self) -> tuple[object, ...]:
        window = self.stride, self.size, self.dilation, self.before, self.after
        layouts = onednn.layout_of(self.x), onednn.layout_of(self.dy)
        return _ALGORITHMS[self.algorithm], *layouts, *map(onednn.dims, window)
