"""Operations that are computed as simpler ones, whose launches join one program."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tilewright.cuda.offers import Offer
from tilewright.cuda.program import Program
from tilewright.operations.operation import Operation
from tilewright.runtime.parts import Part
from tilewright.runtime.plan import Declined


def compose(
    parts: Sequence[Part], ask: Callable[[Operation], Iterable[Offer | Declined]]
) -> Sequence[Offer | Declined]:
    """One offer that takes the cheapest for each part, or else the reasons why a part has none."""
    chosen = []
    for part in parts:
        answers = list(ask(part.operation))
        if not (offers := [answer for answer in answers if isinstance(answer, Offer)]):
            return answers
        chosen.append(min(offers, key=lambda offer: offer.cost))

    def lay_out(program: Program) -> None:
        arrays = {name: (spec, program.view(name)) for name, spec in program.specs.items()}
        for part, offer in zip(parts, chosen, strict=True):
            arrays |= {n: (s, program.scratch(s)) for n, s in part.arrays if n not in arrays}
            named = zip(part.operation._specs, part.arrays, strict=True)
            with program.passing_scratch():
                offer.lay_out(program.part({own: arrays[name] for own, (name, _) in named}))

    steps = ", ".join(part.operation.name for part in parts)
    name = " and ".join(dict.fromkeys(offer.name for offer in chosen))
    return [Offer(name, sum(offer.cost for offer in chosen), lay_out, {"steps": steps})]
