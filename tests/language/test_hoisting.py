from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import I64
from tilewright.language.target import TARGETS


def test_arithmetic_leaves_just_the_loops_that_it_does_not_depend_on():
    k = Kernel(TARGETS["sse2"])
    with k.function("kernel", 2) as (address, n):
        k.hoist_invariants()
        words = Pointer.at(address, I64)
        with k.loop(n) as outer, k.loop(n) as inner:
            marks = [n * 3, outer * 5, inner * 7, n // 9, words[0] * 11]
            assert (n * 3).ir == marks[0].ir
    text = str(k.module)

    fixed, by_outer, by_inner, divided, loaded = (text.index(f"{m.ir} = ") for m in marks)

    assert fixed < text.index(f"{outer.ir} = ") < by_outer < text.index(f"{inner.ir} = ")
    assert text.index(f"{inner.ir} = ") < by_inner < divided < loaded
