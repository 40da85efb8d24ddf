"""The base of the gradient kernels: which part of dy counts, and where dx goes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.compat.mps import images
from tilewright.compat.mps.devices import MTLCommandBuffer, instance
from tilewright.compat.mps.encoding import Data, Encoder
from tilewright.compat.mps.enums import MPSImageEdgeMode
from tilewright.compat.mps.image_kernels import MPSCNNBinaryKernel
from tilewright.compat.mps.images import MPSImage
from tilewright.compat.mps.regions import EVERYTHING, MPSOffset, as_size, crop
from tilewright.compat.mps.settings import Setting
from tilewright.compat.mps.windows import MPSNNGradientState, Window
from tilewright.errors import ShapeError
from tilewright.operations.elements import DType
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.operations.pad import Pad, PadBackward
from tilewright.operations.parameters import flag
from tilewright.operations.specs import Shape
from tilewright.operations.windows import Pads, flat


class Given(NamedTuple):
    """What a gradient is computed from."""

    dy: Array  # the part that counts
    x: Array  # as many images of the secondary source
    skipped: tuple[int, int]  # the rows and the columns of results that come before that part
    dtype: DType  # to compute in


class MPSCNNGradientKernel(Window, MPSCNNBinaryKernel):
    """The base of the gradients. The primary source is dy, and the secondary the forward input.

    dy[primary_offset + o] belongs to the window around secondary_offset + o * stride. The origin
    of `clip_rect` gets the gradient of the first window's first pixel in the image. With
    `in_source_coordinates`, each pixel's gradient stays at that pixel's own place.
    """

    source_size = Setting(as_size, EVERYTHING)
    in_source_coordinates = Setting(flag, False)

    _state_class: type[MPSNNGradientState] = MPSNNGradientState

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
        if gradient_state is None:
            return self._encode(command_buffer, destination_gradient, source_gradient, source_image)
        state = instance(self._state_class, f"{self._name}: gradient_state", gradient_state)
        return self._twin(state._settings)._encode_with(
            state, command_buffer, destination_gradient, source_gradient, source_image
        )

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

    def _encode_with(
        self, state: Any, command_buffer: MTLCommandBuffer, result: Any, *given: Any
    ) -> MPSImage:
        """Encode a kernel that has taken on the settings of the state."""
        return self._encode(command_buffer, result, *given)

    def _gradient(self, encoder: Encoder, into: Data | None, given: Given, *constants: Any) -> Data:
        """Add the work for the gradient of all of x, and return it. It goes `into` an array."""
        raise NotImplementedError

    def _gradient_channels(self, x: Array) -> int:
        """The number of channels that the forward kernel wrote."""
        return int(x.shape[3])

    def _result_shape(self, *sources: Array) -> Shape:
        dy, x = sources
        return self.clip_rect.origin.z + self._image_count(dy, x), *x.shape[1:3]

    def _image_count(self, dy: Array, x: Array) -> int:
        """The number of images that both sources have from their offsets on."""
        count = min(len(dy) - self.primary_offset.z, len(x) - self.offset.z, self.source_size.depth)
        return max(1, count)

    def _result_settings(self, *sources: Array) -> dict[str, Any]:
        return {"secondary_offset": self._padded_offset(self.offset, sources[1].shape[1:3])}

    def _result_channels(self, *sources: Array) -> int:
        return int(sources[1].shape[3])

    def _add(self, encoder: Encoder, destination: Array, *sources: Any) -> None:
        dy, x, *constants = sources
        target = crop(destination, self.clip_rect)
        if not target.size:
            return
        given, result = self._given(dy, x, target), images.values_in(target)
        first, shape = self._first_pixel(x, destination), given.x.shape
        if not given.dy.size:
            encoder.clear(result)
        elif target.shape == shape and not any(first):
            self._gradient(encoder, result, given, *constants)
        else:
            dx = self._gradient(encoder, None, given, *constants)
            widths = images.margins(first, target.shape[1:3], shape)
            encoder.add(Pad(dx, widths), dx, into=[result])

    def _given(self, dy: Array, x: Array, like: Array) -> Given:
        """The parts of the sources that give the gradient of as many images as `like` has."""
        if dy.shape[3] < (channels := self._gradient_channels(x)):
            raise ShapeError(
                f"{self._name}: the forward source has (N, H, W, C) {x.shape}, so the gradient "
                f"{dy.shape} needs its channels: {channels}"
            )
        (left, top, z), (width, height, depth) = self.primary_offset, self.source_size
        dy = self._images("the gradient", dy[: z + depth, ..., :channels], z, len(like))
        part = dy[:, max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
        x = self._images("the forward source", x, self.offset.z, len(like))
        return Given(part, x, (max(-top, 0), max(-left, 0)), images.precision(dy, x, like))

    def _centre(self, given: Given) -> tuple[int, int]:
        """The row and the column of x around which the window of dy's first pixel lies."""
        rows, columns = given.skipped
        return self.offset.y + rows * self.stride_y, self.offset.x + columns * self.stride_x

    def _first_pixel(self, x: Array, destination: Array) -> Sequence[int]:
        """The row and the column of x whose gradient goes to the origin of `clip_rect`."""
        origin, size = self.clip_rect
        is_unclipped = origin[:2] == (0, 0) and size[:2] == EVERYTHING[:2]
        if self.in_source_coordinates or (is_unclipped and destination.shape[1:3] == x.shape[1:3]):
            return origin.y, origin.x
        centre = self.offset.y, self.offset.x
        return [max(at - span // 2, 0) for at, span in zip(centre, self._spans, strict=True)]

    def _folded(self, encoder: Encoder, gradient: Data, widths: Pads, into: Data | None) -> Data:
        """The gradient of an image, from that of a region with these margins."""
        mode = images.PADDING_MODES[self.edge_mode]
        return encoder.add(PadBackward(gradient, widths, mode=mode), gradient, into=[into])[0]


class PointwiseGradient(MPSCNNGradientKernel):
    """The base of the gradients of kernels whose window is one pixel."""

    def _operation(self, dy: Data, x: Data, *constants: Any) -> Operation:
        """The gradient for pixels that lie over each other. It takes these same arrays."""
        raise NotImplementedError

    def _gradient(self, encoder: Encoder, into: Data | None, given: Given, *constants: Any) -> Data:
        first, sizes = self._centre(given), given.dy.shape[1:3]
        under = images.region(encoder, given.x, first, sizes, self.edge_mode)
        dy, x = (images.read(encoder, pixels, given.dtype) for pixels in (given.dy, under))
        operation = self._operation(dy, x, *constants)
        inputs = dy, x, *constants
        widths = images.margins(first, sizes, given.x.shape)
        if not any(flat(widths)):
            return encoder.add(operation, *inputs, into=[into])[0]
        return self._folded(encoder, encoder.add(operation, *inputs)[0], widths, into)
