"""Seeded TFLite files, within what the parser of Arm NN 20.08 reads."""

import numpy as np

from tests.support.outside import require_module
from tests.support.tflite_files import Builder, Element, builder

flexbuffers = require_module("flatbuffers.flexbuffers")
_DENSE = {"dilation_h_factor": 1, "dilation_w_factor": 1}


class Writer(Builder):
    """Layers of one type. Scales are powers of two, so Arm NN's float32 sums are exact too."""

    def __init__(self, rng, dtype):
        super().__init__()
        self.rng, self.dtype = rng, np.dtype(dtype)

    def element(self, scale=2.0**-5):
        if self.dtype.kind == "f":
            return Element()
        return Element(
            self.dtype, scale, np.iinfo(self.dtype).min + int(self.rng.integers(99, 150))
        )

    def element_of(self, x):
        own = self.graph.tensors[x].quantization
        return Element(self.dtype, own.scale[0], own.zeroPoint[0]) if own else Element()

    def weighted(self, kind, x, shape, axis=0, **options):
        """A layer with a bias. As the converter does, int8 filters get a scale each."""
        count = shape[axis]
        values = self.rng.normal(size=shape) / np.sqrt(np.prod(shape) / count)
        bias = self.rng.normal(size=count) / 4
        if self.dtype.kind == "f":
            constants = [self.constant(array.astype(np.float32)) for array in (values, bias)]
            return self.add(kind, [x, *constants], **options)
        is_per_channel = self.dtype == np.int8 and len(shape) == 4
        scales = 2.0 ** -self.rng.integers(6, 8, count if is_per_channel else 1)
        along = [-1 if place == axis else 1 for place in range(len(shape))]
        zero_point = 128 * (self.dtype == np.uint8)
        steps = np.clip(np.rint(values / scales.reshape(along)), -127, 127) + zero_point
        products = scales * self.graph.tensors[x].quantization.scale
        weights = self.constant(steps.astype(self.dtype), scales, zero_point, axis)
        biases = self.constant(np.rint(bias / products).astype(np.int32), products)
        return self.add(kind, [x, weights, biases], self.element(), **options)

    def conv(self, x, shape, stride=1, **options):
        options |= {"stride_h": stride, "stride_w": stride, "padding": builder.SAME, **_DENSE}
        kind, axis = ("DEPTHWISE_CONV_2D", 3) if "depth_multiplier" in options else ("CONV_2D", 0)
        return self.weighted(kind, x, shape, axis, **options)


def classifier(rng, dtype):
    """A small MobileNet with a residual, two branches and a softmax."""
    model = Writer(rng, dtype)
    x = model.input((1, 17, 16, 3), model.element(2.0**-6), "image")
    x = model.conv(x, (8, 3, 3, 3), 2, fused_activation_function=builder.RELU6)
    y = model.conv(x, (1, 3, 3, 16), depth_multiplier=2, fused_activation_function=builder.RELU)
    y, summed = model.conv(y, (8, 1, 1, 16)), model.element(2.0**-4)
    x = model.add("ADD", [x, y], summed, fused_activation_function=builder.NONE)
    window = {"filter_height": 4, "filter_width": 2, "stride_h": 3, "stride_w": 3}
    pools = [
        model.add(f"{kind}_POOL_2D", [x], summed, padding=builder.SAME, **window)
        for kind in ("AVERAGE", "MAX")
    ]
    x = model.add("CONCATENATION", pools, summed, axis=3)
    x = model.add("RESHAPE", [x, model.constant([1, 144])], summed, new_shape=[1, 144])
    x = model.weighted("FULLY_CONNECTED", x, (10, 144), fused_activation_function=builder.NONE)
    scores = Element() if dtype == "float32" else Element(dtype, 1 / 256, np.iinfo(dtype).min)
    return model.build(model.add("SOFTMAX", [x], scores, "scores", beta=1.0))


def segmenter(rng, dtype):
    """A small U-Net with two outputs."""
    model = Writer(rng, dtype)
    x = model.conv(model.input((1, 12, 10, 3), model.element(2.0**-6), "image"), (6, 3, 3, 3), 2)
    same = model.element_of(x)
    if dtype == "float32":  # Arm NN 20.08 would pad with the integer 0, not with the zero point
        x = model.add("PAD", [x, model.constant([[0, 0], [1, 0], [0, 1], [0, 0]])], same)
    size = model.constant([12, 10])  # twice the size, so that the weights are halves
    near = model.add("RESIZE_NEAREST_NEIGHBOR", [x, size], same, align_corners=False)
    smooth = model.add("RESIZE_BILINEAR", [x, size], same, align_corners=False)
    x = model.add("MUL", [near, smooth], model.element(2.0**-4), fused_activation_function=0)
    mask = model.conv(x, (2, 1, 1, 6))
    mean = model.add("MEAN", [x, model.constant([1, 2])], model.element(), keep_dims=True)
    return model.build(mask, mean)


def detector(rng, dtype, options=None):
    """The heads of an SSD. Its anchors overlap only in pairs."""
    model = Writer(rng, dtype)
    image = model.input((1, 4, 4, 8), model.element(2.0**-6), "image")
    heads = []
    for _ in range(2):
        y = model.conv(image, (4, 1, 1, 8))
        same = model.element_of(y)
        heads.append(
            model.add("RESHAPE", [y, model.constant([1, 16, 4])], same, new_shape=[1, 16, 4])
        )
    model.build(*heads)  # so that they have their shapes
    anchors = np.array([[20 * (box // 2), 5, 2, 3] for box in range(16)], dtype)
    held = model.constant(anchors, None if dtype == "float32" else 0.125)
    results = model.add("TFLite_Detection_PostProcess", [*heads, held], [Element()] * 4)
    members = {
        **{"max_detections": 5, "max_classes_per_detection": 1, "num_classes": 3},
        **{"nms_score_threshold": 0.3, "nms_iou_threshold": 0.5},
        **{"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0},
    }
    model.graph.operators[-1].customOptions = list(options or flexbuffers.Dumps(members))
    return model.build(*results, infers_shapes=False)
