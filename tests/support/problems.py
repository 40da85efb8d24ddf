"""Operations that many tests describe."""

import tilewright as tw


def three_directions(x, w, **window):
    """A convolution and both its gradients, from the specs of x and w."""
    forward = tw.Conv(x, w, **window)
    dy = forward.outputs["y"]
    return (
        forward,
        tw.ConvBackwardData(dy, w, x.shape, **window),
        tw.ConvBackwardWeights(dy, x, w.shape, **window),
    )
