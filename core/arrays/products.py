"""Matrix products."""

from __future__ import annotations

from crosstie.core.errors import TraceError
from crosstie.core.graph import views
from crosstie.core.graph.dtypes import f32, i32
from crosstie.core.graph.primitives import Matmul, Reduce
from crosstie.core.tracing.constants import as_tensor
from crosstie.core.tracing.emit import emit
from crosstie.core.tracing.tensor import Operand, Tensor


def matmul(a: Operand, b: Operand) -> Tensor:
    """The matrix product, with numpy's rules for vectors and batches. It is f32, or i32 when both hold integers."""
    a, b = as_tensor(a), as_tensor(b)
    integers = a.dtype.compute is b.dtype.compute is i32
    a, b = (x.astype(i32) if integers else x if x.dtype.floating else x.astype(f32) for x in (a, b))
    if not (a.ndim and b.ndim and a.shape[-1] == b.shape[-min(b.ndim, 2)]):
        raise TraceError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    if a.ndim == 1:
        return matmul(a[None], b)[(..., 0) if b.ndim == 1 else (..., 0, slice(None))]
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    batch = views.common_shape(a.shape[:-2], b.shape[:-2])
    if integers:
        products = a[..., None, :] * b.mT[..., None, :, :]
        return emit(Reduce("sum"), [products], products.shape[:-1], i32)
    operands = [Tensor(views.broadcast(x.view, batch + x.shape[-2:])) for x in (a, b)]
    return emit(Matmul(), operands, (*batch, a.shape[-2], b.shape[-1]), f32)
