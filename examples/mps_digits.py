"""Train and run a digit classifier as a program for Metal Performance Shaders would.

Data sources hold the weights, the layers pass temporary images of float16 along one command buffer,
and states carry the gradients. digits.py has the data and the training loop.
"""

import math

import numpy as np
from digits import CLASSES, Array, Digits, cross_entropy, fit, parse_arguments

from tilewright.compat import mps

PEAK_RATE = 0.1
LAYOUT = mps.MPSDataLayout.feature_channels_x_height_x_width


class Weights(mps.MPSCNNConvolutionDataSource):
    """The filters and biases of one layer."""

    def __init__(self, size: int, inputs: int, outputs: int, rng: np.random.Generator) -> None:
        deviation = math.sqrt(2 / (size * size * inputs))
        self.filters = rng.normal(0, deviation, (outputs, size, size, inputs)).astype(np.float32)
        self.biases = np.zeros(outputs, np.float32)

    def descriptor(self) -> mps.MPSCNNConvolutionDescriptor:
        outputs, height, width, inputs = self.filters.shape
        return mps.MPSCNNConvolutionDescriptor(width, height, inputs, outputs)

    def weights(self) -> Array:
        return self.filters

    def bias_terms(self) -> Array:
        return self.biases

    def descend(self, state: mps.MPSCNNConvolutionGradientState, rate: float) -> None:
        buffers = state.gradient_for_weights, state.gradient_for_biases
        for values, buffer in zip((self.filters, self.biases), buffers, strict=True):
            values -= rate * buffer.contents().view(np.float32).reshape(values.shape)


class Network:
    """Two convolutions, each with a ReLU and max pooling, and two fully connected layers."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.device = device = mps.default_device()
        self.queue = device.make_command_queue()
        shapes = (5, 1, 16), (3, 16, 32), (2, 32, 64), (1, 64, CLASSES)
        self.sources = first, second, hidden, last = [Weights(*shape, rng) for shape in shapes]

        pool = mps.MPSCNNPoolingMax(device, 2, 2, stride_in_pixels_x=2, stride_in_pixels_y=2)
        pool.offset, pool.edge_mode = mps.MPSOffset(1, 1, 0), mps.MPSImageEdgeMode.clamp
        unpool = mps.MPSCNNPoolingMaxGradient(device, 2, 2, 2, 2)
        neuron = mps.MPSNNNeuronDescriptor(mps.MPSCNNNeuronType.relu)
        relu = [mps.MPSCNNNeuron(device, neuron), mps.MPSCNNNeuronGradient(device, neuron)]
        convolution = mps.MPSCNNConvolution, mps.MPSCNNConvolutionGradient
        dense = mps.MPSCNNFullyConnected, mps.MPSCNNFullyConnectedGradient
        self.layers = [  # each kernel, with its gradient
            [kind(device, first) for kind in convolution],
            relu,
            [pool, unpool],
            [kind(device, second) for kind in convolution],
            relu,
            [pool, unpool],
            [kind(device, hidden) for kind in dense],
            relu,
            [kind(device, last) for kind in dense],
        ]
        self.softmax = mps.MPSCNNSoftMax(device)

    def scores(self, images: Array) -> Array:
        """The chance of each class, from pixels that are rounded to bytes."""
        count, _, height, width = images.shape
        image = mps.MPSImage(self.device, mps.MPSImageDescriptor("unorm8", width, height, 1, count))
        for index, pixels in enumerate(np.rint(255 * images).astype(np.uint8)):
            image.write_bytes(pixels, LAYOUT, index)
        result = mps.MPSImage(self.device, mps.MPSImageDescriptor("float16", 1, 1, CLASSES, count))

        commands = self.queue.make_command_buffer()
        for kernel, _ in self.layers:
            descriptor = kernel.destination_image_descriptor([image])
            descriptor.channel_format = mps.MPSImageFeatureChannelFormat.float16
            image = kernel.encode(commands, image, mps.MPSTemporaryImage(commands, descriptor))
        self.softmax.encode(commands, image, result)
        commands.commit()
        commands.wait_until_completed()
        return np.stack([result.read_bytes(LAYOUT, index).ravel() for index in range(count)])

    def learn(self, batch: Digits, rate: float) -> float:
        """Take one step in float32, and return the loss before it."""
        commands = self.queue.make_command_buffer()
        images, states = [mps.MPSImage(batch.images.transpose(0, 2, 3, 1))], []
        for kernel, _ in self.layers:
            states.append(kernel.result_state())
            images.append(kernel.encode(commands, images[-1], destination_state=states[-1]))
        commands.commit()

        loss, slopes = cross_entropy(images[-1].array[:, 0, 0], batch.labels)
        commands, dy = self.queue.make_command_buffer(), mps.MPSImage(slopes[:, None, None])
        for (_, gradient), x, state in reversed([*zip(self.layers, images, states, strict=False)]):
            dy = gradient.encode(commands, dy, x, state)
        commands.commit()

        for kernels, state in zip(self.layers, states, strict=True):
            if isinstance(state, mps.MPSCNNConvolutionGradientState):
                state.convolution.data_source.descend(state, rate)
                for kernel in kernels:
                    kernel.reload_weights_and_biases_from_data_source()
        return loss


def main() -> None:
    arguments = parse_arguments(__doc__, epochs=20)
    rng = np.random.default_rng(arguments.seed)
    fit(Network(rng), PEAK_RATE, arguments, rng)


if __name__ == "__main__":
    main()
