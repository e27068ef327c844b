"""Rotary positions."""

from dataclasses import dataclass

from crosstie.core import arrays as fn
from crosstie.core.arrays.conversion import in_f32
from crosstie.core.arrays.gathers import indices_of_rows
from crosstie.core.errors import require
from crosstie.core.graph import Op
from crosstie.core.graph.dtypes import f32
from crosstie.core.tracing.constants import as_tensor
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.emit import emit
from crosstie.core.tracing.tensor import Operand, Tensor


@dataclass(frozen=True)
class Rope(Op):
    """(f32 x[rows, heads, size], f32 table[positions, pairs, 2], i32 positions[rows]) -> x, rotated.

    The table holds cosine and sine, and a position is clamped to it. Pair i is elements (2i, 2i + 1) when
    `interleaved`, else (i, i + pairs). Elements past 2 * pairs are copied.
    """

    name = "rope"
    interleaved: bool

    def decompose(self, *inputs: Tensor) -> Tensor:
        x, table, positions = inputs
        pairs = table.shape[1]
        angles = fn.gather(table, positions)[:, None]
        cos, sin = angles[..., 0], angles[..., 1]
        if self.interleaved:
            a, b = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
        else:
            a, b = x[..., :pairs], x[..., pairs : 2 * pairs]
        turned = fn.stack([a * cos - b * sin, a * sin + b * cos], axis=-1 if self.interleaved else -2)
        turned = turned.reshape(*x.shape[:2], 2 * pairs)
        return turned if 2 * pairs == x.shape[2] else fn.concat([turned, x[..., 2 * pairs :]], axis=-1)


@eager
def rope(x: Operand, table: Operand, positions: Operand, *, interleaved: bool = False) -> Tensor:
    """Rotate x[..., heads, size] by the rows of table[positions, pairs, (cos, sin)] that positions[...] names.

    >>> no_turn, quarter_turn = [[1.0, 0.0]], [[0.0, 1.0]]
    >>> print(ct.rope([[3, 4]], [no_turn, quarter_turn], 1))
    [[-4.  3.]]
    """
    x, table, positions = in_f32(x, "rope"), in_f32(table, "rope"), as_tensor(positions)
    require(x.ndim >= 2 and x.shape[:-2] == positions.shape, f"rope: positions {positions.shape} do not fit {x.shape}")
    require(
        table.ndim == 3 and table.shape[0] > 0 and table.shape[2] == 2 and 2 * table.shape[1] <= x.shape[-1],
        f"rope: the table must be (positions, at most {x.shape[-1] // 2} pairs, 2), not {table.shape}",
    )
    positions = indices_of_rows(positions, table)
    if not table.size:
        return x.copy()
    rows = x.reshape(positions.size, *x.shape[-2:])
    return emit(Rope(interleaved), [rows, table, positions.reshape(-1)], rows.shape, f32).reshape(x.shape)
