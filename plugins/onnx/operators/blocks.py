"""Operators on weights that are quantised in blocks, to a few bits each."""

from typing import Any, Literal

import crosstie as ct
from crosstie import Tensor
from crosstie.backends import FORMATS
from crosstie.plugins.onnx import values
from crosstie.plugins.onnx.errors import supported
from crosstie.plugins.onnx.graphs import Run
from crosstie.plugins.onnx.operators.indexing import checked
from crosstie.plugins.onnx.operators.quantised import dequantise
from crosstie.plugins.onnx.table import MICROSOFT, operator
from crosstie.plugins.onnx.values import Known

GgufFormat: Any = Literal[*(f"gguf:{dtype.name.lower()}" for dtype in FORMATS)]


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """Along the last axis, lowest bits first."""
    codes = packed[..., None] >> ct.arange(0, 8, bits, dtype=ct.u8) & ((1 << bits) - 1)
    return codes.reshape(*packed.shape[:-1], packed.shape[-1] * (8 // bits))


@operator("MatMulNBits", domains=[MICROSOFT])
def matmul_n_bits(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """`accuracy_level` is the least precision that the model accepts, and f32 meets each."""
    codes, scales = _unpacked(packed.reshape(N, -1), bits).astype(ct.f32), scales.reshape(N, -1)
    if zeros is None:
        zeros = ct.full(scales.shape, 2.0 ** (bits - 1))
    zeros = (zeros if zeros.dtype.floating else _unpacked(zeros.reshape(N, -1), bits)).reshape(N, -1)[
        :, : scales.shape[1]
    ]
    if groups is None:
        weights = ((codes.reshape(N, -1, block_size) - zeros[..., None]) * scales[..., None]).reshape(N, -1)[:, :K]
    else:
        weights = (codes[:, :K] - ct.take(zeros, groups[:K], 1)) * ct.take(scales, groups[:K], 1)
    return ct.linear(x, weights, bias).astype(x.dtype)


@operator("GatherBlockQuantized", domains=[MICROSOFT], converts=True)
def gather_blocks(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    run: Run,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: Literal[0] = 0,
    quantize_axis: int = 1,
) -> Tensor:
    supported(quantize_axis % table.ndim == table.ndim - 1 > 0, "quantising along any axis but the last")
    rows = checked(indices, len(table), run)
    codes, factors, offsets = table[rows], scales[rows], None if zeros is None else zeros[rows]
    if not isinstance(table, values.Narrow):
        codes = _unpacked(codes, bits)
        offsets = (
            ct.full((), 2 ** (bits - 1)) if offsets is None else _unpacked(offsets, bits)[..., : factors.shape[-1]]
        )
    return dequantise(codes, factors, offsets, axis=-1, block_size=block_size)


@operator("DequantizePacked", converts=True)
def dequantise_packed(data: Known, *, format: GgufFormat, shape: list[int], output_dtype: int = 1) -> Tensor:
    weights = ct.constant(data, format.removeprefix("gguf:"))
    return ct.dequantize(weights).reshape(shape).astype(values.dtype_for(output_dtype))
