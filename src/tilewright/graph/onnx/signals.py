"""Converters for the operators that transform signals and sample images."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilewright.graph.importing import Late
from tilewright.graph.layers.sampling import GridSample, RoiAlign
from tilewright.graph.layers.signals import Fourier, Frames, MelFilters
from tilewright.graph.onnx.call import Call, Converter
from tilewright.graph.onnx.tensors import element_type

_INTERPOLATIONS = {
    **{name: name for name in ("linear", "nearest", "cubic")},
    "bilinear": "linear",
    "bicubic": "cubic",
}


def _fourier(call: Call) -> Any:
    axis = call.parameter("axis", 2, 1 if call.opset < 20 else -2)
    flags = {name: call.flag(name) for name in ("inverse", "onesided")}
    return call.emit(Fourier, call[0], axis=axis, length=call.late(1), **flags)


def _short_time_fourier(call: Call) -> Any:
    window = filter(None, [call.optional(2)])
    frames = call.emit(Frames, call[0], *window, step=Late(call[1]), length=call.late(3))
    return call.emit(Fourier, frames, onesided=call.flag("onesided", True))


def _mel_filters(call: Call) -> Any:
    dtype = element_type(call.attribute("output_datatype", 1)).name
    sizes: dict[str, Any] = {"bands": Late(call[0]), "length": Late(call[1])}
    return call.emit(MelFilters, call[2], call[3], call[4], dtype=dtype, **sizes)


def _grid_sample(call: Call) -> Any:
    mode, padding = call.word("mode", _INTERPOLATIONS), call.attribute("padding_mode", "zeros")
    fields = {"mode": mode, "padding": padding, "align_corners": call.flag("align_corners")}
    return call.emit(GridSample, call[0], call[1], **fields)


def _roi_align(call: Call) -> Any:
    shifts = {"half_pixel": call.opset >= 16, "output_half_pixel": False}
    return call.emit(
        RoiAlign,
        *(call[position] for position in range(3)),
        size=(call.attribute("output_height", 1), call.attribute("output_width", 1)),
        kind=call.word("mode", {"avg": "average", "max": "max"}),
        half_pixel=call.word("coordinate_transformation_mode", shifts),
        **call.fields(samples="sampling_ratio", scale="spatial_scale"),
    )


OPERATORS: Mapping[str, Converter] = {
    "DFT": _fourier,
    "STFT": _short_time_fourier,
    "MelWeightMatrix": _mel_filters,
    "GridSample": _grid_sample,
    "RoiAlign": _roi_align,
}
