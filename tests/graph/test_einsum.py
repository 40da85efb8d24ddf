"""Einstein summation, beside NumPy's."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.graphs import interpret, run_layer
from tilewright.graph import Graph, Model
from tilewright.graph.layers.einsum import Einsum


def random_problem(rng):
    """An equation with repeats, ellipses and sizes that broadcast, and integers for it."""
    sizes = dict(zip("abcdE", rng.choice([0, *[1, 2, 3, 4] * 5], 5), strict=True))
    terms, arrays = [], []
    for _ in range(rng.integers(1, 5)):
        labels = list(rng.choice(list(sizes), rng.integers(4)))
        own = {label: 1 if rng.random() < 0.1 else size for label, size in sizes.items()}
        shape = [own[label] for label in labels]
        if rng.random() < 0.3:
            labels.insert(at := rng.integers(len(labels) + 1), "...")
            shape[at:at] = [rng.choice([1, n]) for n in (3, 2)][rng.integers(3) :]
        terms.append("".join(labels))
        arrays.append(rng.integers(-3, 4, shape))
    equation = ", ".join(terms)
    kept = [label for label in sizes if label in equation and rng.random() < 0.5]
    result = " -> " + "".join(rng.permutation([*kept, "..."]))
    return equation + result * (rng.random() < 0.7), arrays


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_random_equations_are_exact(dtype, rng):
    for _ in range(200):
        equation, arrays = random_problem(rng)
        inputs, graph = {f"x{i}": x.astype(dtype) for i, x in enumerate(arrays)}, Graph()
        names = [graph.input(name, x.shape, dtype) for name, x in inputs.items()]
        graph.output(graph.add(Einsum(equation), *names), "y")

        y = Model(graph).run(inputs) if dtype == "int64" else interpret(graph, inputs)

        expected = np.einsum(equation, *inputs.values())
        np.testing.assert_array_equal(y["y"], expected, equation, strict=True)


def test_a_product_of_heads_is_one_kernel_and_copies_nothing():
    graph = Graph()
    q, k = graph.input("q", (2, 5, 4, 16)), graph.input("k", (2, 7, 4, 16))
    graph.output(graph.add(Einsum("bqhd,bkhd->bhqk"), q, k))

    printed = str(Model(graph))

    assert printed.count("Dense") == 1
    assert not any(word in printed for word in ("NumPy", "Copy", "Elementwise"))


def test_factors_are_taken_in_an_order_that_needs_no_outer_product():
    graph, n = Graph(), 1 << 10
    shapes = {"a": (n, n), "b": (n, n), "c": (n, n)}  # a and b alone would give 4 TiB

    y = graph.add(Einsum("ij,kl,jk->il"), *(graph.input(*each) for each in shapes.items()))
    graph.output(y)

    assert str(Model(graph)).count("Dense") == 2


def test_only_the_result_is_rounded_to_16_bits():
    x, small = np.full((2, 100), 1000, "float16"), np.full(2, 2**-10, "float16")

    assert run_layer(Einsum("ij,i->"), x, small) == np.float16(200_000 / 1024)


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij,jk->i k!", "is no equation"),
        ("i..j,jk", "is no equation"),
        ("ij->i", "1 terms for 2 inputs"),
        ("ijk,jk", "does not fit an input of 2 axes"),
        ("i,jk", "does not fit an input of 2 axes"),
        ("ij,jk->ii", "repeats a label"),
        ("ij,jk->z", "has one of no input"),
        ("ij,kj", "disagree on the size of 'j'"),
        ("ii,jk", "disagree on the size of 'i'"),
        ("...,...", "disagree on the size of '...'"),
    ],
)
def test_a_wrong_equation_is_explained(equation, message):
    with pytest.raises(tw.Error, match=message):
        run_layer(Einsum(equation), np.ones((2, 3)), np.ones((3, 4)))
