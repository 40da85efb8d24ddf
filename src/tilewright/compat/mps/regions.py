"""Points, sizes and regions. Each is a named tuple, and a plain tuple will do for any."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright.errors import ArgumentError
from tilewright.operations.intake import Array
from tilewright.operations.parameters import integer, is_sequence, show

NSUIntegerMax = (1 << 64) - 1


class MTLOrigin(NamedTuple):
    x: int = 0
    y: int = 0
    z: int = 0


class MPSOffset(NamedTuple):
    """A position in an image. Unlike an origin, it may be negative."""

    x: int = 0
    y: int = 0
    z: int = 0


class MTLSize(NamedTuple):
    width: int
    height: int
    depth: int = 1


class MTLRegion(NamedTuple):
    """A box of pixels. Its z and its depth count the images of a batch."""

    origin: MTLOrigin
    size: MTLSize


EVERYTHING = MTLSize(NSUIntegerMax, NSUIntegerMax, NSUIntegerMax)
MPSRectNoClip = MTLRegion(MTLOrigin(), EVERYTHING)


def MTLRegionMake2D(x: int, y: int, width: int, height: int) -> MTLRegion:
    """A rectangle of the first image."""
    return MTLRegionMake3D(x, y, 0, width, height, 1)


def MTLRegionMake3D(x: int, y: int, z: int, width: int, height: int, depth: int) -> MTLRegion:
    return as_region("a region", ((x, y, z), (width, height, depth)))


def crop(pixels: Array, region: MTLRegion) -> Array:
    """The part of an (N, H, W, C) array that lies in the region."""
    (x, y, z), (width, height, depth) = region
    return pixels[z : z + depth, y : y + height, x : x + width]


def unsigned(name: str, value: Any) -> int:
    """A count. Swift's `Int.max` and Objective-C's `NSUIntegerMax` both mean no limit."""
    is_unlimited = type(value) is int and value in (NSUIntegerMax, NSUIntegerMax >> 1)
    return NSUIntegerMax if is_unlimited else integer(name, value, least=0)


def positive(name: str, value: Any) -> int:
    return integer(name, value, least=1)


def as_origin(name: str, value: Any) -> MTLOrigin:
    return MTLOrigin(*_coordinates(name, value, lambda name, n: integer(name, n, least=0)))


def as_offset(name: str, value: Any) -> MPSOffset:
    offset = MPSOffset(*_coordinates(name, value, integer))
    integer(f"{name}.z, which is the index of an image,", offset.z, least=0)
    return offset


def as_size(name: str, value: Any) -> MTLSize:
    return MTLSize(*_coordinates(name, value, unsigned))


def as_region(name: str, value: Any) -> MTLRegion:
    if not is_sequence(value) or len(value) != 2:
        raise ArgumentError(f"{name} must be an MTLRegion, (origin, size), got {show(value)}")
    return MTLRegion(as_origin(f"{name}.origin", value[0]), as_size(f"{name}.size", value[1]))


def _coordinates(name: str, value: Any, check: Callable[[str, Any], int]) -> list[int]:
    if not is_sequence(value) or len(value) not in (2, 3):
        raise ArgumentError(f"{name} must be two or three integers, got {show(value)}")
    return [check(f"each part of {name}", number) for number in value]
