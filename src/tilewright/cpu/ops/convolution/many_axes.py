"""Convolutions of more than three spatial axes, as equal ones that kernels can take."""

from __future__ import annotations

from tilewright.cpu.composite import compose
from tilewright.cpu.context import Answers, Context
from tilewright.cpu.ops.reordering import ON_A_COPY
from tilewright.operations.convolution import Convolution
from tilewright.operations.layouts import MOST_WINDOWS
from tilewright.runtime.folding import folded


def propose(operation: Convolution, context: Context) -> Answers:
    if operation.geometry.layout.rank <= MOST_WINDOWS or "dbias" in operation.outputs:
        return ()
    # A copy is better made before the fold, where separable passes read it too.
    answers = compose(operation, context, *folded(operation))
    return [answer for answer in answers if not answer.name.endswith(ON_A_COPY)]
