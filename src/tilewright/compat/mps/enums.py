"""The enumerations, with Apple's numbers. Archives hold those numbers."""

from enum import STRICT, IntEnum, IntFlag


class MTLCommandBufferStatus(IntEnum):
    not_enqueued = 0
    enqueued = 1
    committed = 2
    scheduled = 3
    completed = 4
    error = 5


class MPSKernelOptions(IntFlag, boundary=STRICT):
    """Hints. A kernel keeps them, and none changes what it does."""

    none = 0
    skip_api_validation = 1
    allow_reduced_precision = 2
    disable_internal_tiling = 4
    insert_debug_groups = 8
    verbose = 16


class MPSImageEdgeMode(IntEnum):
    zero = 0
    clamp = 1


class MPSImageFeatureChannelFormat(IntEnum):
    unorm8 = 1
    unorm16 = 2
    float16 = 3
    float32 = 4


class MPSDataLayout(IntEnum):
    height_x_width_x_feature_channels = 0
    feature_channels_x_height_x_width = 1


class MPSDataType(IntEnum):
    uint8 = 8  # only for the weights of a convolution
    float16 = 0x10000000 | 16
    float32 = 0x10000000 | 32


class MPSNNPaddingMethod(IntFlag, boundary=STRICT):
    """One alignment, one place for an odd pixel and one size, joined by `|`."""

    align_centered = 0
    align_top_left = 1
    align_bottom_right = 2
    add_remainder_to_top_left = 0
    add_remainder_to_top_right = 4
    add_remainder_to_bottom_left = 8
    add_remainder_to_bottom_right = 12
    size_valid_only = 0
    size_same = 16
    size_full = 32
    custom = 1 << 14  # only from a policy's `padding_method`
    exclude_edges = 1 << 15  # changes nothing: these methods pad as far as their windows reach


class MPSCNNConvolutionFlags(IntEnum):
    none = 0


class MPSCNNConvolutionGradientOption(IntFlag, boundary=STRICT):
    gradient_with_data = 1
    gradient_with_weights_and_bias = 2
    all = 3


class MPSCNNWeightsQuantizationType(IntEnum):
    none = 0
    linear = 1
    lookup_table = 2


class MPSNNConvolutionAccumulatorPrecisionOption(IntEnum):
    """A hint. Sums are kept in float32 at least."""

    half = 0
    float = 1


class MPSCNNNeuronType(IntEnum):
    none = 0
    relu = 1
    linear = 2
    sigmoid = 3
    hard_sigmoid = 4
    tanh = 5
    absolute = 6
    soft_plus = 7
    soft_sign = 8
    elu = 9
    prelu = 10
    relun = 11
    power = 12
    exponential = 13
    logarithm = 14
    gelu = 15
