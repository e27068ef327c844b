"""Matrix products."""

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx.halves import product_of
from crosstie.plugins.onnx.table import MICROSOFT, operator
from crosstie.plugins.onnx.values import widened


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return product_of(a, a @ b)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = _scaled((a.mT if transA else a) @ (b.mT if transB else b), alpha)
    return product_of(a, product if c is None or not beta else product + _scaled(c, beta))


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else widened(x) * factor


@operator("FusedMatMul", "TransposeMatMul", domains=[MICROSOFT])
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = (ct.moveaxis(x, 0, -2) if moved else x for x, moved in ((a, transBatchA), (b, transBatchB)))
    a, b = (x.mT if turned and x.ndim > 1 else x for x, turned in ((a, transA), (b, transB)))
    return product_of(a, _scaled(a @ b, alpha))


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return product_of(operands[0], ct.einsum(equation, *operands))


@operator("Det")
def determinant(x: Tensor) -> Tensor:
    """By elimination, taking the largest pivot of each column."""
    rest, product = widened(x), ct.ones(x.shape[:-2], x.dtype.compute)
    for size in range(x.shape[-1], 0, -1):
        best, places = ct.argmax(abs(rest[..., 0]), -1, keepdims=True), ct.arange(size)
        exchanged = ct.where(places == 0, best, ct.where(places == best, 0, places))
        rest = ct.take_along_axis(rest, exchanged[..., None], -2)
        pivot = rest[..., :1, :1]
        product = product * ct.where(best[..., 0] == 0, pivot[..., 0, 0], -pivot[..., 0, 0])
        rest = rest[..., 1:, 1:] - rest[..., 1:, :1] / ct.where(pivot == 0, 1, pivot) * rest[..., :1, 1:]
    return product.astype(x.dtype)
