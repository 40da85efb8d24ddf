"""The layers that a `Graph` is built from. Their arrays are their inputs, not their fields."""

# Only imported, so that a saved model can name their layers.
from tilewright.graph.layers import (  # noqa: F401
    blocks,
    detection,
    einsum,
    encoders,
    multihead,
    placing,
    sampling,
    signals,
)
from tilewright.graph.layers.arithmetic import Activation, Arithmetic, Cast, Clip
from tilewright.graph.layers.attention import Attention
from tilewright.graph.layers.base import Layer
from tilewright.graph.layers.convolution import Conv, ConvTranspose
from tilewright.graph.layers.indexing import Gather
from tilewright.graph.layers.matmul import MatMul
from tilewright.graph.layers.movement import Concat, Pad
from tilewright.graph.layers.normalization import BatchNorm, GroupNorm, LayerNorm
from tilewright.graph.layers.pooling import Pool
from tilewright.graph.layers.quantization import Dequantize, Quantize
from tilewright.graph.layers.recurrent import Recurrent
from tilewright.graph.layers.reduction import Reduce, Softmax
from tilewright.graph.layers.resize import Resize
from tilewright.graph.layers.selection import TopK
from tilewright.graph.layers.views import Flatten, Reshape, Slice, Split, Transpose

__all__ = [
    "Activation",
    "Arithmetic",
    "Attention",
    "BatchNorm",
    "Cast",
    "Clip",
    "Concat",
    "Conv",
    "ConvTranspose",
    "Dequantize",
    "Flatten",
    "Gather",
    "GroupNorm",
    "Layer",
    "LayerNorm",
    "MatMul",
    "Pad",
    "Pool",
    "Quantize",
    "Recurrent",
    "Reduce",
    "Reshape",
    "Resize",
    "Slice",
    "Softmax",
    "Split",
    "TopK",
    "Transpose",
]
