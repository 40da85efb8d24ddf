"""Packs the weights twice, transformed and plain, and takes their profile on the way."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from tilewright.cpu.gemm.packing import PanelPacker
from tilewright.cpu.gemm.panels import padded_pitch
from tilewright.cpu.ops.convolution.weights import packer_of
from tilewright.cpu.ops.convolution.winograd.profile import Profile, Profiler, emit_profile
from tilewright.cpu.ops.convolution.winograd.schemes import Scheme
from tilewright.cpu.ops.convolution.winograd.tiles import Tiling
from tilewright.cpu.ops.convolution.winograd.transforms import strided, transform
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box, Grid
from tilewright.kernels.views import View
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer


class Packed(NamedTuple):
    transformed: View  # [panel, point], through all groups, of matrices [input, output]
    plain: Pointer  # [group, panel, tap, input, output], for the targets that are summed directly
    profile: Profile


def pack(program: Program, tiling: Tiling, width: int) -> Packed:
    p, taps = tiling.problem, prod(tiling.problem.window)
    packer = packer_of(program, p, width)
    profiler = Profiler.of(program, p, packer)
    tap_stride = padded_pitch(packer.pieces.steps[2] * width, p.dtype)
    piece = View(program.local(p.dtype, taps * tap_stride), (tap_stride,))
    # A transform writes to all points at once, so their matrices must not share the caches' sets.
    panels, pitch = packer.matrices // taps, padded_pitch(p.inputs * width, p.dtype)
    plain = panels * tiling.points * pitch
    size = plain + packer.matrices * p.inputs * width
    with program.packing(p.weights, p.dtype, size + Profile.size(p)) as base:
        transformed = View(base, (tiling.points * pitch, pitch))
        packed = Packed(transformed, base + plain, Profile.at(base + size, p))
        program.step(_emit, packer.pieces, packer, tiling.schemes, piece, packed, profiler)
        program.step(emit_profile, Grid.each(p.groups), profiler, packed.profile)
    return packed


def _emit(
    k: Kernel,
    box: Box,
    packer: PanelPacker,
    schemes: tuple[Scheme, ...],
    piece: View,
    packed: Packed,
    profiler: Profiler,
) -> None:
    window, points = [s.window for s in schemes], [s.points for s in schemes]
    matrices = {axis: scheme.matrices.filters for axis, scheme in enumerate(schemes)}
    (_, _, first), (_, _, inputs) = box
    strides, lanes = (packer.inputs * packer.width,), k.lanes(piece.base.dtype)
    start = packed.transformed.at(packer.panel(box)) + first * packer.width
    target = View(start, packed.transformed.strides[1:])
    plain = View(packer.place(box, packed.plain, packer.taps), strides)

    packer.read(k, box, piece.base, piece.strides[0])
    with k.loop(0, inputs * packer.width, lanes) as i:
        transform(
            k, matrices, strided(piece.moved(i), window), window, strided(target.moved(i), points)
        )
    with k.loop(packer.taps) as tap, k.loop(0, inputs * packer.width, lanes) as i:
        (plain.at(tap) + i).stream((piece.at(tap) + i).load(lanes))
    k.end_streams()
    profiler.measure(k, piece, packer.panel(box), first, inputs)
