"""`tilewright run` on image files as cameras, scanners and editors write them."""

import re
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

from tests.support.command import error_of, facts_of, save_detector, save_echo, text_of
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


def write_png(levels, bits, transparent=None):
    """Grey or colour, in depths that Pillow does not write."""

    def chunk(name, data):
        return (
            struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        )

    height, width = levels.shape[:2]
    digits = levels.reshape(height, -1, 1) >> np.arange(bits)[::-1] & 1
    rows = np.pad(np.packbits(digits.reshape(height, -1), axis=1), [(0, 0), (1, 0)])
    header = struct.pack(">2I5B", width, height, bits, 2 * (levels.ndim == 3), 0, 0, 0)
    key = b"" if transparent is None else chunk(b"tRNS", np.array(transparent, ">u2").tobytes())
    body = chunk(b"IHDR", header) + key + chunk(b"IDAT", zlib.compress(rows.tobytes()))
    Path("deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + body + chunk(b"IEND", b""))
    return "deep.png"


def write_tiff(levels, photometric=1, bits=None):
    """Uncompressed, with the samples as they are given. Fewer `bits` are packed."""
    height, width = levels.shape[:2]
    data = levels.astype(levels.dtype.newbyteorder("<")).tobytes()
    if bits:
        data = np.packbits(levels[..., None] >> np.arange(bits)[::-1] & 1).tobytes()
    tags = {256: width, 257: height, 258: bits or 8 * levels.itemsize, 259: 1, 262: photometric}
    tags |= {273: 8, 277: levels[0, 0].size, 278: height, 279: len(data)}
    tags[339] = "uif".index(levels.dtype.kind) + 1
    entries = b"".join(struct.pack("<2H2I", tag, 3, 1, value) for tag, value in tags.items())
    start, count = b"II*\0" + struct.pack("<I", 8 + len(data)), struct.pack("<H", len(tags))
    Path("deep.tif").write_bytes(start + data + count + entries + bytes(4))
    return "deep.tif"


def write_ppm(levels):
    height, width, _ = levels.shape
    Path("deep.ppm").write_bytes(
        b"P6 %d %d 65535 " % (width, height) + levels.astype(">u2").tobytes()
    )
    return "deep.ppm"


def command_for(name, *options):
    return "run", save_echo("echo.twm", "uint8", x=(None, None, 3)), name, "-o", "x.npy", *options


def seen_in(name, *options):
    text_of(*command_for(name, *options))
    return np.load("x.npy")


@pytest.mark.parametrize("photometric", [0, 1])
@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535), ("f4", 1)])
def test_a_tiff_whose_zero_is_white_is_inverted_at_any_depth(dtype, white, photometric, pixels):
    grey = pixels[..., 0]

    name = write_tiff((grey * (white / 255)).astype(dtype), photometric)

    np.testing.assert_array_equal(seen_in(name)[..., 0], grey if photometric else 255 - grey)


@pytest.mark.parametrize(("dtype", "bits", "white"), [("u2", 12, 4095), ("i2", None, 32767)])
def test_white_follows_from_a_tiffs_bits_and_sign(dtype, bits, white, pixels):
    name = write_tiff(np.rint(pixels[..., 0] * (white / 255)).astype(dtype), bits=bits)

    np.testing.assert_array_equal(seen_in(name)[..., 0], pixels[..., 0])


@pytest.mark.parametrize(
    ("bits", "colours"), [(2, ()), (4, ()), (8, ()), (16, ()), (8, (3,)), (16, (3,))]
)
def test_a_pngs_transparent_colour_is_white_at_any_depth(bits, colours, rng):
    white = 2**bits - 1
    levels = rng.integers(0, white + 1, (6, 8, *colours))
    levels[0, 0] = key = white // 3 + (bits == 16)
    is_clear = np.atleast_3d(levels == key).all(-1, keepdims=True)
    expected = np.where(is_clear, 255, np.atleast_3d(levels * (255 / white)))

    actual = seen_in(write_png(levels, bits, levels[0, 0]))

    assert np.abs(actual - expected).max() < 1


@pytest.mark.parametrize(
    ("dtype", "white"), [("i4", 255), ("u2", 255), ("u2", 1023), ("u2", 4095), ("u2", 16383)]
)
def test_few_bits_in_a_wide_type_need_their_white(dtype, white, pixels):
    grey = pixels[..., 0]
    name = write_tiff(np.rint(grey * (white / 255)).astype(dtype))

    assert f"almost black. Give the level of white: --white {white} " in error_of(
        *command_for(name)
    )
    np.testing.assert_array_equal(seen_in(name, "--white", white)[..., 0], grey)
    assert seen_in(name, "--white", 65535).max() < 64
    assert "not from 0 to 99" in error_of(*command_for(name, "--white", 99))


@pytest.mark.parametrize(
    "write", [lambda x: write_png(x, 16), lambda x: write_tiff(x, 2), write_ppm]
)
def test_few_bits_in_16_bit_colour_are_refused(write, pixels):
    np.testing.assert_array_equal(seen_in(write(pixels * np.uint16(257))), pixels)
    name = write(pixels * np.uint16(16))

    for options in ((), ("--white", 4095)):
        assert re.search("about (3840|4096), but 16-bit", error_of(*command_for(name, *options)))
    assert np.abs(seen_in(name, "--white", 65535) - pixels * (16 / 257)).max() < 1


@pytest.mark.parametrize(
    ("dtype", "options", "cause"),
    [
        ("i1", {}, "signed bytes"),
        ("f4", {"byteorder": ">", "compression": "zlib"}, "compressed big-endian"),
        ("u2", {"photometric": "rgb", "planarconfig": "separate"}, "uncompressed planes"),
        ("f8", {}, "such as float64"),
    ],
)
def test_a_tiff_that_pillow_cannot_read_right_is_refused_with_the_cause(dtype, options, cause):
    require_module("tifffile").imwrite(
        "a.tif", np.ones((3, 6, 8), dtype), **{"photometric": "minisblack"} | options
    )

    assert cause in error_of(*command_for("a.tif"))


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


def test_a_photograph_of_a_size_that_the_model_fails_on_gets_one_that_works():
    Image.new("RGB", (99, 61)).save("street.jpg")
    words = "run", save_detector("detector.twm"), "street.jpg"

    assert "fails on x 1x3x61x99. Try --shape 1x3x64x96." in error_of(*words)
    assert "y: float32 1x3x64x96" in text_of(*words, "--shape", "1x3x64x96")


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
