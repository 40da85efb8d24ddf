"""Images of any bit depth, as the same picture in 8 bits."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.operations.intake import Array

if TYPE_CHECKING:
    from PIL.Image import Image

# TIFF's tags, and the values of theirs that matter here.
_BITS_PER_SAMPLE, _COMPRESSION, _PHOTOMETRIC, _PLANES, _SAMPLE_FORMAT = 258, 259, 262, 284, 339
_UNCOMPRESSED, _WHITE_IS_ZERO, _SEPARATE, _SIGNED = 1, 0, 2, 2

_WHITE_IN_16_BITS = 65535
_SENSOR_BITS = 14  # data of up to so many bits is often stored unscaled in 16 or 32
_PACKED_PNG_BITS = {"L;2": 2, "L;4": 4}


def upright_rgba(file: Any, white: int | None) -> Image:
    """An open file's picture. `white` is the level of white in one of over 8 bits, if it is known.

    Raises `ValueError` where the levels do not tell how bright the picture is.
    """
    from PIL import ImageOps

    tags, bits = getattr(file, "tag_v2", {}), _stored_bits(file)
    if file.format == "TIFF" and (kind := _misread_tiff(file)):
        raise ValueError(f"Pillow misreads a TIFF of {kind}. Convert it, or pass a .npy file")
    image = ImageOps.exif_transpose(file)
    assert image is not None
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow would clip these at 255
        return _from_deep_grey(image, tags, white)
    if bits == 16:
        _check_deep_colour(image, white)
    if bits != 8 and (key := image.info.get("transparency")) is not None:
        # Pillow brings a PNG's pixels to 8 bits, but not its transparent colour.
        scaled = tuple(level >> 8 for level in key) if bits == 16 else key * 255 // (2**bits - 1)
        image.info["transparency"] = scaled
    return image.convert("RGBA")


def _stored_bits(file: Any) -> int:
    """The bits of a sample that Pillow will change to 8, or else 8. Loading loses this."""
    if file.format == "TIFF":
        return 16 if 16 in file.tag_v2.get(_BITS_PER_SAMPLE, ()) else 8
    if file.format == "PPM":
        return 16 if file.tile[0][3] == ("RGB", _WHITE_IN_16_BITS) else 8
    packing = file.tile[0][3] if file.format == "PNG" else ""
    return 16 if packing.endswith(";16B") else _PACKED_PNG_BITS.get(packing, 8)


def _misread_tiff(file: Any) -> str | None:
    """The kind of TIFF, if it is one for which Pillow gives wrong pixels and no error."""
    tags = file.tag_v2
    is_compressed = tags.get(_COMPRESSION, _UNCOMPRESSED) != _UNCOMPRESSED
    if file.mode == "L" and _SIGNED in tags.get(_SAMPLE_FORMAT, ()):
        return "signed bytes"
    if file.mode in ("I", "F") and is_compressed and tags.prefix == b"MM":
        return "compressed big-endian floats or signed integers"
    has_planes = len(file.getbands()) > 1 and tags.get(_PLANES) == _SEPARATE
    if has_planes and _stored_bits(file) == 16 and not is_compressed:
        return "16-bit colour in separate, uncompressed planes"
    return None


def _from_deep_grey(image: Image, tags: Any, white: int | None) -> Image:
    from PIL.Image import fromarray

    levels = np.asarray(image)
    low, high = levels.min(), levels.max()
    if white is None:
        white = 1 if image.mode == "F" else _highest_level(tags)
        if white >> _SENSOR_BITS and low >= 0 and 0 < high < 2**_SENSOR_BITS:
            depth = max(8, 2 * math.ceil(int(high).bit_length() / 2))  # 8, 10, 12 or 14
            raise ValueError(
                f"its values reach only {high} of {white}, so it would be almost black. Give the "
                f"level of white: --white {2**depth - 1} for {depth}-bit data, or --white {white}"
            )
    if not 0 <= low <= high <= white:
        raise ValueError(
            f"its values run from {low} to {high}, not from 0 to {white}. "
            "Give the level of white with --white, or scale them and pass a .npy file"
        )
    grey: Array = np.rint(levels * (255 / white)).astype(np.uint8)
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:  # Pillow inverts only up to 8 bits
        grey = 255 - grey
    alpha = np.where(levels == image.info.get("transparency", -1), 0, 255).astype(np.uint8)
    return fromarray(np.dstack([grey, grey, grey, alpha]))


def _highest_level(tags: Any) -> int:
    """The level of white in a TIFF of integer samples. Those of 32 bits are taken to hold 16."""
    bits, is_signed = tags.get(_BITS_PER_SAMPLE, (16,))[0], _SIGNED in tags.get(_SAMPLE_FORMAT, ())
    return _WHITE_IN_16_BITS if bits > 16 else int(2 ** (bits - is_signed) - 1)


def _check_deep_colour(image: Image, white: int | None) -> None:
    """Refuse 16-bit colour that needs scaling up, since Pillow keeps only its high bytes."""
    colours = [image.getchannel(band) for band in image.getbands() if band != "A"]
    high = int(max(np.asarray(colour).max() for colour in colours)) << 8
    if white != _WHITE_IN_16_BITS and (white is not None or high <= 2**_SENSOR_BITS):
        raise ValueError(
            f"its values reach about {high}, but 16-bit colour can only be read with white at "
            f"{_WHITE_IN_16_BITS}. If that is right, give --white {_WHITE_IN_16_BITS}; "
            "else scale them and pass a .npy file"
        )
