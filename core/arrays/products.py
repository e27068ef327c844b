"""Matrix products, and the contraction that serves every other product."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crosstie.core.arrays.shapes import broadcast_to, moveaxis
from crosstie.core.errors import TraceError, require
from crosstie.core.graph import Node, Op, Shape, View, views
from crosstie.core.graph.dtypes import DType, f32, f64, i32, promote
from crosstie.core.graph.expr import Expr, total
from crosstie.core.graph.primitives import Map, Matmul
from crosstie.core.graph.rounding_errors import sum_tolerance
from crosstie.core.tracing.constants import as_tensors
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.emit import emit
from crosstie.core.tracing.tensor import Operand, Tensor


class ContractParts(NamedTuple):
    a: View
    b: View
    operands: tuple[View, ...] = ()


@dataclass(frozen=True)
class Contract(Op):
    """(a[*batch, *rows, *depth], b[*batch, *columns, *depth]) -> [*batch, *rows, *columns], summed over depth.

    `batch` and `depth` count those axes. The types are those of `Matmul`.

    Rules widen it with further operands, shaped as the output, and formulas in which argument i is operand i. The
    output is then `result`, where `expr.total()` is the sum. With `zeros`, a and b hold 8-bit integers, and each
    counts as itself less its formula, in i32. A device may repack a or b if it is any view of a constant.
    """

    name = "contract"
    batch: int
    depth: int
    result: Expr | None = None
    zeros: tuple[Expr, ...] = ()

    @staticmethod
    def of(node: Node) -> tuple["Contract", ContractParts]:
        """The op and the named operands of a node, which may also be a `Matmul`."""
        a, b, *operands = node.inputs
        if isinstance(node.op, Contract):
            return node.op, ContractParts(a, b, tuple(operands))
        batch = len(a.shape) - 2
        return Contract(batch, 1), ContractParts(a, views.permuted(b, [*range(batch), batch + 1, batch]))

    @property
    def tags(self) -> tuple[str, ...]:
        return Map(self.result).tags if self.result else ()

    def epilogue(self, factors: DType) -> Expr:
        """`result`, or the bare sum of factors of this type."""
        return self.result or total(0, factors)

    def less_zeros(self, moves: tuple[int, int]) -> Expr:
        """The sum with `zeros`, from totals 0 to 3: the sums of a b, a, b and 1, for bytes raised by `moves`."""
        products, of_a, of_b, count = (total(index, i32) for index in range(4))
        a_zero, b_zero = (zero + move for zero, move in zip(self.zeros, moves, strict=True))
        return products - b_zero * of_a - a_zero * (of_b - b_zero * count)

    def shape(self, a: Shape, b: Shape) -> Shape:
        return a[: len(a) - self.depth] + b[self.batch : len(b) - self.depth]

    def over_output(self, factor: View, side: int, output: Shape) -> View:
        """The first cells along the depth of a (side 0) or b (side 1), broadcast to the output's shape."""
        own = factor.strides[: len(factor.shape) - self.depth]
        gap, missing = self.batch if side else len(own), len(output) - len(own)
        return factor._replace(shape=output, strides=own[:gap] + (0,) * missing + own[gap:])

    def oracle(self, *inputs: NDArray[Any]) -> NDArray[Any]:
        a, b = inputs
        result = np.zeros(self.shape(a.shape, b.shape), a.dtype)
        for place in np.ndindex(a.shape[: self.batch]):
            result[place] = np.tensordot(a[place], b[place], (range(-self.depth, 0), range(-self.depth, 0)))
        return result

    def tolerance(self, result: NDArray[Any], *inputs: NDArray[Any]) -> NDArray[Any] | float:
        a, b = inputs
        return sum_tolerance(result, self.oracle(a * a, b * b), math.prod(a.shape[a.ndim - self.depth :]))

    def decompose(self, *inputs: Tensor) -> Tensor:
        a, b = inputs
        product = matmul(self._matrices(a), self._matrices(b).mT)
        return broadcast_to(product, a.shape[: self.batch] + product.shape[-2:]).reshape(self.shape(a.shape, b.shape))

    def _matrices(self, x: Tensor) -> Tensor:
        """x as [*batch, free, depth]. Where that takes a copy, it keeps the axis that is adjacent in memory last."""
        x = x[tuple(slice(1 if stride == 0 else None) for stride in x.view.strides[: self.batch])]
        batch, first = x.shape[: self.batch], x.ndim - self.depth
        free, depth = math.prod(x.shape[self.batch : first]), math.prod(x.shape[first:])
        long_axes = [axis for axis in range(self.batch, x.ndim) if x.shape[axis] > 1]
        nearest = min(long_axes, key=lambda axis: (abs(x.view.strides[axis]), -x.shape[axis]), default=first)
        if nearest >= first:
            return x.reshape(*batch, free, depth)
        depth_first = moveaxis(x, range(first, x.ndim), range(self.batch, self.batch + self.depth))
        return depth_first.reshape(*batch, depth, free).mT


def factors(*operands: Operand) -> tuple[list[Tensor], DType]:
    """The operands of a product in the types that `Matmul` takes, and the type of the result."""
    arrays = as_tensors(*operands)
    if all(each.dtype.integer for each in arrays):
        dtype = promote(*(each.dtype for each in arrays)).compute
    else:
        dtype = f64 if any(each.dtype is f64 for each in arrays) else f32
    return [each if each.dtype.compute is dtype is f32 else each.astype(dtype) for each in arrays], dtype


def contract(a: Tensor, b: Tensor, batch: int, depth: int) -> Tensor:
    """See `Contract`. The batch axes broadcast."""
    (a, b), dtype = factors(a, b)
    shared, op = views.common_shape(a.shape[:batch], b.shape[:batch]), Contract(batch, depth)
    a, b = (broadcast_to(x, shared + x.shape[batch:]) for x in (a, b))
    return emit(op, [a, b], op.shape(a.shape, b.shape), dtype)


@eager
def matmul(a: Operand, b: Operand) -> Tensor:
    """a @ b, with numpy's rules for vectors and batches. Types narrower than 32 bits give f32, or i32 among integers.

    >>> print(ct.matmul([[1, 2], [3, 4]], [1, 1]))
    [3 7]
    """
    (a, b), dtype = factors(a, b)
    if not (a.ndim and b.ndim and a.shape[-1] == b.shape[-min(b.ndim, 2)]):
        raise TraceError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    if a.ndim == 1:
        return matmul(a[None], b)[(..., 0) if b.ndim == 1 else (..., 0, slice(None))]
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    batch = views.common_shape(a.shape[:-2], b.shape[:-2])
    operands = [Tensor(views.broadcast(x.view, batch + x.shape[-2:])) for x in (a, b)]
    return emit(Matmul(), operands, (*batch, a.shape[-2], b.shape[-1]), dtype)


@eager
def vecdot(a: Operand, b: Operand, axis: int = -1) -> Tensor:
    """The dot products along an axis. The other axes broadcast.

    >>> print(ct.vecdot([[1, 2], [3, 4]], [10, 1]))
    [12 34]
    """
    a, b = (moveaxis(each, axis, -1) for each in as_tensors(a, b))
    return (a[..., None, :] @ b[..., None])[..., 0, 0]


@eager
def tensordot(a: Operand, b: Operand, axes: int | Sequence[Sequence[int]] = 2) -> Tensor:
    """Sums of products over pairs of axes: a's last and b's first so many, or those that two lists name.

    >>> print(ct.tensordot([[1, 2], [3, 4]], [[1, 0], [0, 1]]))
    5
    """
    a, b = as_tensors(a, b)
    if not isinstance(axes, Sequence):
        require(axes >= 0, f"tensordot: cannot sum over {axes} axes")
        axes = range(-axes, 0), range(axes)
    ours, theirs = views.axes_of(axes[0], a.ndim), views.axes_of(axes[1], b.ndim)
    require(
        [a.shape[axis] for axis in ours] == [b.shape[axis] for axis in theirs],
        f"tensordot: axes {ours} of shape {a.shape} do not match axes {theirs} of shape {b.shape}",
    )
    last = range(-len(ours), 0)
    return contract(moveaxis(a, ours, last), moveaxis(b, theirs, last), 0, len(ours))
