"""The pooling kernels and their gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.compat.mps import images, windows
from tilewright.compat.mps.devices import MTLCommandBuffer, instance
from tilewright.compat.mps.encoding import Encoder
from tilewright.compat.mps.enums import MPSImageEdgeMode, MPSNNPaddingMethod
from tilewright.compat.mps.image_kernels import MPSCNNBinaryKernel, MPSCNNKernel
from tilewright.compat.mps.images import MPSImage
from tilewright.compat.mps.kernel import Setting
from tilewright.compat.mps.regions import EVERYTHING, MPSOffset, as_size, crop
from tilewright.compat.mps.windows import AverageWindow, DilatedWindow, Window
from tilewright.errors import ShapeError
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.operations.pad import Pad
from tilewright.operations.parameters import flag
from tilewright.operations.pooling import Pool, PoolBackward
from tilewright.operations.specs import Shape, TensorSpec

_SAMPLE = TensorSpec((1, 4, 2, 2), order="channels_last")


@dataclass(frozen=True)
class MPSNNGradientState:
    """What a forward kernel tells its gradient: the settings that the gradient should take."""

    _settings: dict[str, Any]


class MPSCNNPooling(Window, MPSCNNKernel):
    """The base of the pooling kernels. The destination decides how many windows there are.

    For one that the kernel makes itself, `padding` decides the size and sets `offset` to suit it.
    With a `padding` of None, it has ceil(size / stride) pixels along each axis.
    """

    def result_state(self) -> MPSNNGradientState:
        """The state for the gradient of a pass that was encoded with the present settings."""
        state = {
            "primary_offset": self.clip_rect.origin,
            "source_size": self.clip_rect.size,
            "secondary_offset": self.offset,
            "padding": None,
            "secondary_edge_mode": self.edge_mode,
            "primary_source_feature_channel_offset": self.destination_feature_channel_offset,
            "secondary_source_feature_channel_offset": self.source_feature_channel_offset,
            "secondary_source_feature_channel_max_count": self.source_feature_channel_max_count,
            "destination_feature_channel_offset": self.source_feature_channel_offset,
        }
        counted = {name: n for name, n in self._state().items() if name.startswith("zero_pad")}
        return MPSNNGradientState(state | counted)

    def _sample(self) -> Operation:
        return Pool(_SAMPLE, self._kind, 1)

    def _result_shape(self, *sources: Array) -> Shape:
        count, *sizes, _ = sources[0].shape
        axes = list(zip(sizes, self._spans, self._strides, strict=True))
        method = MPSNNPaddingMethod.size_same if self.padding is None else self.padding
        outputs = [windows.automatic_size(method, *axis) for axis in axes]
        if min(outputs) < 1:
            raise ShapeError(
                f"{self._name}: no window of {tuple(self._spans)} fits an image of {tuple(sizes)}"
            )
        self._assign(offset=self._padded_offset(self.offset, sizes))
        return (self.clip_rect.origin.z + max(1, count - self.offset.z), *outputs)

    def _add(self, encoder: Encoder, destination: Array, *sources: Array) -> None:
        target = crop(destination, self.clip_rect)
        if not target.size:
            return
        source = self._images("the source", sources[0], self.offset.z, len(target))
        x = images.read(encoder, source, images.precision(source, target))
        options = self._options((self.offset.y, self.offset.x), target.shape[1:3], self.edge_mode)
        encoder.add(Pool(x, self._kind, self._taps, **options), x, into=[images.values_in(target)])


class MPSCNNPoolingMax(MPSCNNPooling):
    _kind = "max"


class MPSCNNPoolingAverage(AverageWindow, MPSCNNPooling):
    _kind = "average"


class MPSCNNPoolingL2Norm(MPSCNNPooling):
    """The root of each window's sum of squares."""

    _kind = "l2"


class MPSCNNDilatedPoolingMax(DilatedWindow, MPSCNNPooling):
    _kind = "max"


class MPSCNNGradientKernel(MPSCNNBinaryKernel):
    """The base of the gradients. The primary source is dy, and the secondary the forward input."""

    def encode(
        self,
        command_buffer: MTLCommandBuffer,
        source_gradient: Any,
        source_image: Any,
        gradient_state: Any = None,
        destination_gradient: Any = None,
    ) -> MPSImage:
        """Add the work, and return the destination, given or new. The state may be left out.

        A state overrides the kernel's offsets, edge mode and source size, for this call only.
        """
        if destination_gradient is None and not isinstance(gradient_state, MPSNNGradientState):
            gradient_state, destination_gradient = None, gradient_state
        kernel = self
        if gradient_state is not None:
            state = instance(MPSNNGradientState, f"{self._name}: gradient_state", gradient_state)
            kernel = self.copy()
            kernel._assign(**{n: v for n, v in state._settings.items() if n in self._settings})
        return kernel._encode(command_buffer, destination_gradient, source_gradient, source_image)

    def encode_batch(
        self,
        command_buffer: MTLCommandBuffer,
        source_gradients: Sequence[Any],
        source_images: Sequence[Any],
        gradient_states: Sequence[Any] | None = None,
        destination_gradients: Sequence[Any] | None = None,
    ) -> list[MPSImage]:
        return self._encode_batch(
            command_buffer,
            source_gradient=source_gradients,
            source_image=source_images,
            gradient_state=gradient_states,
            destination_gradient=destination_gradients,
        )


class MPSCNNPoolingGradient(Window, MPSCNNGradientKernel):
    """dy[primary_offset + o] belongs to the window around secondary_offset + o * stride.

    The origin of `clip_rect` gets the gradient of the first window's first pixel in the image.
    With `in_source_coordinates`, each pixel's gradient stays at that pixel's own place.
    """

    source_size = Setting(as_size, EVERYTHING)
    in_source_coordinates = Setting(flag, False)
    _archive_defaults: ClassVar[Mapping[str, Any]] = {
        "padding": None,
        "in_source_coordinates": True,
    }

    @property
    def offset(self) -> MPSOffset:
        """The forward kernel's offset, which is `secondary_offset`."""
        return self.secondary_offset

    @offset.setter
    def offset(self, value: Any) -> None:
        self.secondary_offset = value

    @property
    def edge_mode(self) -> MPSImageEdgeMode:
        """The forward kernel's edge mode, which is `secondary_edge_mode`."""
        return self.secondary_edge_mode

    @edge_mode.setter
    def edge_mode(self, value: Any) -> None:
        self.secondary_edge_mode = value

    def _sample(self) -> Operation:
        return PoolBackward(_SAMPLE, _SAMPLE, self._kind, 1)

    def _result_shape(self, *sources: Array) -> Shape:
        dy, x = sources
        self._assign(secondary_offset=self._padded_offset(self.offset, x.shape[1:3]))
        count = min(len(dy) - self.primary_offset.z, len(x) - self.offset.z, self.source_size.depth)
        return (self.clip_rect.origin.z + max(1, count), *x.shape[1:3])

    def _result_channels(self, *sources: Array) -> int:
        return int(sources[1].shape[3])

    def _add(self, encoder: Encoder, destination: Array, *sources: Array) -> None:
        dy, x = sources
        if dy.shape[3] < x.shape[3]:
            raise ShapeError(
                f"{self._name}: the forward source has (N, H, W, C) {x.shape}, so the gradient "
                f"{dy.shape} needs its channels"
            )
        target = crop(destination, self.clip_rect)
        if not target.size:
            return
        dy, centre = self._gradient_read(dy[..., : x.shape[3]], len(target))
        x = self._images("the forward source", x, self.offset.z, len(target))
        dtype = images.precision(dy, x, target)
        gradient, result = images.read(encoder, dy, dtype), images.values_in(target)
        values = None if self._kind == "average" else images.read(encoder, x, dtype)
        options = self._options(centre, dy.shape[1:3], self.edge_mode)
        operation = PoolBackward(
            gradient, x.shape if values is None else values, self._kind, self._taps, **options
        )
        first = self._first_pixel(x, destination)
        if target.shape == x.shape and not any(first):
            encoder.add(operation, gradient, values, into=[result])
        else:
            (dx,) = encoder.add(operation, gradient, values)
            axes = zip((0, *first, 0), x.shape, target.shape, strict=True)
            widths = [(-min(at, size), min(at, size) + length - size) for at, size, length in axes]
            encoder.add(Pad(dx, widths), dx, into=[result])

    def _first_pixel(self, x: Array, destination: Array) -> Sequence[int]:
        """The row and the column of x whose gradient goes to the origin of `clip_rect`."""
        origin, size = self.clip_rect
        is_unclipped = origin[:2] == (0, 0) and size[:2] == EVERYTHING[:2]
        if self.in_source_coordinates or (is_unclipped and destination.shape[1:3] == x.shape[1:3]):
            return origin.y, origin.x
        centre = self.offset.y, self.offset.x
        return [max(at - span // 2, 0) for at, span in zip(centre, self._spans, strict=True)]

    def _gradient_read(self, dy: Array, count: int) -> tuple[Array, tuple[int, int]]:
        """The part of dy that counts, and the centre of its first window."""
        (x, y, z), (width, height, depth) = self.primary_offset, self.source_size
        dy = self._images("the gradient", dy[: z + depth], z, count)
        part = dy[:, max(y, 0) : max(y + height, 0), max(x, 0) : max(x + width, 0)]
        skipped_y, skipped_x = max(-y, 0) * self.stride_y, max(-x, 0) * self.stride_x
        return part, (self.offset.y + skipped_y, self.offset.x + skipped_x)


class MPSCNNPoolingMaxGradient(MPSCNNPoolingGradient):
    _kind = "max"


class MPSCNNPoolingAverageGradient(AverageWindow, MPSCNNPoolingGradient):
    _kind = "average"


class MPSCNNPoolingL2NormGradient(MPSCNNPoolingGradient):
    """dx is the sum of dy * x / y over the windows, in which one with y = 0 gives 0."""

    _kind = "l2"


class MPSCNNDilatedPoolingMaxGradient(DilatedWindow, MPSCNNPoolingGradient):
    _kind = "max"
