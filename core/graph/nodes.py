"""The graph: nodes in program order that read and write strided views of storages.

A storage has versions: each node that writes it consumes one and yields the next, and a node reads the latest.
A node's outputs overlap neither its inputs nor each other, except as `Op.state_inputs` allows.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from crosstie.core.errors import TraceError
from crosstie.core.graph.dtypes import DType, u8

if TYPE_CHECKING:
    from crosstie.core.contract.device import Device
    from crosstie.core.tracing.tensor import Tensor

Shape = tuple[int, ...]
Bytes = NDArray[np.uint8]
PLAIN = "plain"
"""The layout of a constant whose bytes are as its file holds them."""

next_serial = itertools.count().__next__


class Role(Enum):
    INPUT = "input"  # comes from the host on every call
    CONSTANT = "constant"  # never changes; prepared once per device
    STATE = "state"  # the caller's array, which stays on its device between calls
    TEMPORARY = "temporary"  # lives for one call


@dataclass(frozen=True, eq=False)
class Constant:
    """Fixed data. `load` gives the raw array, in `dtype.stored_as`, and may read or convert it afresh each time."""

    shape: Shape
    dtype: DType
    load: Callable[[], NDArray[Any]]

    def bytes(self) -> Bytes:
        """The data with its last axis as bytes."""
        return np.ascontiguousarray(self.load()).view(np.uint8)


@dataclass(eq=False, repr=False)
class Storage:
    """A run of bytes, told apart from others by identity. It describes memory, and only the runtime holds any."""

    nbytes: int
    role: Role = Role.TEMPORARY
    name: str = ""
    constant: Constant | None = None
    layout: str = PLAIN
    home: Device | None = None
    """Where state lives."""
    streamed: bool = False
    """A constant that stays on the host, and is sent to the device in every step."""
    serial: int = field(default_factory=next_serial)
    resident: ClassVar[bool] = False
    """Whether it is the runtime's `Allocation`: an array on a device, and no value of a trace."""

    def __repr__(self) -> str:
        return self.name or f"{self.role.value[0]}{self.serial}"


@functools.lru_cache(1024)
def dense_strides(shape: Shape, dtype: DType) -> Shape:
    strides, step = [], dtype.itemsize
    for axis, length in enumerate(reversed(shape)):
        strides.append(step)
        step *= length // dtype.block if axis == 0 else length
    return tuple(reversed(strides))


@functools.lru_cache(4096)
def _is_contiguous(shape: Shape, strides: Shape, dtype: DType) -> bool:
    pairs = zip(shape, strides, dense_strides(shape, dtype), strict=True)
    return 0 in shape or all(length == 1 or stride == dense for length, stride, dense in pairs)


def dense_nbytes(shape: Shape, dtype: DType) -> int:
    return math.prod(shape) // dtype.block * dtype.itemsize


class View(NamedTuple):
    """An array inside a storage. Strides and offset are in bytes, and strides may be zero or negative.

    For an element type both are multiples of its size. For a quantised type the last axis is whole, adjacent blocks.
    """

    storage: Storage
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def dense(storage: Storage, shape: Shape, dtype: DType) -> View:
        return View(storage, dtype, shape, dense_strides(shape, dtype))

    @staticmethod
    def temporary(shape: Shape, dtype: DType) -> View:
        return View.dense(Storage(dense_nbytes(shape, dtype)), shape, dtype)

    def __repr__(self) -> str:
        where = "" if self.whole else f" at {self.offset} by {list(self.strides)}"
        return f"{self.storage}:{self.dtype}{list(self.shape)}{where}"

    def __call__(self, *args: object) -> NoReturn:
        raise TraceError("x.view is not PyTorch's or numpy's method; write x.reshape(...) or x.astype(...)")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return dense_nbytes(self.shape, self.dtype)

    @property
    def element_strides(self) -> Shape:
        return tuple(stride // self.dtype.itemsize for stride in self.strides)

    @property
    def contiguous(self) -> bool:
        return _is_contiguous(self.shape, self.strides, self.dtype)

    @property
    def rows_contiguous(self) -> bool:
        return not self.shape or self.shape[-1] <= 1 or self.strides[-1] == self.dtype.itemsize

    @property
    def whole(self) -> bool:
        """Whether it is all of its storage, in order."""
        return self.offset == 0 and self.nbytes == self.storage.nbytes and self.contiguous

    @property
    def whole_constant(self) -> bool:
        """Whether it is a constant just as that was given, so that a device may repack it."""
        constant = self.storage.constant
        return constant is not None and (self.shape, self.dtype) == (constant.shape, constant.dtype) and self.whole

    @property
    def span(self) -> tuple[int, int]:
        """Its first byte, and one past its last."""
        if 0 in self.shape:
            return self.offset, self.offset
        raw, low, high = self.raw, self.offset, self.offset
        for length, stride in zip(raw.shape, raw.strides, strict=True):
            if stride < 0:
                low += (length - 1) * stride
            else:
                high += (length - 1) * stride
        return low, high + raw.dtype.itemsize

    @property
    def raw(self) -> View:
        """Quantised rows as bytes. A view of an element type is its own raw form."""
        if not self.dtype.quantised:
            return self
        row = self.shape[-1] // self.dtype.block * self.dtype.itemsize
        return View(self.storage, u8, (*self.shape[:-1], row), (*self.strides[:-1], 1), self.offset)

    def overlaps(self, other: View) -> bool:
        """Whether the two may share a byte. It compares spans, so interleaved views count as overlapping."""
        if self.storage is not other.storage:
            return False
        (start, end), (other_start, other_end) = self.span, other.span
        return max(start, other_start) < min(end, other_end)

    def reshaped(self, shape: Shape) -> View | None:
        """The same elements in another shape, or None where that takes a copy."""
        if self.contiguous:
            return View(self.storage, self.dtype, shape, dense_strides(shape, self.dtype), self.offset)
        if self.dtype.quantised:
            return None
        lengths, (steps,) = merge_axes(self.shape, self.strides)
        runs, strides = list(zip(lengths, steps, strict=True)), []
        for length in reversed(shape):
            left, step = runs.pop() if runs else (1, self.dtype.itemsize)
            if left % length:
                return None
            strides.append(step)
            if left > length:
                runs.append((left // length, step * length))
        return self._replace(shape=shape, strides=tuple(reversed(strides)))

    def numpy(self, memory: Bytes) -> NDArray[Any]:
        """The raw form as a numpy view, given the bytes of the storage."""
        raw = self.raw
        if 0 in raw.shape:
            return np.empty(raw.shape, raw.dtype.stored_as)
        return np.ndarray(raw.shape, raw.dtype.stored_as, memory.data, raw.offset, raw.strides)


def merge_axes(shape: Shape, *strides: Shape) -> tuple[Shape, tuple[Shape, ...]]:
    """The fewest axes that walk several operands of one shape in the same order, with each operand's strides."""
    lengths: list[int] = []
    merged: list[tuple[int, ...]] = []
    for length, *steps in zip(shape, *strides, strict=True):
        if length == 1:
            continue
        if merged and all(outer == length * inner for outer, inner in zip(merged[-1], steps, strict=True)):
            lengths[-1] *= length
            merged[-1] = tuple(steps)
        else:
            lengths.append(length)
            merged.append(tuple(steps))
    return tuple(lengths), tuple(tuple(steps[operand] for steps in merged) for operand in range(len(strides)))


@dataclass(frozen=True)
class Op:
    """What a node does. A subclass is a frozen dataclass whose fields are the op's parameters."""

    name: ClassVar[str]
    weight_inputs: ClassVar[tuple[int, ...]] = ()
    """Inputs that hold weights, which may be quantised."""
    state_inputs: ClassVar[tuple[int, ...]] = ()
    """Inputs that a kernel fused from this op may update in place."""

    @property
    def keeps_output(self) -> bool:
        """Whether the op may leave part of an output as it was."""
        return False

    @property
    def tags(self) -> tuple[str, ...]:
        """Classes that its parameters put it in, so that a certificate can disable less than the whole op."""
        return ()

    def decompose(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...] | None:
        """The outputs, in simpler ops. A primitive gives None."""
        return None

    def oracle(self, *inputs: NDArray[Any]) -> NDArray[Any] | tuple[NDArray[Any], ...]:
        """The outputs in plain numpy, from floats as float64. Without it, an op is judged by its decomposition."""
        raise NotImplementedError

    def tolerance(self, result: NDArray[Any], *inputs: NDArray[Any]) -> NDArray[Any] | float | None:
        """How far each element of one of the oracle's outputs may be off. None allows the rounding of f32 sums."""
        return None


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Node:
    op: Op
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    invariant: bool = False
    """Each row must keep its bits however many rows run with it, on a device that declares batch invariance."""
    device: Device | None = None
    kernel: str = ""
    """The variant that routing chose from `Device.kernels`."""
    body: tuple[Node, ...] = ()
    """For a node that rules made, the nodes that it stands for."""
    rules: tuple[str, ...] = ()
    origin: tuple[str, str] | None = None
    """For a node that routing made, the op that its device had no kernel for, and the route taken."""

    def __repr__(self) -> str:
        outputs, inputs = (", ".join(map(repr, views)) for views in (self.outputs, self.inputs))
        return f"{outputs} = {self.op}({inputs})" + (f" [{self.kernel}]" if self.kernel else "")

    @property
    def views(self) -> tuple[View, ...]:
        return self.inputs + self.outputs

    def placed(self, device: Device, kernel: str = "") -> Node:
        """As `dataclasses.replace` would, which is too slow for every node of every plan."""
        return Node(
            self.op, self.inputs, self.outputs, self.invariant, device, kernel, self.body, self.rules, self.origin
        )

    def overwrites(self, view: View) -> bool:
        """Whether writing this output leaves nothing of its storage's earlier version."""
        return view.whole and not self.op.keeps_output

    def needs(self) -> Iterator[Storage]:
        """The storages whose present contents matter to it."""
        yield from (view.storage for view in self.inputs)
        yield from (view.storage for view in self.outputs if not self.overwrites(view))


@dataclass(frozen=True, repr=False)
class Graph:
    """`inputs` are the call's array arguments, and each of `outputs` is the whole of a temporary of its own."""

    nodes: tuple[Node, ...]
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]

    def __repr__(self) -> str:
        return "\n".join([f"inputs {list(self.inputs)}", *map(repr, self.nodes), f"outputs {list(self.outputs)}"])
