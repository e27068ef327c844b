"""The layout in which the tuned kernels read weights (see `kernels/tiles.cuh`), and rows out of it."""

import functools
from collections.abc import Sequence

import numpy as np

from crosstie.backends import FORMATS, Node, Refusal, View, dtypes
from crosstie.backends.cuda.builder import Builder, Chip, Launch, Setting, Variant
from crosstie.backends.dtypes import DType, bf16, f16, i32
from crosstie.backends.expr import Expr, const
from crosstie.backends.generator import ceil_div, render
from crosstie.backends.ops import Embed

LAYOUT = "cuda tiles 1"
TILE, UNIT = 16, 128
_MAX_COLUMNS = 1 << 17
_TABLE_ZERO = 128

# Where a scale is an f16 times a small integer: that integer's bits, and what makes it unsigned.
_FACTORS = {
    **dict.fromkeys((dtypes.Q4_0, dtypes.Q4_1, dtypes.Q5_0, dtypes.Q5_1, dtypes.Q8_0, dtypes.IQ4_NL), (0, 0)),
    dtypes.Q2_K: (4, 0),
    dtypes.Q3_K: (6, 32),
    dtypes.Q4_K: (6, 0),
    dtypes.Q5_K: (6, 0),
    dtypes.Q6_K: (8, 128),
    dtypes.IQ4_XS: (8, 128),
}
TYPES = (f16, bf16, *_FACTORS)


def count(rows: int) -> int:
    return ceil_div(rows, TILE)


def units(columns: int) -> int:
    return ceil_div(columns, UNIT)


def _parts(dtype: DType) -> int:
    return 1 if FORMATS[dtype].minimum is None else 2


def unit_bytes(dtype: DType) -> int:
    if not dtype.quantised:
        return TILE * UNIT * dtype.itemsize
    format, (factor_bits, _) = FORMATS[dtype], _FACTORS[dtype]
    groups = UNIT // format.group
    scale_bits = 16 + groups * factor_bits if factor_bits else 16 * groups
    return TILE * (UNIT * format.bits + _parts(dtype) * scale_bits) // 8


def tile_bytes(dtype: DType, columns: int) -> int:
    return units(columns) * unit_bytes(dtype)


def struct_of(dtype: DType) -> str:
    if not dtype.quantised:
        return f"Floats<{int(dtype is bf16)}>"
    format = FORMATS[dtype]
    zero = _TABLE_ZERO if format.table else format.zero
    table = (np.array(format.table or (), np.int32) + zero).astype(np.uint8).view("<u4")
    fields = (format.bits, zero, format.group, _parts(dtype), *_FACTORS[dtype], *table)
    return f"Quantised<{', '.join(map(str, fields))}>"


def refuse_weight(weight: View) -> Refusal | None:
    if weight.dtype not in TYPES:
        return Refusal(f"it has no tiles of {weight.dtype}")
    if not weight.whole_constant:
        return Refusal("only a whole constant can be repacked")
    if not weight.size or weight.shape[-1] % 32 or weight.shape[-1] > _MAX_COLUMNS:
        return Refusal(f"a tile's rows are a multiple of 32 long, up to {_MAX_COLUMNS:,}")
    return None


def _split(product: Expr, dtype: DType) -> tuple[Expr, Expr]:
    """A scale as its f16 and its integer."""
    return (product.args[0], product.args[1].args[0]) if _FACTORS[dtype][0] else (product, const(0, i32))


def _function(head: str, by_part: Sequence[Expr]) -> str:
    rendered = (render(expr, ["element"], byte=lambda at: f"(int)block[{at}]") for expr in by_part)
    cases = "".join(
        f"if (part == {part}) {{\n{lines}\nreturn {value};\n}}\n" for part, (lines, value) in enumerate(rendered)
    )
    return f"DEVICE {head}(const u8* block, int element, int part = 0) {{\n{cases}return 0;\n}}"


@functools.cache
def repack_source(dtype: DType, prelude: str) -> str:
    codes, scales, factors = [], [], []
    if dtype.quantised:
        format = FORMATS[dtype]
        codes.append(format.code)
        for part, product in enumerate((format.scale, format.minimum)):
            if product is not None:
                scale, factor = _split(product, dtype)
                scales.append(-scale if part else scale)
                factors.append(factor)
    return "\n".join(
        [
            prelude,
            '#include "tiles.cuh"',
            f"using Format = {struct_of(dtype)};",
            f"static_assert(Format::BYTES == {unit_bytes(dtype)});",
            f"constexpr int BLOCK = {dtype.block}, BLOCK_BYTES = {dtype.itemsize};",
            *map(_function, ("int code", "float scale", "int factor"), (codes, scales, factors)),
            '#include "repack.cu"\n',
        ]
    )


def _refuse_embed(node: Node, chip: Chip) -> Refusal | None:
    return refuse_weight(node.inputs[0])


def _embed(node: Node, setting: Setting) -> Sequence[Launch]:
    (table, ids), builder = node.inputs, Builder(setting)
    builder.define(K=table.shape[1], TABLE_ROWS=table.shape[0])
    builder.pointer("table", "const char", table, early=True)
    builder.views(ids=ids, early=True)
    builder.views(out=node.outputs[0])
    builder.code(f"using Format = {struct_of(table.dtype)};")
    return [builder.launch("embed", (ids.size, ceil_div(table.shape[1], 32 * 32)), 32, 32 * 33 * 4)]


VARIANTS = (Variant("tiled_embed", Embed, _refuse_embed, _embed),)
