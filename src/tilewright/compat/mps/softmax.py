"""Softmax over the channels of each pixel, its logarithm, and their gradients."""

from __future__ import annotations

from typing import Any

from tilewright.compat.mps import images
from tilewright.compat.mps.encoding import Data, Encoder
from tilewright.compat.mps.enums import MPSImageEdgeMode
from tilewright.compat.mps.gradients import PointwiseGradient
from tilewright.compat.mps.windows import ForwardKernel
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.operations.softmax import Softmax, SoftmaxBackward
from tilewright.operations.specs import TensorSpec

SAMPLE = TensorSpec((2, 4))


class _SoftMax(ForwardKernel):
    def _sample(self) -> Operation:
        return Softmax(SAMPLE)

    def _fill(self, encoder: Encoder, target: Array, source: Array, *constants: Any) -> None:
        under = self._under(encoder, target, source)
        x = images.read(encoder, under, images.precision(source, target))
        operation = Softmax(x, log=self._kind == "log_softmax")
        encoder.add(operation, x, into=[images.values_in(target)])

    def _gradient_settings(self) -> dict[str, Any]:
        settings = super()._gradient_settings()
        return settings | {  # the secondary source is this kernel's destination
            "secondary_offset": settings["primary_offset"],
            "secondary_edge_mode": MPSImageEdgeMode.zero,
            "secondary_source_feature_channel_offset": self.destination_feature_channel_offset,
        }


class MPSCNNSoftMax(_SoftMax):
    _kind = "softmax"


class MPSCNNLogSoftMax(_SoftMax):
    _kind = "log_softmax"


class _SoftMaxGradient(PointwiseGradient):
    def _sample(self) -> Operation:
        return SoftmaxBackward(SAMPLE, SAMPLE)

    def _operation(self, dy: Data, x: Data, *constants: Any) -> Operation:
        return SoftmaxBackward(dy, x, log=self._kind == "log_softmax")


class MPSCNNSoftMaxGradient(_SoftMaxGradient):
    """The secondary source is the forward kernel's result, and not its input."""

    _kind = "softmax"


class MPSCNNLogSoftMaxGradient(_SoftMaxGradient):
    """The secondary source is the forward kernel's result, and not its input."""

    _kind = "log_softmax"
