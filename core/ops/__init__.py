"""The ops that devices see. A backend needs only `PRIMITIVES`: every other op carries its decomposition."""

from crosstie.core.arrays.products import Contract
from crosstie.core.arrays.scatters import Accumulate
from crosstie.core.arrays.sorting import Sort
from crosstie.core.graph.primitives import Copy, CumSum, Fused, Gather, Map, Matmul, Reduce, Scatter, TopK
from crosstie.core.ops.attention import Attention
from crosstie.core.ops.convolution import Conv
from crosstie.core.ops.linear import Dequantize, Embed, ExpertLinear, Linear, LinearParts
from crosstie.core.ops.map_reduce import MapReduce
from crosstie.core.ops.norms import L2Norm, LayerNorm, RmsNorm, Softmax
from crosstie.core.ops.sequence.cached_attention import CachedAttention
from crosstie.core.ops.sequence.paged_attention import PagedAttention
from crosstie.core.ops.sequence.recurrent import CausalConv, GatedDelta
from crosstie.core.ops.sequence.rope import Rope

PRIMITIVES = (Map, Copy, Reduce, Matmul, Gather, Scatter, CumSum, TopK)

__all__ = [
    "PRIMITIVES",
    "Accumulate",
    "Attention",
    "CachedAttention",
    "CausalConv",
    "Contract",
    "Conv",
    "Copy",
    "CumSum",
    "Dequantize",
    "Embed",
    "ExpertLinear",
    "Fused",
    "GatedDelta",
    "Gather",
    "L2Norm",
    "LayerNorm",
    "Linear",
    "LinearParts",
    "Map",
    "MapReduce",
    "Matmul",
    "PagedAttention",
    "Reduce",
    "RmsNorm",
    "Rope",
    "Scatter",
    "Softmax",
    "Sort",
    "TopK",
]
