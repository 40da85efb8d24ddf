"""The enumerations. Wherever a member is taken, its name will do."""

from __future__ import annotations

from enum import STRICT, Enum, IntFlag, auto
from typing import Any

from tilewright.operations.elements import DType, as_dtype


class Named(Enum):
    """An enumeration whose values are its names, which saved descriptors hold."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[Any]) -> str:
        return name

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__


class prop_kind(Named):
    forward_training = auto()
    forward_inference = auto()
    backward = auto()
    backward_data = auto()
    backward_weights = auto()
    forward = "forward_training"
    forward_scoring = "forward_inference"


class algorithm(Named):
    convolution_auto = auto()
    convolution_direct = auto()
    convolution_winograd = auto()
    deconvolution_direct = auto()
    deconvolution_winograd = auto()
    eltwise_relu = auto()
    eltwise_tanh = auto()
    eltwise_elu = auto()
    eltwise_square = auto()
    eltwise_abs = auto()
    eltwise_sqrt = auto()
    eltwise_linear = auto()
    eltwise_bounded_relu = auto()
    eltwise_soft_relu = auto()
    eltwise_logistic = auto()
    eltwise_exp = auto()
    eltwise_gelu = auto()
    lrn_across_channels = auto()
    lrn_within_channel = auto()
    pooling_max = auto()
    pooling_avg_include_padding = auto()
    pooling_avg_exclude_padding = auto()
    pooling_avg = "pooling_avg_exclude_padding"


class padding_kind(Named):
    zero = auto()


class round_mode(Named):
    round_nearest = auto()
    round_down = auto()


class batch_normalization_flag(IntFlag, boundary=STRICT):
    use_global_stats = 1
    use_scale_shift = 2
    fuse_bn_relu = 4


class query(Named):
    """What `query_mpd` takes."""

    input_pd = auto()
    output_pd = auto()
    src_pd = auto()
    diff_src_pd = auto()
    weights_pd = auto()
    diff_weights_pd = auto()
    dst_pd = auto()
    diff_dst_pd = auto()
    workspace_pd = auto()


class data_type(Named):
    f32 = auto()
    bf16 = auto()
    f16 = auto()
    s32 = auto()
    s16 = auto()
    s8 = auto()
    u8 = auto()

    @property
    def _dtype(self) -> DType:
        kind, bits = self.name.rstrip("0123456789"), self.name.lstrip("bfsu")
        stem = {"f": "float", "bf": "bfloat", "s": "int", "u": "uint"}[kind]
        return as_dtype("data_type", stem + bits)


class engine_kind(Named):
    any = auto()
    cpu = auto()
    gpu = auto()


class stream_kind(Named):
    any = auto()
    eager = auto()
    lazy = auto()


class post_op_kind(Named):
    sum = auto()
    eltwise = auto()


FLOATS = (data_type.f32, data_type.bf16, data_type.f16)
BYTES = (data_type.u8, data_type.s8)
FORWARD = (prop_kind.forward_training, prop_kind.forward_inference)


def family(prefix: str) -> list[algorithm]:
    return [kind for kind in algorithm if kind.name.startswith(prefix)]


def unscope(owner: type, *kinds: type[Enum]) -> None:
    """Make the members of enumerations attributes of the class that holds them, as in C++."""
    for kind in kinds:
        for name, value in kind.__members__.items():
            setattr(owner, name, value)
