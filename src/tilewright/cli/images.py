"""Image files as a model's input. Reading them needs Pillow."""

from __future__ import annotations

import warnings
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tilewright.cli.depths import upright_rgba
from tilewright.cli.options import count, numbers
from tilewright.errors import ArgumentError, FormatError, ShapeError
from tilewright.graph.limits import require_memory
from tilewright.graph.structure import Input, Steps
from tilewright.operations.elements import is_float, range_of
from tilewright.operations.intake import Array

if TYPE_CHECKING:
    from PIL.Image import Image

# The mean and the deviation, for pixels from 0 to 1.
_NORMALIZATIONS: dict[str, tuple[tuple[float, ...], tuple[float, ...]]] = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "unit": ((0,), (1,)),
    "signed": ((0.5,), (0.5,)),
    "none": ((0,), (1 / 255,)),
}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


class _Frame(NamedTuple):
    """The picture that an input holds. A size of None is left to the file."""

    layout: str
    channels: int
    height: int | None
    width: int | None


def add_image_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("images")
    group.add_argument(
        "--normalize",
        choices=_NORMALIZATIONS,
        help="ImageNet's statistics, 0 to 1, -1 to 1, or 0 to 255 "
        "(default: imagenet for colour, unit for grey, none for a model of integers, "
        "and the range of its type for a quantised input)",
    )
    for name, what in (("--mean", "subtract"), ("--std", "then divide by")):
        explanation = f"what to {what}, for pixels from 0 to 1: one number, or R,G,B"
        group.add_argument(name, type=numbers, metavar="NUMBERS", help=explanation)
    group.add_argument(
        "--white",
        type=count,
        metavar="LEVEL",
        help="the value of white in an image of over 8 bits, such as 4095 for 12-bit data",
    )
    group.add_argument("--bgr", action="store_true", help="put blue first, as OpenCV does")
    group.add_argument(
        "--fit",
        choices=("crop", "stretch"),
        default="crop",
        help="keep the proportions and the centre, or all of the image (default: crop)",
    )
    group.add_argument(
        "--layout", choices=("nchw", "nhwc"), help="needed if the input's shape does not tell"
    )


def read_image(
    path: Path, declared: Input, options: Namespace, steps: Steps | None
) -> tuple[Array, str]:
    """The array for the input, and a note on how it was made."""
    image = _decoded(path, options.white)
    frame = _frame(declared, options.layout)
    pixels = _pixels(image, frame, options.fit)
    values, scaling = _normalized(pixels, declared, options, steps)
    mode = _MODES[frame.channels]
    if options.bgr and frame.channels > 1:
        values, mode = values[..., [2, 1, 0, 3][: frame.channels]], mode.replace("RGB", "BGR")
    array = values if frame.layout == "nhwc" else values.transpose(2, 0, 1)
    colours = "grey" if mode == "L" else mode
    note = f"{pixels.shape[0]}x{pixels.shape[1]} {colours}, {frame.layout}, {scaling}"
    return array, note


def _decoded(path: Path, white: int | None) -> Image:
    """A file's image, upright and with 8 bits for each of red, green, blue and alpha."""
    if find_spec("PIL") is None:
        raise ModuleNotFoundError(
            f"{str(path)!r} is not a NumPy file, and reading an image needs Pillow: "
            "pip install pillow"
        )
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
            return upright_rgba(file, white)
    except UnidentifiedImageError:
        with path.open("rb") as raw:
            if raw.read(4) in _TIFF_STARTS:
                raise FormatError(
                    f"{str(path)!r} is a TIFF that is damaged, or whose samples Pillow cannot "
                    "read, such as float64. Convert it, or pass a .npy file"
                ) from None
        raise FormatError(f"{str(path)!r} is neither a NumPy file nor a known image") from None
    except Exception as error:  # each of Pillow's decoders has its own for a damaged file
        raise FormatError(f"cannot read the image {str(path)!r}: {error}") from None


def _frame(declared: Input, layout: str | None) -> _Frame:
    sizes = [size if isinstance(size, int) else None for size in declared.shape or [None] * 4]
    if len(sizes) not in (3, 4) or sizes[:-3] not in ([], [1], [None]) or 0 in sizes:
        raise ShapeError(f"the model takes {declared}, which is not one image: pass a .npy file")
    a, b, c = sizes[-3:]
    readings = {"nchw": (a, b, c), "nhwc": (c, a, b)}
    fitting = [name for name, (channels, _, _) in readings.items() if channels in _MODES]
    if layout is None and len(fitting) == 1:
        (layout,) = fitting
    if layout is None and (fitting or None in (a, c)):
        raise ArgumentError(f"the model takes {declared}: say with --layout where the colours go")
    channels, height, width = readings[layout or "nchw"]
    if channels not in (None, *_MODES):
        raise ShapeError(f"the model takes {declared}, but an image has 1, 3 or 4 channels")
    return _Frame(layout or "nchw", channels or 3, height, width)


def _pixels(image: Image, frame: _Frame, fit: str) -> Array:
    """An image fitted to the frame, as an array (height, width, channels) from 0 to 1."""
    from PIL import Image, ImageOps

    if frame.channels != 4:  # what is transparent looks white, whatever colour it stores
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image).convert(_MODES[frame.channels])
    scale = max((frame.height or 0) / image.height, (frame.width or 0) / image.width) or 1
    width = frame.width or max(1, round(image.width * scale))
    height = frame.height or max(1, round(image.height * scale))
    require_memory(f"an image of {height}x{width}", height * width * frame.channels * 16)
    if fit == "crop":
        image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    else:
        image = image.resize((width, height), Image.Resampling.BICUBIC)
    return np.atleast_3d(np.asarray(image, np.float32)) / 255


def _normalized(
    pixels: Array, declared: Input, options: Namespace, steps: Steps | None
) -> tuple[Array, str]:
    channels, is_real = pixels.shape[-1], is_float(declared.dtype) or steps is not None
    is_own = options.mean or options.std
    if steps and not (is_own or options.normalize):  # its steps were chosen to cover its images
        least, most = range_of(declared.dtype)
        return np.rint(pixels * (most - least) + least).astype(np.int64), f"{least} to {most}"
    usual = "none" if not is_real else "imagenet" if channels == 3 and not is_own else "unit"
    name = options.normalize or usual
    mean, std = options.mean or _NORMALIZATIONS[name][0], options.std or _NORMALIZATIONS[name][1]
    if {len(mean), len(std)} - {1, channels} or 0 in std:
        raise ArgumentError(
            f"mean {mean} and std {std} must each have one number, or one for each of the "
            f"model's {channels} channels, and no std may be 0"
        )
    values = (pixels - np.array(mean, np.float32)) / np.array(std, np.float32)
    note = f"mean {mean}, std {std}" if is_own else f"normalize {name}"
    if steps:
        levels = np.rint(values / steps.scale + steps.zero_point).clip(*range_of(declared.dtype))
        return levels.astype(np.int64), f"{note}, quantised"
    return values if is_real else np.rint(values).astype(np.int64), note
