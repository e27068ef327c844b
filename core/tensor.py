"""Tensors, and the trace that records what is done to them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crosstie.core import expr, indexing
from crosstie.core.dtypes import DType, boolean, dtype_of, f32, i32, promote, to_stored
from crosstie.core.errors import TraceError
from crosstie.core.expr import Expr
from crosstie.core.graph import Constant, Node, Op, Role, Shape, Storage, View, dense_nbytes
from crosstie.core.primitives import Copy, Gather, Map, Matmul, Reduce, Scatter

if TYPE_CHECKING:
    from crosstie.core.device import Device

_SHARED_CONSTANT_BYTES = 2**16
_WRAPPING = expr.BITWISE | {"add", "sub", "mul", "shl"}
"""These give the same bits for an unsigned 32-bit number as for the i32 that it wraps to."""


@dataclass
class Trace:
    invariant: bool = False
    device: Device | None = None
    nodes: list[Node] = field(default_factory=list)

    def add(self, op: Op, inputs: Sequence[View], outputs: Sequence[View]) -> None:
        if any(0 not in view.shape for view in outputs):
            self.nodes.append(Node(op, tuple(inputs), tuple(outputs), self.invariant, self.device))

    @contextmanager
    def recording(self) -> Iterator[Trace]:
        token = _trace.set(self)
        try:
            yield self
        finally:
            _trace.reset(token)


_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


def tracing() -> bool:
    return _trace.get() is not None


def current_trace() -> Trace:
    trace = _trace.get()
    if trace is None:
        raise TraceError("compute inside a function given to ct.jit, or read the array first with np.asarray(x)")
    return trace


def require(condition: bool, message: str) -> None:
    if not condition:
        raise TraceError(message)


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


class Tensor:
    """An array on a device, a constant, or a value in a trace. Indexing gives views, as in numpy."""

    __slots__ = ("view",)
    __array_ufunc__ = None  # makes numpy hand `array + tensor` to the tensor

    def __init__(self, view: View) -> None:
        self.view = view

    @property
    def shape(self) -> Shape:
        return self.view.shape

    @property
    def dtype(self) -> DType:
        return self.view.dtype

    @property
    def ndim(self) -> int:
        return len(self.view.shape)

    @property
    def size(self) -> int:
        return self.view.size

    @property
    def nbytes(self) -> int:
        return self.view.nbytes

    @property
    def device(self) -> Device | None:
        return self.view.storage.home

    @property
    def T(self) -> Tensor:
        return Tensor(indexing.permuted(self.view, range(self.ndim)[::-1]))

    @property
    def mT(self) -> Tensor:
        return Tensor(indexing.permuted(self.view, (*range(self.ndim - 2), -1, -2)))

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}, {self.shape}, {self.device or self.view.storage.role.value})"

    def __str__(self) -> str:
        on_a_device = self.device and self.view.storage.buffers and not tracing()
        return str(np.asarray(self)) if on_a_device else repr(self)

    def __format__(self, spec: str) -> str:
        return format(np.asarray(self), spec) if spec else str(self)

    def __deepcopy__(self, memo: object) -> Tensor:
        from crosstie.core.runtime.arrays import asarray

        return self if self.view.storage.constant else asarray(self, copy=True)

    def __len__(self) -> int:
        require(self.ndim > 0, "a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        require(not tracing(), "a traced value has no truth value yet; choose with ct.where")
        return bool(np.asarray(self))

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self))

    def item(self) -> Any:
        return np.asarray(self).item()

    def tolist(self) -> Any:
        return np.asarray(self).tolist()

    def to_device(self, device: str | Device) -> Tensor:
        from crosstie.core.runtime.arrays import asarray

        return asarray(self, device=device)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        from crosstie.core.runtime.arrays import read

        if copy is False:
            raise ValueError("reading an array from its device makes a copy; np.from_dlpack shares memory")
        return np.asarray(read(self), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        from crosstie.core.runtime.dlpack import export

        return export(self, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        from crosstie.core.runtime.dlpack import device_code

        return device_code(self)

    def __getitem__(self, key: Any) -> Tensor:
        if parts := _with_arrays(key):
            from crosstie.core import selection

            return selection.read(self, parts)
        return Tensor(indexing.indexed(self.view, key))

    def __setitem__(self, key: Any, value: Operand) -> None:
        if not tracing():
            from crosstie.core.jit import assign

            assign(self, key, value)
        elif parts := _with_arrays(key):
            from crosstie.core import selection

            selection.write(self, parts, value)
        else:
            write(self[key], value)

    def reshape(self, *lengths: int | Sequence[int]) -> Tensor:
        parts = [part if isinstance(part, Sequence) else (part,) for part in lengths]
        asked = [indexing.length_of(n) for part in parts for n in part]
        known = math.prod(n for n in asked if n != -1)
        shape = tuple(self.size // known if n == -1 and known else n for n in asked)
        if math.prod(shape) != self.size or min(shape, default=0) < 0 or asked.count(-1) > 1:
            raise TraceError(f"cannot reshape {self.shape} to {tuple(asked)}")
        if self.dtype.quantised and (not shape or shape[-1] % self.dtype.block):
            raise TraceError(f"rows of {self.dtype} hold whole blocks of {self.dtype.block}, which {shape} does not")
        view = self.view if shape == self.shape else self.view.reshaped(shape)
        return Tensor(view) if view else self.copy().reshape(shape)

    def astype(self, dtype: object) -> Tensor:
        """The tensor in another element type: itself, if it has that type."""
        dtype = dtype_of(dtype)
        if dtype is self.dtype:
            return self
        require(not dtype.quantised, f"cannot convert to {dtype}: weights are quantised when they are loaded")
        return emit_map(expr.cast(expr.arg(0, self.dtype), dtype.compute), [self], dtype, self.shape)

    def copy(self) -> Tensor:
        target = View.temporary(self.shape, self.dtype)
        current_trace().add(Copy(), [self.view.raw], [target.raw])
        return Tensor(target)

    def __matmul__(self, other: Operand) -> Tensor:
        return matmul(self, other)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return matmul(other, self)

    def __neg__(self) -> Tensor:
        return elementwise("neg", self)

    def __pos__(self) -> Tensor:
        return self.copy()

    def __abs__(self) -> Tensor:
        return elementwise("abs", self)

    def __invert__(self) -> Tensor:
        return elementwise("not", self)

    __add__, __radd__, __iadd__ = _forward("add"), _backward("add"), _in_place("add")
    __sub__, __rsub__, __isub__ = _forward("sub"), _backward("sub"), _in_place("sub")
    __mul__, __rmul__, __imul__ = _forward("mul"), _backward("mul"), _in_place("mul")
    __truediv__, __rtruediv__, __itruediv__ = _forward("div"), _backward("div"), _in_place("div")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _forward("floordiv"), _backward("floordiv"), _in_place("floordiv")
    __mod__, __rmod__, __imod__ = _forward("mod"), _backward("mod"), _in_place("mod")
    __pow__, __rpow__, __ipow__ = _forward("pow"), _backward("pow"), _in_place("pow")
    __and__, __rand__, __iand__ = _forward("and"), _backward("and"), _in_place("and")
    __or__, __ror__, __ior__ = _forward("or"), _backward("or"), _in_place("or")
    __xor__, __rxor__, __ixor__ = _forward("xor"), _backward("xor"), _in_place("xor")
    __lshift__, __rlshift__, __ilshift__ = _forward("shl"), _backward("shl"), _in_place("shl")
    __rshift__, __rrshift__, __irshift__ = _forward("shr"), _backward("shr"), _in_place("shr")
    __lt__, __gt__, __le__, __ge__ = _forward("lt"), _backward("lt"), _forward("le"), _backward("le")

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return elementwise("eq", self, other)

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return elementwise("ne", self, other)


Operand: TypeAlias = Tensor | ArrayLike


def is_index_array(key: object) -> bool:
    return isinstance(key, Tensor | list) or (isinstance(key, np.ndarray) and key.ndim > 0)


def _with_arrays(key: object) -> tuple[Any, ...]:
    """The parts of an index, if any of them is an array."""
    parts = key if isinstance(key, tuple) else (key,)
    return parts if any(map(is_index_array, parts)) else ()


def host_array(data: object, dtype: DType | None = None) -> tuple[NDArray[Any], DType]:
    """Host data in the raw form of an element type. An integer that does not fit is an error."""
    try:
        values = np.asarray(data)
    except ValueError as error:
        raise TraceError(f"cannot make an array of this {type(data).__name__}: {error}") from None
    dtype = dtype or dtype_of(values.dtype)
    require(values.dtype.kind in "biuf", f"an array holds real numbers, not {values.dtype}")
    require(not dtype.quantised, f"numbers cannot be stored as {dtype}; give its raw blocks to ct.constant")
    stored = to_stored(values, dtype)
    if dtype.compute is i32 and values.dtype.kind in "iu" and stored is not values and (stored != values).any():
        raise TraceError(f"{values[stored != values].flat[0]} does not fit in {dtype}")
    return stored, dtype


def lazy_constant(load: Callable[[], NDArray[Any]], shape: Sequence[int], dtype: object, name: str = "") -> Tensor:
    """A constant that is read only when a device prepares it. `load` gives raw data: blocks, for a quantised type."""
    dtype, shape = dtype_of(dtype), tuple(int(length) for length in shape)
    if dtype.quantised and (not shape or shape[-1] % dtype.block):
        raise TraceError(f"rows of {dtype} hold whole blocks of {dtype.block}, which shape {shape} does not")
    storage = Storage(dense_nbytes(shape, dtype), Role.CONSTANT, name, Constant(shape, dtype, load))
    return Tensor(View.dense(storage, shape, dtype))


_small_constants: WeakValueDictionary[tuple[DType, Shape, bytes], Storage] = WeakValueDictionary()


def constant(data: ArrayLike, dtype: object = None, name: str = "") -> Tensor:
    """Fixed data, such as weights, held once per device. For a quantised type, `data` is rows of blocks as uint8."""
    dtype = None if dtype is None else dtype_of(dtype)
    if dtype is not None and dtype.quantised:
        raw = np.array(data)
        require(
            raw.dtype == np.uint8 and raw.ndim > 0 and raw.shape[-1] % dtype.itemsize == 0,
            f"{dtype} data must be uint8 rows of whole {dtype.itemsize}-byte blocks, not {raw.dtype} {raw.shape}",
        )
        return lazy_constant(lambda: raw, (*raw.shape[:-1], raw.shape[-1] // dtype.itemsize * dtype.block), dtype, name)
    stored, dtype = host_array(data, dtype)
    kept = np.array(stored, order="C")
    tensor = lazy_constant(lambda: kept, kept.shape, dtype, name)
    if kept.nbytes > _SHARED_CONSTANT_BYTES or name:
        return tensor
    storage = _small_constants.setdefault((dtype, kept.shape, kept.tobytes()), tensor.view.storage)
    return Tensor(tensor.view._replace(storage=storage))


def as_tensor(value: Operand) -> Tensor:
    return value if isinstance(value, Tensor) else constant(value)


def as_indices(value: Operand) -> Tensor:
    tensor = as_tensor(value)
    require(tensor.dtype.compute is i32 or not tensor.size, f"indices must be integers, not {tensor.dtype}")
    return tensor.astype(i32)


def wrap_indices(value: Operand, length: int) -> Tensor:
    """Indices whose negative values count from the end. Those known while tracing are checked."""
    if isinstance(value, Tensor):
        ids = as_indices(value)
        return elementwise("where", ids < 0, ids + length, ids)
    known = np.asarray(value)
    as_indices(known)
    require(bool(((-length <= known) & (known < length)).all()), f"an index is out of range for length {length}")
    return constant(np.where(known < 0, known + length, known), i32)


def emit_several(op: Op, inputs: Sequence[Tensor], outputs: Sequence[tuple[Shape, DType]]) -> tuple[Tensor, ...]:
    """Record an op with outputs of these shapes and types."""
    for index, tensor in enumerate(inputs):
        if tensor.dtype.quantised and index not in op.weight_inputs:
            raise TraceError(f"{op.name} cannot read {tensor.dtype}; use ct.linear, ct.embed or ct.dequantize")
    views = [View.temporary(shape, dtype) for shape, dtype in outputs]
    current_trace().add(op, [tensor.view for tensor in inputs], views)
    return tuple(map(Tensor, views))


def emit(op: Op, inputs: Sequence[Tensor], shape: Shape, dtype: DType) -> Tensor:
    """Record an op with one output."""
    return emit_several(op, inputs, [(shape, dtype)])[0]


def emit_map(formula: Expr, operands: Sequence[Tensor], dtype: DType, shape: Shape) -> Tensor:
    return emit(Map(formula), [Tensor(indexing.broadcast(each.view, shape)) for each in operands], shape, dtype)


def _is_number(value: object) -> bool:
    return isinstance(value, bool | int | float | np.bool_ | np.integer | np.floating)


def _result_type(op: str, values: Sequence[Any]) -> DType:
    """Plain numbers take the tensors' type, unless they are of a higher kind."""
    dtype = promote(*(value.dtype for value in values if isinstance(value, Tensor)))
    numbers = [value for value in values if not isinstance(value, Tensor)]
    whole = op not in expr.FLOAT_ONLY or op == "pow"
    if not dtype.floating and (not whole or any(isinstance(n, float | np.floating) for n in numbers)):
        return f32
    counts = op not in expr.BITWISE | expr.COMPARISONS | {"where"} or op in ("lt", "le")
    if dtype is boolean and (counts or not all(isinstance(n, bool | np.bool_) for n in numbers)):
        return i32
    return dtype


def elementwise(op: str, *operands: Operand) -> Tensor:
    """Apply one of `expr.FUNCTIONS`, with broadcasting and type promotion."""
    values: list[Any] = [value if _is_number(value) else as_tensor(value) for value in operands]
    dtype = _result_type(op, values[1:] if op == "where" else values)
    if dtype.floating and op in ("floordiv", "mod"):
        return _float_divmod(*(as_tensor(value).astype(f32) for value in operands))[op == "mod"].astype(dtype)
    if not dtype.floating and op == "pow":
        return _integer_power(as_tensor(values[0]).astype(i32), values[1]).astype(dtype)
    if dtype.floating and op in expr.INTEGER_ONLY | expr.BITWISE:
        raise TraceError(f"{op} needs integers, not {dtype}")
    tensors: list[Tensor] = []
    args = []
    for place, value in enumerate(values):
        wanted = boolean if op == "where" and place == 0 else dtype.compute
        if isinstance(value, Tensor):
            args.append(expr.cast(expr.arg(len(tensors), value.dtype), wanted))
            tensors.append(value)
        elif wanted is i32 and not -(2**31) <= value < (2**32 if op in _WRAPPING else 2**31):
            raise TraceError(f"{value} does not fit in i32")
        else:
            args.append(expr.const(value, wanted))
    shape = indexing.common_shape(*(tensor.shape for tensor in tensors))
    return emit_map(expr.apply(op, *args), tensors, boolean if op in expr.COMPARISONS else dtype, shape)


def _float_divmod(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    quotient = elementwise("floor", a / b)
    rest = a - quotient * b
    # Where the division was rounded up to a whole number, the rest has the wrong sign.
    over = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    return quotient - over, elementwise("where", over, rest + b, rest)


def _integer_power(base: Tensor, exponent: Any) -> Tensor:
    """By squaring. An exponent past 31 overflows, unless the base is 0, 1 or -1."""
    require(isinstance(exponent, Tensor) or exponent >= 0, "an integer has no negative power; make it a float first")
    exponent = as_tensor(exponent).astype(i32)
    exponent, result = elementwise("min", exponent, 30 + (exponent & 1)), as_tensor(1)
    for bit in (1, 2, 4, 8, 16):
        result, base = result * elementwise("where", exponent & bit, base, 1), base * base
    return result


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
    batch = indexing.common_shape(a.shape[:-2], b.shape[:-2])
    if integers:
        products = a[..., None, :] * b.mT[..., None, :, :]
        return emit(Reduce("sum"), [products], products.shape[:-1], i32)
    operands = [Tensor(indexing.broadcast(x.view, batch + x.shape[-2:])) for x in (a, b)]
    return emit(Matmul(), operands, (*batch, a.shape[-2], b.shape[-1]), f32)


def gather(table: Operand, ids: Operand) -> Tensor:
    """table[ids] along the first axis, with each id clamped to the table."""
    table, ids = as_tensor(table), as_indices(ids)
    require(len(table) > 0 or not ids.size, "cannot gather from an empty table")
    rows = emit(Gather(), [table, ids.reshape(ids.size)], (ids.size, *table.shape[1:]), table.dtype)
    return rows.reshape(*ids.shape, *table.shape[1:])


def _check_writable(target: Tensor) -> None:
    view = target.view
    require(view.storage.role is not Role.CONSTANT, "a constant cannot be written; start from ct.zeros or x.copy()")
    repeats = any(stride == 0 and length > 1 for length, stride in zip(view.shape, view.strides, strict=True))
    require(not (repeats and view.size), "a broadcast view cannot be written")


def _source_for(target: Tensor, value: Operand, shape: Shape) -> Tensor:
    """The value, broadcast, and copied first where writing the target would change it."""
    source = as_tensor(value)
    while source.ndim > len(shape) and source.shape[0] == 1:
        source = source[0]
    source = source.copy() if source.view.overlaps(target.view) else source
    return Tensor(indexing.broadcast(source.view, shape))


def scatter(target: Tensor, ids: Operand, values: Operand) -> None:
    """target[ids] = values along the first axis. An id outside the target writes nothing; the others must differ."""
    _check_writable(target)
    require(target.ndim > 0, "cannot scatter into a tensor with no axes")
    ids, values = as_indices(ids), as_tensor(values)
    values = values if values.dtype.floating and target.dtype.floating else values.astype(target.dtype)
    rows = _source_for(target, values, ids.shape + target.shape[1:]).reshape(ids.size, *target.shape[1:])
    if ids.size:
        current_trace().add(
            Scatter(), [rows.view, _source_for(target, ids.reshape(-1), (ids.size,)).view], [target.view]
        )


def write(target: Tensor, value: Operand) -> None:
    """target[...] = value."""
    _check_writable(target)
    if not isinstance(value, Tensor) and _is_number(value):
        number: Any = value
        if target.dtype.compute is i32:
            require(math.isfinite(number), f"{number} does not fit in {target.dtype}")
            host_array(int(number), target.dtype)
        current_trace().add(
            Map(expr.const(bool(number) if target.dtype is boolean else number, target.dtype)), [], [target.view]
        )
    elif not (isinstance(value, Tensor) and value.view == target.view):
        source = _source_for(target, as_tensor(value).astype(target.dtype), target.shape)
        current_trace().add(Copy(), [source.view.raw], [target.view.raw])
