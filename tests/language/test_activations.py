"""Every post-op and its gradient, over the whole range of each type."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import reference
from tilewright.cpu.threading.program import Program
from tilewright.kernels.epilogue import epilogue_of
from tilewright.kernels.grids import Grid
from tilewright.kernels.views import View
from tilewright.language import compiler
from tilewright.language.activations import CHEAP, apply_post_op, post_op_gradient
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import F32, F64
from tilewright.language.target import TARGETS
from tilewright.operations.post_ops import KINDS, WITH_OPERAND, PostOp

# Chosen so that scale * x + shift is exact, and only the function itself rounds.
NUMBERS = {
    "add": (-2.0,),
    "linear": (-0.5, 3.0),
    "leaky_relu": (0.25,),
    "bounded_relu": (6.0, 0.25),
    "clip": (-1.0, 2.0),
    "elu": (1.5,),
    "hard_sigmoid": (0.25, 0.5),
    "tanh": (1.75, 0.5),
    "softplus": (1.5, 0.5),
    "power": (2.5, -1.0, 0.0),
    "exponential": (3.0, -1.0, 0.0),
    "logarithm": (10.0, -1.0, 0.0),
}
ULPS = 8


def emit(k, box, size, x, dy, y, dx, epilogue):
    lanes = k.lanes(x.dtype)
    with k.loop(0, size, lanes) as i:

        def read(view):
            return view.at(i).load(lanes)

        value = (x + i).load(lanes)
        (y + i).store(epilogue.apply(value, read))
        (dx + i).store(epilogue.gradient((dy + i).load(lanes), value, read))


def run(cpu, x, dy, step):
    """The value and the gradient from one kernel, which takes its result y as a last operand."""
    y, dx = np.full_like(x, np.nan), np.full_like(x, np.nan)
    program = Program(tw.ElementwiseBackward(dy, x, [step, tw.post.add(y)]), cpu.target)
    epilogue = epilogue_of(tw.Elementwise(x, step), lambda name: View(program.array(name), (1,)))
    places = [program.array(name) for name in ("x", "dy", "post_ops[1]", "dx")]
    program.step(emit, Grid.each(1), x.size, *places, epilogue)
    program.load()
    program.run(dy, x, *([] if step.operand is None else [step.operand]), y, dx)
    return y, dx


def special_values(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 3, 4, 6, info.max, np.inf, np.nan]
    edges = np.log(np.array([info.max, info.tiny, info.smallest_subnormal], "f8"))
    sizes += [*edges * 0.9999, *edges * 1.0001, 1 + info.eps, 1 - info.eps]
    return np.array([*sizes, *-np.array(sizes)], dtype)


def whole_range(rng, dtype, count=4096):
    """Random bits, ordinary numbers at several scales, and special values."""
    x = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype).copy()
    x[np.isnan(x)] = np.nan
    x[count // 4 :] = rng.standard_normal(count * 3 // 4) * rng.choice(
        [0.1, 1, 3, 10, 50, 400], count * 3 // 4
    )
    special = special_values(dtype)
    x[: special.size] = special
    return x


def assert_within(actual, exact, allowed, x):
    with np.errstate(all="ignore"):
        rounded = exact.astype(actual.dtype)
        is_same = (actual == rounded) | (np.isnan(actual) & np.isnan(exact))
        wrong = ~is_same & ~(np.isfinite(exact) & (abs(actual - exact) <= allowed))
    assert not wrong.any(), f"at {x[wrong][:5]}: {actual[wrong][:5]}, not {exact[wrong][:5]}"


def ulp(exact, dtype):
    info = np.finfo(dtype)
    return np.maximum(abs(exact) * info.eps, info.smallest_subnormal)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_values_and_gradients_are_good_to_a_few_ulp(kind, dtype, any_cpu, rng):
    x, dy = whole_range(rng, dtype), rng.choice([-1, 1], 4096).astype(dtype)
    operands = [rng.standard_normal(x.size).astype(dtype)] if kind in WITH_OPERAND else []
    step = PostOp(kind, NUMBERS.get(kind, ()), *operands)

    y, dx = run(any_cpu, x, dy, step)

    (exact_y,) = reference.evaluate(tw.Elementwise(x, step), x, *operands)
    (exact_dx,) = reference.evaluate(tw.ElementwiseBackward(dy, x, step), dy, x, *operands)
    with np.errstate(all="ignore"):
        allowed_y, allowed_dx = ULPS * ulp(exact_y, dtype), ULPS * ulp(exact_dx, dtype)
        size = np.minimum(abs(x.astype(F64)), 1000)
        if kind in ("silu", "mish", "gelu", "gelu_tanh"):
            # A gate in the denormals has lost digits, and the gradient cancels at its root.
            allowed_y += ulp(0, dtype) * size
            allowed_dx += ulp(0, dtype) * size**3 + (size < 3) * ulp(1, dtype)
        # The rounding of an exponent's argument is magnified: here by the formula itself...
        magnified = 1 + 0.05 * size**3 if kind == "gelu_tanh" else 1
        if dtype == F64 and kind in ("gelu", "erf"):  # ...and here by the reference's x * x.
            magnified = 1 + size**2 / 4
    assert_within(y, exact_y, allowed_y * magnified, x)
    assert_within(dx, exact_dx, allowed_dx * magnified, x)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_power_has_the_special_cases_and_precision_of_c(dtype, any_cpu, rng):
    x = whole_range(rng, dtype)
    x[-1024:] = rng.uniform(0.7, 1.5, 1024)  # where the largest powers stay in range
    largest = np.log(np.finfo(dtype).max) / np.log(1.42)
    for exponent in [*special_values(dtype), dtype.type(largest), 2**23 + 1, 77, -20.25]:
        y, _ = run(any_cpu, x, x, PostOp("power", (exponent, 1, -0.0)))

        with np.errstate(all="ignore"):
            exact = np.float_power(x.astype(F64), float(exponent))
        assert_within(y, exact, 2 * ulp(exact, dtype), x)
        is_number = ~np.isnan(exact)
        np.testing.assert_array_equal(np.signbit(y[is_number]), np.signbit(exact[is_number]))


def assembly(target, dtype, kinds, with_gradients):
    k = Kernel(target)
    with k.function("kernel", 1) as (address,):
        memory = Pointer.at(address, dtype)
        for kind in kinds:
            x = memory.load(k.lanes(dtype))
            count = len(KINDS[kind.removesuffix("_gradient")]) + (kind in WITH_OPERAND)
            parameters = [(memory + 64 * (i + 1)).load(x.lanes) for i in range(count)]
            memory.store(y := apply_post_op(kind, x, *parameters))
            if with_gradients:
                memory.store(post_op_gradient(kind, y, x, *parameters))
    return compiler.translate(k, assembly=True).decode()


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("isa", TARGETS)
def test_no_target_calls_a_library(isa, dtype):
    lines = assembly(TARGETS[isa], dtype, KINDS, with_gradients=True).splitlines()

    assert len(lines) > 1000
    assert not [line for line in lines if line.startswith(("\tcall", "\tjmp", "\tbl\t", "\tb\t"))]


@pytest.mark.parametrize("kind", sorted(CHEAP))
def test_cheap_post_ops_take_a_handful_of_instructions(kind):
    lines = assembly(TARGETS["avx2"], F32, [kind], with_gradients=False).splitlines()

    assert 0 < sum(line.startswith("\tv") for line in lines) <= 16
