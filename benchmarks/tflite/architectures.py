"""Vision and audio networks with random weights, spelled as TensorFlow's converter spells them."""

import math
from typing import NamedTuple

import numpy as np

from benchmarks.tflite.builder import NONE, RELU, RELU6, SAME, VALID, Builder


class Map(NamedTuple):
    """A tensor of a network, whose last axis has these channels."""

    index: int
    channels: int


class Writer:
    """Each method adds operators and returns their result."""

    def __init__(self):
        self.file, self._rng = Builder(), np.random.default_rng(0)

    def input(self, *shape):
        return Map(self.file.input((1, *shape), name="input"), shape[-1])

    def op(self, kind, x, *others, channels=None, **options):
        inputs = [
            x.index,
            *(t.index if isinstance(t, Map) else self.file.constant(t) for t in others),
        ]
        return Map(self.file.add(kind, inputs, **options), channels or x.channels)

    def random(self, spread, *shape):
        return np.float32(spread) * self._rng.standard_normal(shape, np.float32)

    def conv(self, x, filters, size=1, stride=1, then=RELU, padding=SAME, dilation=1):
        """A convolution and its activation. Without `filters`, it is depthwise."""
        shape = (filters, size, size, x.channels) if filters else (1, size, size, x.channels)
        taps = size * size * (x.channels if filters else 1)
        w = self.random(math.sqrt((1 if then == NONE else 2) / taps), *shape)
        y = self.op(
            "CONV_2D" if filters else "DEPTHWISE_CONV_2D",
            *(x, w, self.random(0.1, filters or x.channels)),
            channels=filters,
            padding=padding,
            fused_activation_function=NONE if callable(then) else then,
            **{f"stride_{axis}": stride for axis in "hw"},
            **{f"dilation_{axis}_factor": dilation for axis in "hw"},
            **({} if filters else {"depth_multiplier": 1}),
        )
        return then(y) if callable(then) else y

    def padded_conv(self, x, filters, size, stride, then):
        """Keras and PyTorch pad a strided convolution apart."""
        if stride == 1:
            return self.conv(x, filters, size, then=then)
        return self.conv(self.pad(x, size // 2), filters, size, stride, then, VALID)

    def pad(self, x, width):
        return self.op("PAD", x, [[0, 0], [width, width], [width, width], [0, 0]])

    def pool(self, kind, x, size, stride, padding=SAME):
        window = {"filter_height": size, "filter_width": size, "padding": padding}
        return self.op(f"{kind}_POOL_2D", x, stride_h=stride, stride_w=stride, **window)

    def add(self, a, b, then=NONE):
        return self.op("ADD", a, b, fused_activation_function=then)

    def concat(self, *pieces):
        return self.op("CONCATENATION", *pieces, channels=sum(x.channels for x in pieces), axis=-1)

    def hard_swish(self, x):
        return self.op("HARD_SWISH", x)

    def silu(self, x):
        return self.op("MUL", x, self.op("LOGISTIC", x))

    def excited(self, x):
        mean = self.op("MEAN", x, [1, 2], keep_dims=True)
        gate = self.conv(self.conv(mean, x.channels // 4), x.channels, then=NONE)
        return self.op("MUL", x, self.op("LOGISTIC", gate))

    def scores(self, x, classes=1000):
        x = self.op("MEAN", x, [1, 2], keep_dims=False)
        w, bias = self.random(x.channels**-0.5, classes, x.channels), self.random(0.1, classes)
        return self.op("FULLY_CONNECTED", x, w, bias, channels=classes, keep_num_dims=False)


def mobilenet_v1(net):
    x = net.conv(net.input(224, 224, 3), 32, 3, 2, RELU6)
    for filters in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        stride = 2 if x.channels < filters > 64 else 1
        x = net.conv(net.conv(x, None, 3, stride, RELU6), filters, then=RELU6)
    return net.scores(x)


def _inverted(net, x, wide, filters, size, stride, then, is_excited=False):
    y = net.conv(x, wide, then=then) if wide != x.channels else x
    y = net.padded_conv(y, None, size, stride, then)
    y = net.conv(net.excited(y) if is_excited else y, filters, then=NONE)
    return net.add(x, y) if (stride, filters) == (1, x.channels) else y


def _mobilenet_v2_features(net, x):
    x = _inverted(net, net.conv(x, 32, 3, 2, RELU6), 32, 16, 3, 1, RELU6)
    stages = [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for filters, count, stride in stages:
        for block in range(count):
            x = _inverted(net, x, 6 * x.channels, filters, 3, 1 if block else stride, RELU6)
    return x


def mobilenet_v2(net):
    return net.scores(
        net.conv(_mobilenet_v2_features(net, net.input(224, 224, 3)), 1280, then=RELU6)
    )


def mobilenet_v3(net):
    """The small one."""
    x = net.conv(net.input(224, 224, 3), 16, 3, 2, net.hard_swish)
    x = _inverted(net, x, 16, 16, 3, 2, RELU, True)
    x = _inverted(net, _inverted(net, x, 72, 24, 3, 2, RELU), 88, 24, 3, 1, RELU)
    blocks = [(96, 40, 2), *[(240, 40, 1)] * 2, (120, 48, 1), (144, 48, 1), (288, 96, 2)]
    for wide, filters, stride in [*blocks, *[(576, 96, 1)] * 2]:
        x = _inverted(net, x, wide, filters, 5, stride, net.hard_swish, True)
    return net.scores(net.conv(x, 576, then=net.hard_swish))


def resnet18(net):
    x = net.padded_conv(net.input(224, 224, 3), 64, 7, 2, RELU)
    x = net.pool("MAX", net.pad(x, 1), 3, 2, VALID)
    for filters in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = filters // x.channels
        y = net.conv(net.padded_conv(x, filters, 3, stride, RELU), filters, 3, then=NONE)
        x = net.add(net.conv(x, filters, 1, 2, NONE) if stride > 1 else x, y, RELU)
    return net.scores(x)


def squeezenet(net):
    x = net.conv(net.input(224, 224, 3), 64, 3, 2)
    for number, width in enumerate((16, 16, 32, 32, 48, 48, 64, 64)):
        x = net.conv(net.pool("MAX", x, 3, 2) if number in (0, 2, 4) else x, width)
        x = net.concat(net.conv(x, 4 * width), net.conv(x, 4 * width, 3))
    return net.scores(x)


def detector(net):
    """Like a small YOLO: SiLU, split and joined stages, and a pyramid of nearest neighbours."""

    def stage(x, filters):
        a, b = (net.conv(x, filters // 2, then=net.silu) for _ in range(2))
        y = net.conv(net.conv(a, a.channels, then=net.silu), a.channels, 3, then=net.silu)
        return net.conv(net.concat(net.add(a, y), b), filters, then=net.silu)

    x, maps = net.padded_conv(net.input(320, 320, 3), 16, 3, 2, net.silu), []
    for filters in (32, 64, 128, 256):
        maps.append(x := stage(net.padded_conv(x, filters, 3, 2, net.silu), filters))
    for skip, size in ((maps[2], 20), (maps[1], 40)):
        larger = net.op("RESIZE_NEAREST_NEIGHBOR", x, [size, size], half_pixel_centers=True)
        x = stage(net.concat(larger, skip), skip.channels)
    return net.op("RESHAPE", net.conv(x, 85, then=NONE), [1, -1, 85])


def segmenter(net):
    """A U-Net of separable convolutions, which grows by bilinear resizing and a transposed one."""
    x, skipped = net.conv(net.input(256, 256, 3), 16, 3, 2, RELU6), []
    for filters in (32, 64, 128):
        skipped.append(x)
        x = _inverted(net, x, 4 * x.channels, filters, 3, 2, RELU6)
    for dilation in (2, 4):
        x = net.add(x, net.conv(net.conv(x, None, 3, dilation=dilation), 128, then=NONE))
    for skip, size in zip(skipped[::-1], (32, 64, 128), strict=True):
        x = net.op(
            "RESIZE_BILINEAR", net.conv(x, skip.channels), [size, size], half_pixel_centers=True
        )
        x = net.conv(net.conv(net.concat(x, skip), None, 3), skip.channels)
    inputs = [net.file.constant(each) for each in ([1, 256, 256, 8], net.random(0.3, 8, 2, 2, 16))]
    y = net.file.add("TRANSPOSE_CONV", [*inputs, x.index], padding=SAME, stride_h=2, stride_w=2)
    return Map(y, 8)


def keyword_spotter(net):
    """Separable convolutions over a second of cepstral coefficients."""
    x = net.conv(net.input(49, 10, 1), 172, 5, 2)
    for _ in range(4):
        x = net.conv(net.conv(x, None, 3), 172)
    return net.op("SOFTMAX", net.scores(x, 12), beta=1)


ARCHITECTURES = {
    each.__name__: each
    for each in (
        *(mobilenet_v1, mobilenet_v2, mobilenet_v3, resnet18, squeezenet),
        *(detector, segmenter, keyword_spotter),
    )
}


def build(name):
    """The bytes of a model in float32."""
    net = Writer()
    return net.file.build(ARCHITECTURES[name](net).index)
