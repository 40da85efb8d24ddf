"""Softmax, layer norm and group norm in both directions, against the reference."""

import numpy as np

import tilewright as tw
from tests.support.checks import assert_matches_reference, kernel_plans, normal
from tilewright import reference

KINDS = {
    "layer": (tw.LayerNorm, tw.LayerNormBackward),
    "group": (tw.GroupNorm, tw.GroupNormBackward),
}


def error_of(spec):
    return 1e-13 if spec.dtype == np.float64 else 2e-6


def check_softmax(engine, rng, spec, axis, log=False, dy_spec=None):
    x, dy = (3 * normal(rng, spec)).astype(spec.dtype), normal(rng, spec)
    forward = tw.Softmax(spec, axis, log=log)
    assert_matches_reference(kernel_plans(forward, engine)[0], x, error=error_of(spec))
    (y,) = reference.evaluate_stored(forward, x)
    backward = tw.SoftmaxBackward(dy_spec or spec, spec, axis, log=log)
    assert_matches_reference(kernel_plans(backward, engine)[0], dy, y, error=error_of(spec))


def check_norm(engine, rng, kind, spec, affine=True, dy_spec=None, results=None, **options):
    """dy has a mean, and so does its product with x, so that the channels' sums do not cancel."""
    forward, backward = KINDS[kind]
    x = (normal(rng, spec) + 2).astype(spec.dtype)
    dy = (normal(rng, spec) + 1).astype(spec.dtype)
    if affine:
        channels = tw.TensorSpec(forward(spec, **options)._channels_shape)
        options |= {"scale": normal(rng, channels), "shift": normal(rng, channels)}
    steps = enumerate(options.get("post_ops", ()))
    arrays = {"x": x, "dy": dy, **options}
    arrays |= {f"post_ops[{i}]": getattr(step, "operand", None) for i, step in steps}

    def check(operation):
        inputs = [arrays[name] for name in operation.inputs]
        assert_matches_reference(kernel_plans(operation, engine)[0], *inputs, error=error_of(spec))
        return reference.evaluate_stored(operation, *inputs)

    _, mean, variance = check(forward(spec, **options))
    arrays |= {"mean": mean, "variance": variance}
    options |= {"results": results} if results else {}
    check(backward(dy_spec or spec, spec, mean=mean, variance=variance, **options))
