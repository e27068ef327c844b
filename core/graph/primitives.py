"""The ops that have no decomposition. Any operand may be strided, and holds an element type."""

from dataclasses import dataclass
from typing import Literal

from crosstie.core.graph import Op
from crosstie.core.graph.dtypes import BASIC_TYPES
from crosstie.core.graph.expr import Expr


@dataclass(frozen=True)
class Map(Op):
    """(*operands) -> result, all of one shape. The expression's value is rounded to the result's type."""

    name = "map"
    expr: Expr

    @property
    def tags(self) -> tuple[str, ...]:
        optional_types = sorted(f"dtype:{dtype}" for dtype in self.expr.dtypes if dtype not in BASIC_TYPES)
        return (*(f"function:{step.op}" for step in self.expr.steps if step.args), *optional_types)


@dataclass(frozen=True)
class Copy(Op):
    """(source) -> target, of the same shape and type, bit for bit."""

    name = "copy"


@dataclass(frozen=True)
class Reduce(Op):
    """(x[..., n]) -> [...], of x's compute type, not bool. Only a sum can have n = 0. A NaN is passed on."""

    name = "reduce"
    kind: Literal["sum", "max", "min"]

    @property
    def tags(self) -> tuple[str, ...]:
        return (f"function:{self.kind}",)


@dataclass(frozen=True)
class Matmul(Op):
    """(a[..., m, k], b[..., k, n]) -> [..., m, n].

    Any mix of f32, f16 and bf16 gives f32, in full f32 precision. Two operands of one of f64, i32, u32, i64 and u64
    give that type, on a device that has it among its `matmul_dtypes`.
    """

    name = "matmul"


@dataclass(frozen=True)
class Gather(Op):
    """(table[rows, ...], i32 ids[n]) -> [n, ...], of the table's type. An id is clamped to the table."""

    name = "gather"


@dataclass(frozen=True)
class Scatter(Op):
    """(values[n, ...], i32 ids[n]) -> target[rows, ...]: target[ids[i]] = values[i].

    An id outside the target writes nothing, and ids inside it are distinct. Floats may change type on the way.
    """

    name = "scatter"

    @property
    def keeps_output(self) -> bool:
        return True


@dataclass(frozen=True)
class CumSum(Op):
    """(x[..., n]) -> [..., n]: inclusive running sums, of x's compute type, not bool."""

    name = "cumsum"


@dataclass(frozen=True)
class TopK(Op):
    """(f32 x[..., n]) -> f32 values[..., k], i32 indices[..., k], largest first, and ties by rising index.

    A NaN ranks as minus infinity.
    """

    name = "top_k"
    k: int


@dataclass(frozen=True)
class Fused(Op):
    """Several nodes that one device's own rule has joined. They are the node's `body`."""

    name = "fused"
    kind: str

    @property
    def keeps_output(self) -> bool:
        return True
