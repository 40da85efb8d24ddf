"""The window that a kernel shares with its gradient, and the base of the kernels that have one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.compat.mps import padding as policies
from tilewright.compat.mps.devices import MTLCommandBuffer, instance
from tilewright.compat.mps.enums import MPSNNPaddingMethod
from tilewright.compat.mps.image_kernels import ImageKernel, MPSCNNKernel
from tilewright.compat.mps.images import MPSImage
from tilewright.compat.mps.padding import MPSNNPadding
from tilewright.compat.mps.regions import MPSOffset, positive
from tilewright.compat.mps.settings import Setting
from tilewright.errors import ArgumentError, ShapeError
from tilewright.operations.intake import Array
from tilewright.operations.specs import Shape
from tilewright.operations.windows import window_span

_OFFSETS = frozenset({"offset", "secondary_offset", "kernel_offset_x", "kernel_offset_y"})


class Window(ImageKernel):
    """A sliding window. Number o is centred on offset + o * stride; an even size leans top left.

    Where the kernel makes its destination, `padding` sets the offset, unless it is None.
    """

    padding = Setting[MPSNNPaddingMethod | MPSNNPadding | None](
        policies.as_padding, MPSNNPaddingMethod.size_same, is_recorded=False
    )
    kernel_width = Setting(positive, 1, fixed=True)
    kernel_height = Setting(positive, 1, fixed=True)
    stride_in_pixels_x = Setting(positive, 1, fixed=True)
    stride_in_pixels_y = Setting(positive, 1, fixed=True)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name in _OFFSETS:  # the default policy yields to a chosen offset
            vars(self).setdefault("padding", None)

    @property
    def stride_x(self) -> int:
        return self.stride_in_pixels_x

    @property
    def stride_y(self) -> int:
        return self.stride_in_pixels_y

    # These pairs are all (y, x), like the axes of an image.

    @property
    def _taps(self) -> tuple[int, int]:
        return self.kernel_height, self.kernel_width

    @property
    def _strides(self) -> tuple[int, int]:
        return self.stride_y, self.stride_x

    @property
    def _dilation(self) -> tuple[int, int]:
        return 1, 1

    @property
    def _spans(self) -> list[int]:
        return list(map(window_span, self._taps, self._dilation))

    def _padding_method(self) -> MPSNNPaddingMethod | None:
        policy = self.padding
        return None if policy is None else policies.method_of(f"{self._name}.padding", policy)

    def _sizing_method(self) -> MPSNNPaddingMethod:
        method = self._padding_method()
        return MPSNNPaddingMethod.size_same if method is None else method

    def _custom_padding(self) -> Callable[..., object] | None:
        if (policy := self.padding) is None or isinstance(policy, MPSNNPaddingMethod):
            return None
        if MPSNNPaddingMethod.custom not in self._sizing_method():
            return None
        if not callable(getattr(policy, "destination_image_descriptor", None)):
            raise ArgumentError(
                f"{self._name}.padding is custom, but has no method destination_image_descriptor"
            )
        return policy.destination_image_descriptor

    def _padded_offset(self, offset: MPSOffset, sizes: Sequence[int]) -> MPSOffset:
        """The offset that `padding` gives for a forward source of this height and width."""
        if (method := self._padding_method()) is None:
            return offset
        axes = zip("yx", sizes, self._spans, self._strides, strict=True)
        y, x = (policies.automatic_offset(method, *axis) for axis in axes)
        return MPSOffset(x, y, offset.z)


class Dilated(Window):
    dilation_rate_x = Setting(positive, 1, fixed=True)
    dilation_rate_y = Setting(positive, 1, fixed=True)

    @property
    def _dilation(self) -> tuple[int, int]:
        return self.dilation_rate_y, self.dilation_rate_x


class MPSNNGradientState:
    """What a forward kernel tells its gradient: the settings that the gradient should take."""

    def __init__(self, kernel: ForwardKernel) -> None:
        self._settings = kernel._gradient_settings()

    def synchronize(self, command_buffer: object) -> None:
        """Do nothing, since the state is in the host's memory whenever no kernel is running."""

    def _note(self, kernel: ForwardKernel, source: MPSImage) -> None:
        """Take down a forward pass that has just been encoded."""
        self._settings = kernel._gradient_settings()


class ForwardKernel(Window, MPSCNNKernel):
    """The base of the kernels with a gradient. The destination decides how many windows there are.

    For one that the kernel makes itself, `padding` decides the size and sets `offset` to suit it.
    With a `padding` of None, it has ceil(size / stride) pixels along each axis.
    """

    _state_class: type[MPSNNGradientState] = MPSNNGradientState

    def result_state(
        self, source_image: Any = None, source_states: Any = None, destination_image: Any = None
    ) -> Any:
        """A state with the present settings. Passing it to `encode` brings it up to date."""
        state = self._state_class(self)
        if source_image is not None:
            state._note(self, MPSImage._of(f"{self._name}: source_image", source_image))
        return state

    def result_state_batch(
        self,
        source_images: Sequence[Any],
        source_states: Any = None,
        destination_images: Any = None,
    ) -> list[Any]:
        """A state for each image. One that holds sums over the batch is listed for them all."""
        states = [self.result_state(**row) for row in self._rows(source_image=source_images)]
        return states if self._state_class is MPSNNGradientState else states[:1] * len(states)

    def encode(
        self,
        command_buffer: MTLCommandBuffer,
        source_image: Any,
        destination_image: Any = None,
        destination_state: Any = None,
    ) -> MPSImage:
        """Add the work, and return the destination, given or new. A state may precede that."""
        if isinstance(destination_image, MPSNNGradientState):
            destination_image, destination_state = destination_state, destination_image
        if destination_state is None:
            return self._encode(command_buffer, destination_image, source_image)
        state = instance(self._state_class, f"{self._name}: destination_state", destination_state)
        source = MPSImage._of(f"{self._name}: a source", source_image)
        destination = self._encode(command_buffer, destination_image, source)
        state._note(self, source)
        return destination

    def encode_batch(
        self,
        command_buffer: MTLCommandBuffer,
        source_images: Sequence[Any],
        destination_images: Sequence[Any] | None = None,
        destination_states: Sequence[Any] | None = None,
    ) -> list[MPSImage]:
        return self._encode_batch(
            command_buffer,
            source_image=source_images,
            destination_image=destination_images,
            destination_state=destination_states,
        )

    def _gradient_settings(self) -> dict[str, Any]:
        return {
            "primary_offset": MPSOffset(*self.clip_rect.origin),
            "source_size": self.clip_rect.size,
            "secondary_offset": self.offset,
            "padding": None,
            "secondary_edge_mode": self.edge_mode,
            "primary_source_feature_channel_offset": self.destination_feature_channel_offset,
            "secondary_source_feature_channel_offset": self.source_feature_channel_offset,
            "secondary_source_feature_channel_max_count": self.source_feature_channel_max_count,
            "destination_feature_channel_offset": self.source_feature_channel_offset,
        }

    def _result_sizes(self, sizes: Sequence[int]) -> Sequence[int]:
        """The rows and the columns that `padding` gives for those of a source."""
        axes = zip(sizes, self._spans, self._strides, strict=True)
        return [policies.automatic_size(self._sizing_method(), *axis) for axis in axes]

    def _result_shape(self, *sources: Array) -> Shape:
        outputs = self._result_sizes(sizes := sources[0].shape[1:3])
        # A custom policy may pad an image that is too small for its method.
        if min(outputs) < 1 and MPSNNPaddingMethod.custom not in self._sizing_method():
            raise ShapeError(
                f"{self._name}: no window of {tuple(self._spans)} fits an image of {sizes}"
            )
        return self._image_count(sources[0]), *(max(size, 1) for size in outputs)

    def _result_settings(self, *sources: Array) -> dict[str, Any]:
        return {"offset": self._padded_offset(self.offset, sources[0].shape[1:3])}
