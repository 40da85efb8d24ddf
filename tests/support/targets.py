"""The targets that tests run on this processor."""

from dataclasses import replace

from tilewright.language import lanes
from tilewright.language.kernel import Kernel
from tilewright.language.target import TARGETS, host_targets

_IMITATION = "like-avx512"
_barrier, _opaque = Kernel.scheduling_barrier, lanes._opaque


def runnable_targets():
    """The processor's own. If AVX2 is the widest, one more has AVX-512's lanes, registers and
    masks, which LLVM lowers to AVX2: it is slow, but takes the same tiles and tails."""
    own, model = host_targets(), TARGETS["avx512"]
    if own[0].isa != "avx2":
        return own
    shape = {name: getattr(model, name) for name in ("vector_bytes", "registers", "free_masks")}
    return (*own, replace(own[0], isa=_IMITATION, **shape))


def _settle_real_registers(k, vectors):
    if k.target.isa != _IMITATION:
        _barrier(k, vectors)


def _seal_real_registers(value):
    return value if value.module.target.isa == _IMITATION else _opaque(value)


Kernel.scheduling_barrier, lanes._opaque = _settle_real_registers, _seal_real_registers
