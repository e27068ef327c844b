"""Copies, and conversions between element types."""

from crosstie.core.arrays.mapping import in_type
from crosstie.core.errors import require
from crosstie.core.graph import View
from crosstie.core.graph.dtypes import DType, boolean, dtype_of, f32, f64, u8
from crosstie.core.graph.primitives import Copy
from crosstie.core.tracing.constants import as_tensor, as_tensors
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.tensor import Operand, Tensor
from crosstie.core.tracing.trace import current_trace


@eager
def copy_of(x: Tensor) -> Tensor:
    target = View.temporary(x.shape, x.dtype)
    current_trace().add(Copy(), [x.view.raw], [target.raw])
    return Tensor(target)


@eager
def _converted(x: Tensor, dtype: DType) -> Tensor:
    require(not dtype.quantised, f"cannot convert to {dtype}: weights are quantised when they are loaded")
    return in_type(dtype, lambda value: value, [x])


def astype(x: Operand, dtype: object, *, copy: bool = True) -> Tensor:
    """x in another element type. Floats are cut toward zero, and integers wrap.

    With `copy=False`, an array that has the type already is returned itself.

    >>> print(ct.astype([1.9, -1.9], ct.i8))
    [ 1 -1]
    """
    dtype = dtype_of(dtype)
    x = as_tensors(x, beside=dtype)[0]
    if x.dtype is dtype:
        return copy_of(x) if copy else x
    return _converted(x, dtype)


def bitcast(x: Operand, dtype: object) -> Tensor:
    """A copy of x's bits, read as another type of the same size.

    >>> print(ct.bitcast(1.0, ct.i32) == 0x3F800000)
    True
    """
    x, dtype = as_tensor(x), dtype_of(dtype)
    alike = x.dtype.itemsize == dtype.itemsize and not (x.dtype.quantised or dtype.quantised)
    require(alike, f"the bits of {x.dtype} cannot be read as {dtype}, which has another size")
    if dtype is boolean:
        return bitcast(x, u8).astype(boolean)
    return Tensor(copy_of(x).view._replace(dtype=dtype))


def in_f32(x: Operand, name: str) -> Tensor:
    """For a function that computes only in f32."""
    x = as_tensor(x)
    require(x.dtype is not f64, f"{name} computes in f32; convert f64 with astype if that is enough")
    return x.astype(f32)
