"""Operators on weights that are quantised in blocks, to a few bits each."""

import functools
import math
from statistics import NormalDist
from typing import Any, Literal

import numpy as np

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


def unpacked(packed: Tensor, bits: int) -> Tensor:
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
    weight_prepacked: Literal[0] = 0,
) -> Tensor:
    """`accuracy_level` is the least precision that the model accepts, and f32 meets each."""
    packed, scales = _in_columns(packed, N), _in_columns(scales, N).astype(ct.f32)
    if zeros is None:
        zeros = ct.full(scales.shape, 2.0 ** (bits - 1))
    else:
        zeros = _in_columns(zeros, N)
        zeros = zeros if zeros.dtype.floating else ct.stack(_planes(zeros, bits), 1).reshape(-1, N)[: len(scales)]
    rows = x.reshape(math.prod(x.shape[:-1]), K).astype(ct.f32)
    if groups is None:
        product = _times_blocks(rows, packed.reshape(len(scales), block_size * bits // 8, N), scales, zeros, bits)
    else:
        codes = ct.stack(_planes(packed, bits), 1).reshape(-1, N)[:K]
        product = rows @ ((codes - zeros[groups[:K]]) * scales[groups[:K]])
    return (product if bias is None else product + bias).reshape(*x.shape[:-1], N).astype(x.dtype)


def _in_columns(weights: Tensor, count: int) -> Tensor:
    """With a column for each output, so that neighbours decode alike. A constant is rearranged only once."""
    return weights.reshape(count, -1).T.copy()


def _planes(packed: Tensor, bits: int) -> list[Tensor]:
    """The first code of each byte, the second of each, and so on."""
    return [(packed.astype(ct.i32) >> shift & (1 << bits) - 1).astype(ct.f32) for shift in range(0, 8, bits)]


def _times_blocks(rows: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor, bits: int) -> Tensor:
    """`packed` is [blocks, bytes, outputs]. A single row is summed as the weights are decoded, which stores none."""
    (blocks, length, outputs), per_byte, single = packed.shape, 8 // bits, len(rows) == 1
    if missing := blocks * length * per_byte - rows.shape[1]:
        rows = ct.pad(rows, [0, (0, missing)])
    terms = []
    for at, codes in enumerate(_planes(packed, bits)):
        weights, inputs = (codes - zeros[:, None]) * scales[:, None], rows[:, at::per_byte]
        terms.append(inputs.reshape(blocks, length, 1) * weights if single else inputs @ weights.reshape(-1, outputs))
    total = functools.reduce(ct.add, terms)
    return ct.sum(total, (0, 1))[None] if single else total


def _normal_floats() -> list[float]:
    """NF4's 16 values: evenly spaced quantiles of the normal distribution, 7 below zero and 8 above, scaled to 1."""
    outermost = 1 - (1 / 32 + 1 / 30) / 2
    shares = [*np.linspace(1 - outermost, 0.5, 8), *np.linspace(0.5, outermost, 9)[1:]]
    return [NormalDist().inv_cdf(share) / NormalDist().inv_cdf(outermost) for share in shares]


_SMALL_FLOATS = [sign * size / 12 for sign in (1, -1) for size in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]


@operator("MatMulBnb4", domains=[MICROSOFT])
def matmul_four_bit_floats(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    training_mode: int = 0,
    transB: int = 1,
) -> Tensor:
    """A byte's high half comes first, and a block may run on from one row of the weights to the next."""
    table = ct.constant(_normal_floats() if quant_type else _SMALL_FLOATS, ct.f32)
    codes = ct.stack([packed >> 4, packed & 15], -1).ravel()
    blocks = ct.pad(codes, [(0, scales.size * block_size - codes.size)]).reshape(scales.size, block_size)
    weights = (ct.gather(table, blocks) * scales.reshape(-1, 1)).ravel()[: N * K].reshape(N, K)
    return (x @ (weights.T if transB else weights)).astype(x.dtype)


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
        codes = unpacked(codes, bits)
        offsets = ct.full((), 2 ** (bits - 1)) if offsets is None else unpacked(offsets, bits)[..., : factors.shape[-1]]
    return dequantise(codes, factors, offsets, axis=-1, block_size=block_size)


@operator("DequantizePacked", converts=True)
def dequantise_packed(data: Known, *, format: GgufFormat, shape: list[int], output_dtype: int = 1) -> Tensor:
    weights = ct.constant(data, format.removeprefix("gguf:"))
    return ct.dequantize(weights).reshape(shape).astype(values.dtype_for(output_dtype))
