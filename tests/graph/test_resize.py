"""Which inputs each output of a resizing reads."""

import numpy as np
import pytest

from tests.support.graphs import run_layer
from tilewright.graph import Graph, Model, layers


@pytest.mark.parametrize(("over", "under"), [(1, 3), (2, 3), (3, 5), (1, 7), (1, 10), (6, 5)])
def test_a_float32_scale_picks_the_elements_that_its_fraction_does(over, under):
    scales = np.float32([over / under])
    resize = layers.Resize(scales=scales, coordinates="asymmetric", rounding="floor")

    y = run_layer(resize, np.arange(30 * under, dtype="f4"))

    assert y.tolist() == [place * under // over for place in range(30 * over)]


def test_a_crop_that_ends_on_the_last_element_stays_inside():
    region = np.float32([-0.2, 1.2])  # the second and the seventh output lie on the ends
    crop = layers.Resize("linear", (8,), coordinates="tf_crop_and_resize", region=region)

    y = run_layer(crop, np.arange(1, 7, dtype="f4"))

    np.testing.assert_allclose(y, [0, 1, 2, 3, 4, 5, 6, 0], 1e-6)


def test_nan_reaches_only_the_outputs_that_give_it_weight():
    resize = layers.Resize("linear", sizes=(5,), coordinates="align_corners")

    y = run_layer(resize, np.float32([1, np.nan, 3]))

    np.testing.assert_array_equal(y, [1, np.nan, np.nan, np.nan, 3])


def test_booleans_are_true_wherever_a_true_one_has_weight():
    resize = layers.Resize("linear", sizes=(5,), coordinates="align_corners")

    assert run_layer(resize, np.array([True, False, False])).tolist() == [1, 1, 0, 0, 0]


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel", "align_corners"])
def test_whole_scales_of_open_sizes_pick_the_pixels_that_fixed_sizes_do(coordinates, rounding, rng):
    layer = layers.Resize(scales=(1, 1, 2, 3), coordinates=coordinates, rounding=rounding)
    graph = Graph()
    graph.output(graph.add(layer, graph.input("x", (None, 5, None, None))), "y")
    model = Model(graph)

    for shape in [(1, 5, 1, 40), (2, 5, 17, 9), (2, 5, 20, 11)]:
        for order in "CF":
            x = np.asarray(rng.standard_normal(shape, "f4"), order=order)
            np.testing.assert_array_equal(model.run(x)["y"], run_layer(layer, x), strict=True)

    if (coordinates, rounding) == ("asymmetric", "floor"):
        assert model.profile(x, 1).layers[0].runs_on == "map"
