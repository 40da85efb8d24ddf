"""The dot-product instructions, and their plain forms, against int64 and float64."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.kernels import run_kernel
from tests.support.types import dtype_named, imitating, with_features
from tilewright.language import compiler
from tilewright.language.dots import bfloat16_dot, integer_dot
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import I32
from tilewright.language.target import TARGETS, host_targets

U8, I8 = np.dtype(np.uint8), np.dtype(np.int8)
WORDS = 256


def add_products(k, task, sums, left, right, dot):
    lanes = k.lanes(I32)
    with k.loop(0, WORDS, lanes) as i:
        factors = [(factor.cast(I32) + i).load(lanes) for factor in (left, right)]
        (sums + i).store(dot.add((sums + i).load(lanes), *factors))


def assert_exact(engine, dot, rng):
    def factor(dtype):
        if dot.sums != I32:
            return rng.integers(-100, 100, (WORDS, dot.depth)).astype(dtype)
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = rng.integers(low, high, (WORDS, dot.depth), dtype, endpoint=True)
        values[:64] = rng.choice([low, high], (64, 1))
        return values

    left, right = factor(dot.left), factor(dot.right)
    sums = rng.integers(-1000, 1000, WORDS).astype(dot.sums)
    expected = sums + (left.astype(np.int64) * right.astype(np.int64)).sum(axis=1)

    run_kernel(engine, add_products, (sums, left, right), dot)

    np.testing.assert_array_equal(sums, expected.astype(dot.sums))


def test_each_targets_own_product_is_exact(any_cpu, rng):
    assert_exact(any_cpu, integer_dot(any_cpu.target), rng)


@pytest.mark.parametrize(
    ("feature", "left", "right"), [("avx512vnni", U8, I8), ("dotprod", I8, I8)]
)
def test_imitations_are_exact(feature, left, right, cpu, rng):
    dot = integer_dot(imitating(cpu, feature).target, left, right)
    assert (dot.left, dot.right, dot.depth) == (left, right, 4)
    assert_exact(cpu, dot, rng)


def test_the_imitation_of_bfloat16_is_exact(cpu, rng):
    dtype_named("bfloat16")
    assert_exact(cpu, bfloat16_dot(imitating(cpu, "avx512bf16").target), rng)


@pytest.mark.skipif(not host_targets()[0].is_x86, reason="only the emulator has every feature")
@pytest.mark.parametrize(
    ("feature", "types"),
    [("i8mm", (U8, I8)), ("dotprod", (I8, I8)), ("bf16", None)],
)
def test_arms_instructions_are_exact(feature, types, neon, rng):
    engine = with_features(neon, feature)
    if types is None:
        dtype_named("bfloat16")
    dot = integer_dot(engine.target, *types) if types else bfloat16_dot(engine.target)
    assert dot.instruction.accumulates
    assert_exact(engine, dot, rng)


@pytest.mark.parametrize(
    ("isa", "feature", "instruction"),
    [
        ("avx512", "avx512vnni", "vpdpbusd"),
        ("avx512", "avx512bf16", "vdpbf16ps"),
        ("avx512", "avxvnni", "vpmaddwd"),  # which has no form for these registers
        ("avx2", "avxvnni", "{vex}\tvpdpbusd"),
    ],
)
def test_x86_features_give_their_instructions(isa, feature, instruction):
    target = replace(TARGETS[isa], features=f"{TARGETS[isa].features},+{feature}")
    if "bf16" in feature:
        dtype_named("bfloat16")
    dot = bfloat16_dot(target) if "bf16" in feature else integer_dot(target)
    k = Kernel(target)
    with k.function("kernel", 3) as addresses:
        add_products(k, 0, *(Pointer.at(address, dot.sums) for address in addresses), dot)

    assert instruction in compiler.translate(k, assembly=True).decode()


def test_bfloat16_has_no_product_without_its_feature():
    dtype_named("bfloat16")
    assert not any(map(bfloat16_dot, TARGETS.values()))
