"""The CPU engine."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from tilewright import reference
from tilewright.cpu.candidates import ask_all
from tilewright.cpu.context import Context
from tilewright.cpu.machine.processor import Caches, Machine, chosen_target, host_caches
from tilewright.cpu.ops import widening
from tilewright.cpu.threading.pool import pool
from tilewright.errors import ArgumentError
from tilewright.language.target import Target
from tilewright.lazy import lazy
from tilewright.operations.operation import Operation
from tilewright.runtime.engine import Engine
from tilewright.runtime.plan import Declined, Proposal
from tilewright.runtime.routine import Prepared, Routine


class ReferenceRoutine(Routine):
    """The NumPy definition, as the last candidate."""

    def __init__(self, operation: Operation) -> None:
        self._operation = operation

    def run(self, *arrays: Any) -> None:
        count = len(self._operation.inputs)
        inputs = [a._snapshot if isinstance(a, Prepared) else a for a in arrays[:count]]
        if not any(output.size for output in arrays[count:]):
            return
        results = reference.evaluate_stored(self._operation, *inputs)
        for output, result in zip(arrays[count:], results, strict=True):
            output[...] = result


class CpuEngine(Engine):
    """Plans for this processor, or for one with the target or the caches that it is given."""

    name = "cpu"

    def __init__(self, target: Target | None = None, caches: Caches | None = None) -> None:
        self._given_target, self._given_caches = target, caches

    @lazy
    def target(self) -> Target | None:
        """The target to compile for, or None where no code can be generated."""
        try:
            target = self._given_target or chosen_target()
            pool.start()
        except ArgumentError:
            raise
        except (ImportError, OSError, RuntimeError) as error:
            message = f"Tilewright cannot generate code here, and will use slow NumPy code: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return None
        return target

    def propose(
        self, operation: Operation, constant: frozenset[str]
    ) -> Iterator[Proposal | Declined]:
        definition = Proposal("reference", math.inf, partial(ReferenceRoutine, operation))
        is_empty = not all(spec.size for spec in operation._specs.values())
        if is_empty or operation.algorithm == "reference" or self.target is None:
            # With no kernel to run, the definition stands in for whichever algorithm is asked for.
            asked = "reference" if operation.algorithm == "auto" else operation.algorithm
            yield replace(definition, algorithm=asked)
            return
        yield replace(definition, algorithm="reference")
        operation = operation._as_quantized()
        machine = Machine(self.target, self._given_caches or host_caches(), pool.threads)
        context = Context(machine, constant, self)
        answers = [] if widening.is_only_way(operation) else list(ask_all(operation, context))
        yield from answers
        offered = {answer.algorithm for answer in answers if isinstance(answer, Proposal)}
        needed = "direct" if operation.algorithm == "auto" else operation.algorithm
        if operation._converted and needed not in offered:
            yield from widening.propose(operation, context)
