"""MKL-DNN 0.x's C++ interface, on any engine: write `.` for its `::`."""

from tilewright.compat.mkldnn.attributes import post_ops, primitive_attr
from tilewright.compat.mkldnn.combining import concat, sum
from tilewright.compat.mkldnn.convolution import (
    convolution_backward_data,
    convolution_backward_weights,
    convolution_forward,
)
from tilewright.compat.mkldnn.deconvolution import (
    deconvolution_backward_data,
    deconvolution_backward_weights,
    deconvolution_forward,
)
from tilewright.compat.mkldnn.descriptors import primitive_desc
from tilewright.compat.mkldnn.eltwise import eltwise_backward, eltwise_forward
from tilewright.compat.mkldnn.engines import engine
from tilewright.compat.mkldnn.enums import (
    algorithm,
    batch_normalization_flag,
    padding_kind,
    prop_kind,
    query,
    round_mode,
)
from tilewright.compat.mkldnn.errors import error, status
from tilewright.compat.mkldnn.inner_product import (
    inner_product_backward_data,
    inner_product_backward_weights,
    inner_product_forward,
)
from tilewright.compat.mkldnn.lrn import lrn_backward, lrn_forward
from tilewright.compat.mkldnn.memories import memory
from tilewright.compat.mkldnn.normalization import (
    batch_normalization_backward,
    batch_normalization_forward,
)
from tilewright.compat.mkldnn.pooling import pooling_backward, pooling_forward
from tilewright.compat.mkldnn.primitives import primitive
from tilewright.compat.mkldnn.reordering import reorder
from tilewright.compat.mkldnn.softmax import softmax_backward, softmax_forward
from tilewright.compat.mkldnn.streams import stream
from tilewright.compat.mkldnn.views import view

__all__ = [
    "algorithm",
    "batch_normalization_backward",
    "batch_normalization_flag",
    "batch_normalization_forward",
    "concat",
    "convolution_backward_data",
    "convolution_backward_weights",
    "convolution_forward",
    "deconvolution_backward_data",
    "deconvolution_backward_weights",
    "deconvolution_forward",
    "eltwise_backward",
    "eltwise_forward",
    "engine",
    "error",
    "inner_product_backward_data",
    "inner_product_backward_weights",
    "inner_product_forward",
    "lrn_backward",
    "lrn_forward",
    "memory",
    "padding_kind",
    "pooling_backward",
    "pooling_forward",
    "post_ops",
    "primitive",
    "primitive_attr",
    "primitive_desc",
    "prop_kind",
    "query",
    "reorder",
    "round_mode",
    "softmax_backward",
    "softmax_forward",
    "status",
    "stream",
    "sum",
    "view",
]

# As in C++, the members of these are also names of the namespace.
for _kind in (algorithm, batch_normalization_flag, padding_kind, prop_kind, query, round_mode):
    globals().update(_kind.__members__)
    __all__ += _kind.__members__
