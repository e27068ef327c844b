"""Attaches the operators and methods to `Tensor`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from crosstie.core.arrays import indexing
from crosstie.core.arrays.elementwise import elementwise
from crosstie.core.arrays.products import matmul
from crosstie.core.arrays.writes import write
from crosstie.core.errors import TraceError, require
from crosstie.core.graph import View, expr, views
from crosstie.core.graph.dtypes import dtype_of
from crosstie.core.graph.primitives import Copy
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.emit import emit_map
from crosstie.core.tracing.tensor import Operand, Tensor
from crosstie.core.tracing.trace import current_trace


def _forward(op: str) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: elementwise(op, self, other)


def _backward(op: str) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: elementwise(op, other, self)


def _in_place(op: str) -> Callable[[Tensor, Any], Tensor]:
    def update(self: Tensor, other: Any) -> Tensor:
        result = elementwise(op, self, other)
        require(self.dtype.floating or not result.dtype.floating, f"{op} in place would cut floats to {self.dtype}")
        self[...] = result
        return self

    return update


def _reshape(self: Tensor, *lengths: int | Sequence[int]) -> Tensor:
    parts = [part if isinstance(part, Sequence) else (part,) for part in lengths]
    asked = [views.length_of(n) for part in parts for n in part]
    known = math.prod(n for n in asked if n != -1)
    shape = tuple(self.size // known if n == -1 and known else n for n in asked)
    if math.prod(shape) != self.size or min(shape, default=0) < 0 or asked.count(-1) > 1:
        raise TraceError(f"cannot reshape {self.shape} to {tuple(asked)}")
    if self.dtype.quantised and (not shape or shape[-1] % self.dtype.block):
        raise TraceError(f"rows of {self.dtype} hold whole blocks of {self.dtype.block}, which {shape} does not")
    view = self.view if shape == self.shape else self.view.reshaped(shape)
    return Tensor(view) if view else self.copy().reshape(shape)


def _astype(self: Tensor, dtype: object) -> Tensor:
    """The tensor in another element type: itself, if it has that type."""
    dtype = dtype_of(dtype)
    if dtype is self.dtype:
        return self
    require(not dtype.quantised, f"cannot convert to {dtype}: weights are quantised when they are loaded")
    return emit_map(expr.cast(expr.arg(0, self.dtype), dtype.compute), [self], dtype, self.shape)


def _copy(self: Tensor) -> Tensor:
    target = View.temporary(self.shape, self.dtype)
    current_trace().add(Copy(), [self.view.raw], [target.raw])
    return Tensor(target)


def _getitem(self: Tensor, key: Any) -> Tensor:
    parts = indexing.with_arrays(key)
    return indexing.read(self, parts) if parts else Tensor(views.indexed(self.view, key))


@eager
def _setitem(self: Tensor, key: Any, value: Operand) -> None:
    if parts := indexing.with_arrays(key):
        indexing.write(self, parts, value)
    else:
        write(self[key], value)


_ARITHMETIC = {name: name for name in ("add", "sub", "mul", "floordiv", "mod", "pow", "and", "or", "xor")}
_ARITHMETIC |= {"truediv": "div", "lshift": "shl", "rshift": "shr"}
_METHODS: dict[str, Any] = {
    "reshape": _reshape,
    "astype": _astype,
    "copy": _copy,
    "__getitem__": _getitem,
    "__setitem__": _setitem,
    "__matmul__": matmul,
    "__rmatmul__": lambda self, other: matmul(other, self),
    "__neg__": lambda self: elementwise("neg", self),
    "__pos__": _copy,
    "__abs__": lambda self: elementwise("abs", self),
    "__invert__": lambda self: elementwise("not", self),
    "__lt__": _forward("lt"),
    "__gt__": _backward("lt"),
    "__le__": _forward("le"),
    "__ge__": _backward("le"),
    "__eq__": _forward("eq"),
    "__ne__": _forward("ne"),
}
for _name, _op in _ARITHMETIC.items():
    _METHODS |= {f"__{_name}__": _forward(_op), f"__r{_name}__": _backward(_op), f"__i{_name}__": _in_place(_op)}
for _name, _method in _METHODS.items():
    setattr(Tensor, _name, _method)
