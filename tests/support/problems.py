"""Operations that many tests describe."""

from dataclasses import replace

import tilewright as tw
from tilewright import reference
from tilewright.operations.post_ops import operand_name


def three_directions(x, w, **window):
    """A convolution and both its gradients, from the specs of x and w."""
    forward = tw.Conv(x, w, **window)
    dy = forward.outputs["y"]
    return (
        forward,
        tw.ConvBackwardData(dy, w, x.shape, **window),
        tw.ConvBackwardWeights(dy, x, w.shape, **window),
    )


def forward_results(operation, arrays):
    """The y and the log_sum that go with the other arrays of an `AttentionBackward`."""
    names = ("q", "k", "v", "mask", "causal", "scale")
    forward = tw.Attention(**{name: operation._arguments[name] for name in names})
    results = reference.evaluate(forward, *(arrays[name] for name in forward.inputs))
    return {
        name: reference.encode(result, operation.inputs[name], "half_even")
        for name, result in zip(forward.outputs, results, strict=True)
    }


def call_function(operation, arrays, **options):
    """What the operation's function gives. Quantised inputs come as their bare integers."""
    specs = operation.inputs.values()
    given = dict(zip(operation.inputs, map(with_scale, arrays, specs), strict=True))
    keywords = operation._arguments | {n: given[n] for n in operation._arrays if n in given}
    if operation.post_ops:
        keywords["post_ops"] = [
            replace(step, operand=given.get(operand_name(i)))
            for i, step in enumerate(operation.post_ops)
        ]
    if "rounding" in keywords and (first := next(iter(operation.outputs.values()))).quantization:
        result = with_scale(first, first)
        keywords["quantize"] = (result.scale, result.zero_point, result.dtype, result.axis)
    return getattr(tw, operation.name)(**keywords | {"out": None} | options)


def with_scale(array, spec):
    return tw.Quantized._of(array, spec.quantization) if spec.quantization else array
