"""Offers the cheapest way to cut a convolution into blocks."""

from __future__ import annotations

from functools import partial
from math import prod

from tilewright.cpu.composite import compose
from tilewright.cpu.context import Answers, Context
from tilewright.cpu.ops import widening
from tilewright.cpu.ops.convolution.fft.blocks import Blocks
from tilewright.cpu.ops.convolution.fft.forward import Forward
from tilewright.cpu.ops.convolution.fft.gradient import Gradient
from tilewright.cpu.ops.convolution.finishing import bare, finishing_parts
from tilewright.operations.convolution import Convolution
from tilewright.runtime.parts import Part
from tilewright.runtime.plan import Declined, Proposal

# With fewer taps for each position, the transforms always cost more than the sums that they save.
_LEAST_TAPS = 100
# The memory that one thread's blocks and the filters' spectra may take: the greater of these.
_MOST_BYTES, _MOST_TIMES_THE_WEIGHTS = 256 << 20, 32


def propose(operation: Convolution, context: Context) -> Answers:
    repeats = operation.geometry.padding_mode != "zeros"
    if "dbias" in operation.outputs or (repeats and operation._is_adjoint):
        return ()  # other candidates build these from the plain forms
    if reason := _reason_to_decline(operation):
        return [Declined("fft", reason, "fft")]
    if _needs_float_copies(operation):
        return [each for each in widening.propose(operation, context) if each.algorithm == "fft"]
    if finishing := finishing_parts(operation):
        main = Part(bare(operation), {})
        answers = compose(operation, context, [main, *finishing], main)
        return [answer for answer in answers if answer.algorithm == "fft"]

    weights = operation._specs["dw" if "dw" in operation.outputs else "w"]
    most = max(_MOST_BYTES, _MOST_TIMES_THE_WEIGHTS * weights.nbytes)
    sizes = [(each.thread_bytes + each.shared_bytes, each) for each in Blocks.options(operation)]
    costs = [
        (each.seconds(context.machine.caches.l2), each) for size, each in sizes if size <= most
    ]
    if not costs:
        reason = f"its blocks would take {min(size for size, _ in sizes):,} bytes, over {most:,}"
        return [Declined("fft", reason, "fft")]
    cost, blocks = min(costs, key=lambda pair: pair[0])
    build = partial(Gradient if blocks.is_gradient else Forward, blocks, context)
    details = {
        "transform": blocks.lengths,
        "box": blocks.steps,
        "blocks": f"{prod(blocks.stacks.sizes)}, in stacks of {blocks.stacks.volume}",
        **({"splits": blocks.splits} if blocks.is_gradient else {}),
    }
    return [Proposal("fft", cost, build, details, "fft")]


def _reason_to_decline(operation: Convolution) -> str | None:
    slides = operation.geometry.slides
    if operation.algorithm != "fft" and prod(s.taps / s.stride for s in slides) < _LEAST_TAPS:
        return f"a window of {tuple(s.taps for s in slides)} is too small to gain"
    return "integer sums must be exact" if operation.sums else None


def _needs_float_copies(operation: Convolution) -> bool:
    """Whether an input is quantised, or the result would be rounded before it is finished."""
    is_finished = bool(operation.post_ops) or "bias" in operation.inputs
    return any(
        is_finished if name in operation.outputs else spec.quantization
        for name, spec in operation._converted.items()
    )
