"""Batch normalization of images: by given statistics or a batch's own, and its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tilewright.compat.mps import images
from tilewright.compat.mps.data_sources import MPSCNNBatchNormalizationDataSource, ask, loaded
from tilewright.compat.mps.devices import MTLBuffer, MTLCommandBuffer, MTLDevice, instance
from tilewright.compat.mps.encoding import Argument, Data, Encoder
from tilewright.compat.mps.images import MPSImage
from tilewright.compat.mps.kernel import MPSKernel
from tilewright.compat.mps.neurons import Fused, MPSNNNeuronDescriptor
from tilewright.compat.mps.regions import positive
from tilewright.compat.mps.settings import FLT_MIN, Numbers, Setting, as_epsilon
from tilewright.compat.mps.weights import floats
from tilewright.compat.mps.windows import ForwardKernel, MPSNNGradientState
from tilewright.errors import ArgumentError, ShapeError, UnsupportedError
from tilewright.operations.elements import FLOAT32, DType
from tilewright.operations.intake import Array
from tilewright.operations.normalization import BatchNorm, BatchNormBackward
from tilewright.operations.operation import Operation
from tilewright.operations.parameters import show
from tilewright.operations.quantization import bare
from tilewright.operations.reduction import Moments
from tilewright.operations.specs import TensorSpec

# Each vector's name, and what stands for its elements if a data source has none.
_VECTORS = {"gamma": 1, "beta": 0, "mean": 0, "variance": 1}
_SAMPLE, _VECTOR = TensorSpec((2, 4)), TensorSpec((4,))


class MPSCNNBatchNormalizationState(MPSNNGradientState):
    """A batch's statistics, gamma and beta, and their gradients, each in a buffer of float32."""

    def __init__(self, kernel: MPSCNNBatchNormalization) -> None:
        super().__init__(kernel)
        self.batch_normalization = kernel
        self.reset()

    def reset(self) -> None:
        """Start on another batch, in new buffers, from the kernel's present values."""
        kernel = self.batch_normalization
        self._buffers = {
            name: kernel.device.make_buffer(_vector(kernel, name)) for name in _VECTORS
        }
        self._elements: int | None = None  # of each channel, in the batch that gave the statistics

    def gamma(self) -> MTLBuffer:
        return self._buffers["gamma"]

    def beta(self) -> MTLBuffer:
        return self._buffers["beta"]

    def mean(self) -> MTLBuffer:
        return self._buffers["mean"]

    def variance(self) -> MTLBuffer:
        return self._buffers["variance"]

    def gradient_for_gamma(self) -> MTLBuffer | None:
        """None until `MPSCNNBatchNormalizationStatisticsGradient` is encoded."""
        return self._buffers.get("dgamma")

    def gradient_for_beta(self) -> MTLBuffer | None:
        """None until `MPSCNNBatchNormalizationStatisticsGradient` is encoded."""
        return self._buffers.get("dbeta")

    def _vectors(self, *names: str) -> list[Array]:
        return [self._buffers[name].contents().view(FLOAT32) for name in names]


def _vector(kernel: MPSCNNBatchNormalization, name: str) -> Array:
    vector: Array | None = getattr(kernel, name)
    if vector is None:
        return np.full(kernel.number_of_feature_channels, _VECTORS[name], FLOAT32)
    return vector


class MPSCNNBatchNormalization(Fused, ForwardKernel):
    """y = neuron(gamma * (x - mean) / sqrt(variance + epsilon) + beta), for each channel."""

    _kind = "batch_norm"
    number_of_feature_channels = Setting(positive, 1, fixed=True)
    epsilon = Setting(as_epsilon, FLT_MIN)
    gamma, beta, mean, variance = Numbers(), Numbers(), Numbers(), Numbers()

    _state_class = MPSCNNBatchNormalizationState
    _data_source: MPSCNNBatchNormalizationDataSource | None = None

    def __init__(
        self,
        device: MTLDevice,
        data_source: MPSCNNBatchNormalizationDataSource,
        fused_neuron_descriptor: MPSNNNeuronDescriptor | None = None,
    ) -> None:
        super().__init__(device)
        self._take_neuron(fused_neuron_descriptor)
        with loaded(self._name, data_source, "number_of_feature_channels"):
            self._assign(
                number_of_feature_channels=ask(data_source, "number_of_feature_channels"),
                epsilon=ask(data_source, "epsilon", FLT_MIN),
                label=ask(data_source, "label"),
            )
            self._read(data_source, *_VECTORS)
        self._data_source = data_source
        self._settle()

    @property
    def data_source(self) -> MPSCNNBatchNormalizationDataSource | None:
        return self._data_source

    def reload_gamma_and_beta_from_data_source(self) -> None:
        self._reload("gamma", "beta")

    def reload_mean_and_variance_from_data_source(self) -> None:
        self._reload("mean", "variance")

    def encode(
        self,
        command_buffer: MTLCommandBuffer,
        source_image: Any,
        destination_image: Any = None,
        batch_normalization_state: Any = None,
    ) -> MPSImage:
        """Add the work, and return the destination, given or new. A state may precede that.

        With a state, the four vectors are that one's.
        """
        if isinstance(destination_image, MPSNNGradientState):
            destination_image, batch_normalization_state = (
                batch_normalization_state,
                destination_image,
            )
        if batch_normalization_state is None:
            return self._encode(command_buffer, destination_image, source_image)
        vectors = _state_for(self, batch_normalization_state)._vectors(*_VECTORS)
        twin = self._twin(dict(zip(_VECTORS, vectors, strict=True)))
        return twin._encode(command_buffer, destination_image, source_image)

    def encode_batch(
        self,
        command_buffer: MTLCommandBuffer,
        source_images: Sequence[Any],
        destination_images: Any = None,
        batch_normalization_state: Any = None,
    ) -> list[MPSImage]:
        """As `encode`, with one state for all the images."""
        state = batch_normalization_state
        if isinstance(destination_images, MPSNNGradientState):
            destination_images, state = state, destination_images
        rows = self._rows(source_image=source_images, destination_image=destination_images)
        with self._encoding(command_buffer):
            return [
                self.encode(command_buffer, **row, batch_normalization_state=state) for row in rows
            ]

    def _reload(self, *names: str) -> None:
        if self._data_source is None:
            raise ArgumentError(f"{self._name} has no data source to reload from")
        with loaded(self._name, self._data_source):
            self._read(self._data_source, *names)

    def _read(self, source: object, *names: str) -> None:
        shape, answers = (self.number_of_feature_channels,), {n: ask(source, n) for n in names}
        self._assign(
            **{
                name: None if answer is None else floats(f"{self._name}: {name}", answer, shape)
                for name, answer in answers.items()
            }
        )

    def _settle(self) -> None:
        super()._settle()
        channels = self.number_of_feature_channels
        self._check_slopes(self.neuron_slopes, channels)
        if any(vector is not None and len(vector) != channels for vector in self._constants()):
            raise ShapeError(f"{self._name}: a vector does not have {channels} elements")

    def _sample(self) -> Operation:
        return BatchNorm(_SAMPLE)

    def _sources(self, *pixels: Array) -> list[Array]:
        (source,) = super()._sources(*pixels)
        return [_channels(self, source, self.number_of_feature_channels)]

    def _constants(self) -> Sequence[Array | None]:
        return self.gamma, self.beta, self.mean, self.variance, self.neuron_slopes

    def _fill(self, encoder: Encoder, target: Array, source: Array, *constants: Any) -> None:
        gamma, beta, mean, variance, slopes = constants
        if mean is None or variance is None:
            raise ArgumentError(
                f"{self._name} needs a mean and a variance: from its data source, or from a state"
            )
        under = self._under(encoder, target, source)
        x = images.read(encoder, under, images.precision(source, target))
        vectors = {"scale": gamma, "shift": beta, "mean": mean, "variance": variance}
        formula: dict[str, Any] = {
            "epsilon": self.epsilon,
            "axis": 3,
            "post_ops": self._post_ops(slopes),
        }
        operation = BatchNorm(x, **vectors, **formula)
        encoder.add(operation, x, *constants, into=[images.values_in(target)])


def _state_for(kernel: MPSKernel, given: Any) -> MPSCNNBatchNormalizationState:
    name = f"{kernel._name}: batch_normalization_state"
    return instance(MPSCNNBatchNormalizationState, name, given)


def _channels(kernel: MPSKernel, pixels: Array, count: int) -> Array:
    if pixels.shape[3] < count:
        raise ShapeError(
            f"{kernel._name} normalizes {count} channels, but an image has {pixels.shape[3]}"
        )
    return pixels[..., :count]


class _OverBatch(MPSKernel):
    """The base of the kernels that take all of a batch at once, as whole images."""

    def _batch(self, command_buffer: MTLCommandBuffer, label: str, given: Any) -> list[Array]:
        name = f"{self._name}: {label}"
        if not isinstance(given, list | tuple) or not given:
            raise ArgumentError(f"{name} must be a list of images, got {show(given)}")
        return [MPSImage._of(name, image)._to_read(name, command_buffer) for image in given]

    def _joined(
        self, encoder: Encoder, batch: Sequence[Array], channels: int, dtype: DType
    ) -> Data:
        """The images of a batch as one array."""
        parts = [_channels(self, pixels, channels) for pixels in batch]
        if len(parts) == 1:
            return images.read(encoder, parts[0], dtype)
        if len(shapes := {part.shape[1:] for part in parts}) != 1:
            raise ShapeError(f"{self._name}: a batch's images differ in size: {sorted(shapes)}")
        whole = encoder.temporary(TensorSpec((sum(map(len, parts)), *shapes.pop()), dtype))
        for part, place in zip(parts, _places(whole, parts), strict=True):
            encoder.map(images.values_in(part), into=place)
        joined: Array = whole
        return joined


def _places(whole: Array, parts: Sequence[Array]) -> list[Array]:
    """The slices of a batch that its parts take up."""
    ends = accumulate(map(len, parts))
    return [whole[end - len(part) : end] for part, end in zip(parts, ends, strict=True)]


def _elements(batch: Sequence[Array]) -> int:
    return sum(pixels.size // max(pixels.shape[3], 1) for pixels in batch)


class MPSCNNBatchNormalizationStatistics(_OverBatch):
    """Writes a batch's mean and biased variance to a state."""

    _kind = "moments"

    def encode_batch(
        self,
        command_buffer: MTLCommandBuffer,
        source_images: Sequence[Any],
        batch_normalization_state: MPSCNNBatchNormalizationState,
    ) -> None:
        state = _state_for(self, batch_normalization_state)
        if state._elements is not None:
            raise UnsupportedError(
                f"{self._name} cannot add to the statistics that a state has. Pass the whole batch "
                "in one call, and reset() the state for the next."
            )
        with self._encoding(command_buffer):
            batch = self._batch(command_buffer, "source_images", source_images)
            self._record(command_buffer, self._add, state._vectors("mean", "variance"), batch)
        state._elements = _elements(batch)

    def _add(self, encoder: Encoder, mean: Array, variance: Array, *batch: Array) -> None:
        x = self._joined(encoder, batch, len(mean), images.precision(mean, *batch))
        encoder.add(Moments(x, (0, 1, 2)), x, into=[mean, variance])

    def _sample(self) -> Operation:
        return Moments(_SAMPLE, 0)


class _Backward(_OverBatch, Fused):
    # These come from the state, and are set only in a twin that is about to be encoded.
    _epsilon, _is_training = FLT_MIN, True

    def __init__(
        self, device: MTLDevice, fused_neuron_descriptor: MPSNNNeuronDescriptor | None = None
    ) -> None:
        super().__init__(device)
        self._take_neuron(fused_neuron_descriptor)
        self._settle()

    def _sample(self) -> Operation:
        return BatchNormBackward(_SAMPLE, _SAMPLE, mean=_VECTOR, variance=_VECTOR, training=True)

    def _key(self) -> tuple[Any, ...]:
        return *super()._key(), self._epsilon, self._is_training

    def _encode(
        self,
        command_buffer: MTLCommandBuffer,
        state: MPSCNNBatchNormalizationState,
        written: Sequence[Array | None],
        dy: list[Array],
        x: list[Array],
    ) -> None:
        """Add the work. `written` is the gradients for gamma, for beta, and for each image."""
        if len(dy) != len(x):
            raise ArgumentError(f"{self._name} has {len(dy)} gradients for {len(x)} images")
        if state._elements not in (None, _elements(x)):
            raise UnsupportedError(
                f"{self._name} needs the whole batch in one call: the statistics are of "
                f"{state._elements} pixels, but these images have {_elements(x)}"
            )
        twin = self._twin({})
        twin._epsilon = state.batch_normalization.epsilon
        twin._is_training = state._elements is not None
        vectors = state._vectors("mean", "variance", "gamma", "beta")
        read: list[Argument] = [*vectors, self.neuron_slopes, *dy, *x]
        twin._record(command_buffer, twin._add, written, read)

    def _add(self, encoder: Encoder, dgamma: Array | None, dbeta: Array | None, *rest: Any) -> None:
        count = (len(rest) - 5) // 3
        targets, (mean, variance, gamma, beta, slopes) = rest[:count], rest[count : count + 5]
        gradients, sources, channels = rest[count + 5 : -count], rest[-count:], len(mean)
        self._check_slopes(slopes, channels)
        wanted = [_channels(self, target, channels) for target in targets if target is not None]
        dtype = images.precision(*gradients, *sources, *wanted)
        dy, x = (self._joined(encoder, batch, channels, dtype) for batch in (gradients, sources))
        if wanted and [t.shape[:3] for t in wanted] != [source.shape[:3] for source in sources]:
            raise ShapeError(f"{self._name}: each destination must have the size of its source")
        vectors = {"mean": mean, "variance": variance, "scale": gamma, "shift": beta}
        formula: dict[str, Any] = {
            "epsilon": self._epsilon,
            "axis": 3,
            "post_ops": self._post_ops(slopes),
        }
        operation = BatchNormBackward(dy, x, training=self._is_training, **vectors, **formula)
        into = images.values_in(wanted[0]) if len(wanted) == 1 else None
        inputs = dy, x, *vectors.values(), slopes
        dx, *_ = encoder.add(operation, *inputs, into=[into, dgamma, dbeta])
        if len(wanted) > 1:
            for target, part in zip(wanted, _places(bare(dx), wanted), strict=True):
                encoder.map(part, into=images.values_in(target))


class MPSCNNBatchNormalizationStatisticsGradient(_Backward):
    """Writes the gradients for gamma and beta to a state."""

    _kind = "batch_norm_backward"

    def encode_batch(
        self,
        command_buffer: MTLCommandBuffer,
        source_gradients: Sequence[Any],
        source_images: Sequence[Any],
        batch_normalization_state: MPSCNNBatchNormalizationState,
    ) -> None:
        state = _state_for(self, batch_normalization_state)
        if state.gradient_for_gamma() is not None:
            raise UnsupportedError(
                f"{self._name} cannot add to the gradients that a state has. Pass the whole batch "
                "in one call, and reset() the state for the next."
            )
        with self._encoding(command_buffer):
            dy = self._batch(command_buffer, "source_gradients", source_gradients)
            x = self._batch(command_buffer, "source_images", source_images)
            buffers = {
                n: self.device.make_buffer(state.gamma().length) for n in ("dgamma", "dbeta")
            }
            sums = [buffer.contents().view(FLOAT32) for buffer in buffers.values()]
            self._encode(command_buffer, state, [*sums, *[None] * len(x)], dy, x)
        state._buffers |= buffers


class MPSCNNBatchNormalizationGradient(_Backward):
    """The gradient for the images. It passes through the statistics if they are the batch's own."""

    _kind = "batch_norm_backward"

    def encode(
        self,
        command_buffer: MTLCommandBuffer,
        source_gradient: Any,
        source_image: Any,
        batch_normalization_state: MPSCNNBatchNormalizationState,
        destination_gradient: Any = None,
    ) -> MPSImage:
        """Add the work for a batch that is one image object, and return the destination."""
        given = None if destination_gradient is None else [destination_gradient]
        return self.encode_batch(
            command_buffer, [source_gradient], [source_image], batch_normalization_state, given
        )[0]

    def encode_batch(
        self,
        command_buffer: MTLCommandBuffer,
        source_gradients: Sequence[Any],
        source_images: Sequence[Any],
        batch_normalization_state: MPSCNNBatchNormalizationState,
        destination_gradients: Sequence[Any] | None = None,
    ) -> list[MPSImage]:
        state, name = _state_for(self, batch_normalization_state), f"{self._name}: a destination"
        with self._encoding(command_buffer):
            dy = self._batch(command_buffer, "source_gradients", source_gradients)
            x = self._batch(command_buffer, "source_images", source_images)
            if destination_gradients is None:
                dtype = images.precision(*dy, *x)
                destination_gradients = [
                    images.image_like(MPSImage._of(name, given), images.new_pixels(p.shape, dtype))
                    for given, p in zip(source_images, x, strict=True)
                ]
            if not isinstance(destination_gradients, list | tuple) or len(
                destination_gradients
            ) != len(x):
                raise ArgumentError(f"{self._name} needs a list of {len(x)} destinations")
            results = [MPSImage._of(name, given, is_result=True) for given in destination_gradients]
            targets = [result._to_write(name, command_buffer) for result in results]
            self._encode(command_buffer, state, [None, None, *targets], dy, x)
        return results
