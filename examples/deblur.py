"""Blur a photograph as a shaking camera would, then restore it by conjugate gradients.

The blur A is a convolution, and `conv_backward_data` is its exact adjoint. The restored image x
minimises |A x - blurred|^2 + SMOOTHING * |L x|^2, where L is the Laplacian.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageOps

import tilewright as tw

Planes = NDArray[np.float32]  # (colour, 1, height, width): a batch of one-channel images

SHAKE_PIXELS = 17
SMOOTHING = 2e-4
LAPLACIAN = [[0, 1, 0], [1, -4, 1], [0, 1, 0]]
LONGEST_SIDE = 1600


class TimedPrimitive:
    """A compiled convolution with prepared weights, which keeps count of its speed."""

    def __init__(self, operation: tw.Operation, weights: Planes, outputs: int) -> None:
        self.plan = tw.plan(operation, constant=("w",))
        self._primitive = self.plan.compile()
        self._packed = self._primitive.prepare("w", weights)
        self._flops, self._seconds = 2 * weights.size * outputs, list[float]()

    def __call__(self, planes: Planes) -> Planes:
        start = time.perf_counter()
        result: Planes = self._primitive(planes, self._packed)
        self._seconds.append(time.perf_counter() - start)
        return result

    def __str__(self) -> str:
        seconds, (*_, height, width) = np.median(self._seconds), self.plan.specs["w"].shape
        return (
            f"{self.plan.operation.name:<19}{f'{height}x{width}':>6}  {self.plan.name:<14}"
            f"{len(self._seconds):>5} calls{seconds * 1e3:>8.2f} ms each"
            f"{self._flops / seconds / 1e9:>7.0f} GFLOP/s"
        )


def filter_and_adjoint(taps: object, planes: Planes) -> tuple[TimedPrimitive, TimedPrimitive]:
    weights = np.asarray(taps, np.float32)[None, None]
    forward = tw.Conv(planes, weights)
    filtered = forward.outputs["y"]
    adjoint = tw.ConvBackwardData(filtered, weights, planes.shape)
    return (
        TimedPrimitive(forward, weights, filtered.size),
        TimedPrimitive(adjoint, weights, filtered.size),
    )


def camera_shake(size: int) -> NDArray[np.float64]:
    """The curved streak that one point of light leaves."""
    moment = np.linspace(-1, 1, 1000)
    rows, columns = 0.7 * np.sin(2.6 * moment), 0.95 * moment
    streak = np.histogram2d(rows, columns, bins=size, range=[(-1, 1), (-1, 1)])[0]
    return streak / moment.size


def conjugate_gradients(
    apply: Callable[[Planes], Planes], wanted: Planes, guess: Planes, steps: int
) -> Planes:
    """Solve apply(x) = wanted, for a symmetric positive operator."""
    x, residual = guess.copy(), wanted - apply(guess)
    direction, error = residual.copy(), dot(residual, residual)
    for _ in range(steps):
        applied = apply(direction)
        if (curvature := dot(direction, applied)) <= 0:  # already solved, as for a flat image
            break
        x += error / curvature * direction
        residual -= error / curvature * applied
        previous, error = error, dot(residual, residual)
        direction = residual + error / previous * direction
    return x


def dot(a: Planes, b: Planes) -> float:
    return float((a * b).sum())  # not BLAS, whose idle threads would spin on the kernels' cores


def read_photograph(path: Path | None) -> Planes:
    if path is None:
        from skimage import data

        image = Image.fromarray(data.astronaut())  # Eileen Collins, by NASA; public domain
    else:
        image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith("I;16"):  # Pillow would clip these at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = image.convert("RGB")
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    if min(image.size) < 2 * SHAKE_PIXELS:
        raise ValueError(f"it has {image.size} pixels, and needs {2 * SHAKE_PIXELS} a side")
    return np.ascontiguousarray(np.asarray(image).transpose(2, 0, 1)[:, None], np.float32)


def side_by_side(panels: dict[str, Planes]) -> Image.Image:
    pixels = np.concatenate(list(panels.values()), axis=-1)[:, 0].transpose(1, 2, 0)
    picture = Image.fromarray(pixels.clip(0, 255).round().astype(np.uint8))
    for i, caption in enumerate(panels):
        corner = (10 + i * picture.width // len(panels), 8)
        ImageDraw.Draw(picture).text(corner, caption, font_size=20, stroke_width=2, stroke_fill=0)
    return picture


def psnr(planes: Planes, truth: Planes) -> str:
    error = float(np.mean((planes.clip(0, 255) - truth) ** 2))
    return f"{10 * np.log10(255**2 / error):.1f} dB" if error else "exact"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", nargs="?", type=Path, help="by default, a sample")
    parser.add_argument("--output", type=Path, default=Path("build/deblur.png"))
    parser.add_argument("--steps", type=int, default=80)
    arguments = parser.parse_args()
    try:
        sharp = read_photograph(arguments.photograph)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {arguments.photograph}: {error}")

    blur, blur_adjoint = filter_and_adjoint(camera_shake(SHAKE_PIXELS), sharp)
    edges, edges_adjoint = filter_and_adjoint(LAPLACIAN, sharp)
    blurred = blur(sharp).round()  # all that an 8-bit camera would keep

    # The blurred image is smaller: light from beyond its border fell into it, and is solved for.
    margin, start = SHAKE_PIXELS // 2, time.perf_counter()
    restored = conjugate_gradients(
        lambda x: blur_adjoint(blur(x)) + SMOOTHING * edges_adjoint(edges(x)),
        wanted=blur_adjoint(blurred),
        guess=np.pad(blurred, [(0, 0), (0, 0), (margin, margin), (margin, margin)], "edge"),
        steps=arguments.steps,
    )
    seconds = time.perf_counter() - start

    inside = np.s_[..., margin:-margin, margin:-margin]
    before, after = psnr(blurred, sharp[inside]), psnr(restored[inside], sharp[inside])
    picture = side_by_side({f"Blurred: {before}": blurred, f"Restored: {after}": restored[inside]})
    try:
        arguments.output.parent.mkdir(parents=True, exist_ok=True)
        picture.save(arguments.output)
    except (OSError, ValueError) as error:
        parser.error(f"cannot write {arguments.output}: {error}")

    height, width = sharp.shape[2:]
    print(f"Restored {width}x{height} pixels in {seconds:.2f} s on {tw.get_threads()} threads:")
    print("", blur, blur_adjoint, edges, edges_adjoint, sep="\n  ", end="\n\n")
    print(f"PSNR went from {before} to {after}. See {arguments.output}")


if __name__ == "__main__":
    main()
