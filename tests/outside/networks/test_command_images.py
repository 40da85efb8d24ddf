"""`tilewright run` on image files as cameras, scanners and editors write them."""

import numpy as np
import pytest

from tests.support.command import error_of, facts_of, save_echo, text_of
from tests.support.networks import PHOTOGRAPHS, pretrained_onnx
from tests.support.outside import require_module

Image = require_module("PIL.Image")

ANY_SIZE = ("batch", 3, "height", "width")
ORIENTATION = 0x0112


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def pixels(rng):
    return rng.integers(0, 256, (6, 8, 3), np.uint8)


def fed(image, shape, *options, dtype="float32", name="picture.png", **saving):
    """The array that a model with this input gets."""
    image.save(name, **saving)
    text_of("run", save_echo("echo.twm", dtype, x=shape), name, "-o", "x.npy", *options)
    return np.load("x.npy")


def seen(image, **saving):
    """The colours that a model gets, as bytes."""
    return fed(image, (1, None, None, 3), dtype="uint8", **saving)[0]


def test_colour_is_normalised_for_imagenet_in_either_layout(pixels):
    image = Image.fromarray(pixels)
    expected = (pixels[None] / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    planes = expected.transpose(0, 3, 1, 2)

    for shape, options, wanted in [
        (ANY_SIZE, (), planes),
        ((1, 6, 8, 3), (), expected),
        ((3, 6, 8), (), planes[0]),
        (None, ("--layout", "nhwc"), expected),
        (ANY_SIZE, ("--bgr",), planes[:, ::-1]),
        ((1, 6, 8, 3), ("--normalize", "signed"), pixels[None] / 127.5 - 1),
        ((1, 6, 8, 3), ("--mean", "0,0.5,1"), pixels[None] / 255 - (0, 0.5, 1)),
    ]:
        np.testing.assert_allclose(fed(image, shape, *options), wanted, atol=1e-5)


def test_grey_of_any_depth(pixels):
    grey = pixels[..., 0]
    expected = np.stack([grey] * 3, -1)

    np.testing.assert_array_equal(seen(Image.fromarray(grey)), expected)
    np.testing.assert_array_equal(seen(Image.fromarray(grey.astype(np.uint16) * 257)), expected)
    np.testing.assert_array_equal(
        seen(Image.fromarray(grey / np.float32(255)), name="a.tif"), expected
    )
    np.testing.assert_array_equal(seen(Image.fromarray(grey > 99)), (expected > 99) * 255)
    np.testing.assert_allclose(fed(Image.fromarray(expected), (1, 1, 6, 8))[0, 0], grey / 255, 1e-6)


def test_palettes_and_inks(pixels):
    image = Image.fromarray(pixels)
    indexed = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
    indexed.putpalette(pixels.tobytes())

    np.testing.assert_array_equal(seen(indexed), pixels)
    np.testing.assert_array_equal(seen(indexed, name="picture.gif"), pixels)
    np.testing.assert_array_equal(seen(image.convert("CMYK"), name="picture.tif"), pixels)
    pixels[0, 5] = 255
    np.testing.assert_array_equal(seen(indexed, transparency=5), pixels)


def test_what_is_transparent_is_white_unless_the_model_takes_alpha(pixels):
    is_opaque = pixels[..., :1] > 127
    rgba = np.dstack([pixels, is_opaque * np.uint8(255)])

    np.testing.assert_array_equal(seen(Image.fromarray(rgba)), np.where(is_opaque, pixels, 255))
    np.testing.assert_array_equal(fed(Image.fromarray(rgba), (6, 8, 4), dtype="uint8"), rgba)


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, -1)])
def test_a_photograph_is_turned_upright(orientation, turns, pixels):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation

    np.testing.assert_array_equal(seen(Image.fromarray(np.rot90(pixels, turns)), exif=exif), pixels)


def test_an_image_is_fitted_to_the_sizes_that_are_fixed(pixels):
    image = Image.fromarray(pixels)

    np.testing.assert_array_equal(fed(image, (6, 6, 3), dtype="uint8"), pixels[:, 1:7])
    stretched = fed(image, (6, 6, 3), "--fit", "stretch", dtype="uint8")
    np.testing.assert_array_equal(stretched, image.resize((6, 6), Image.Resampling.BICUBIC))
    assert fed(image, (1, 1, 12, "width")).shape == (1, 1, 12, 16)
    assert fed(image, ANY_SIZE, "--shape", "1x3x5x7").shape == (1, 3, 5, 7)


def test_what_cannot_be_read_or_is_ambiguous_gets_one_line(pixels, tmp_path):
    def error(shape, name, *options):
        return error_of("run", save_echo("echo.twm", x=shape), name, *options)

    Image.fromarray(pixels).save("good.png")
    Image.fromarray(pixels[..., 0] * np.float32(9)).save("bright.tif")
    (tmp_path / "cut.png").write_bytes((tmp_path / "good.png").read_bytes()[:90])
    (tmp_path / "page.jpg").write_text("<html>Not found</html>")
    (tmp_path / "huge.pgm").write_bytes(b"P5 100000 100000 255 ")

    assert "truncated" in error(ANY_SIZE, "cut.png")
    assert "nor a known image" in error(ANY_SIZE, "page.jpg")
    assert "exceeds limit" in error(ANY_SIZE, "huge.pgm")
    assert "not from 0 to 1" in error(ANY_SIZE, "bright.tif")
    assert "--layout" in error((1, 3, 8, 3), "good.png")
    assert "1, 3 or 4 channels" in error((1, 7, 8, 8), "good.png")
    assert "not one image" in error((1, 784), "good.png")
    assert "3 channels" in error(ANY_SIZE, "good.png", "--std", "1,2")


def test_a_pretrained_resnet_knows_a_cat_in_a_jpeg_that_lies_on_its_side(tmp_path):
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    Image.fromarray(np.rot90(require_module("skimage.data").chelsea())).save("cat.jpg", exif=exif)

    (run,) = facts_of("run", pretrained_onnx("resnet18", tmp_path), "cat.jpg")["runs"]

    best = run["outputs"]["logits"]["top"][0][0]
    assert best["class"] in PHOTOGRAPHS["chelsea"] and best["probability"] > 0.5
