"""The array: on a device, a constant, or a value in a trace."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, ClassVar, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crosstie.core.contract.device import Device
from crosstie.core.errors import WrongType, require
from crosstie.core.graph import Constant, Role, Shape, Storage, View, views
from crosstie.core.graph.dtypes import DType, to_stored
from crosstie.core.registry import find_device
from crosstie.core.tracing.trace import tracing

_REVISIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_Method: TypeAlias = "Callable[..., Tensor]"
_Unary: TypeAlias = "Callable[[Tensor], Tensor]"
_Binary: TypeAlias = "Callable[[Tensor, Any], Tensor]"


class Tensor:
    """An array on a device, a constant, or a value in a trace. Indexing gives views, as in numpy."""

    __slots__ = ("view",)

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
        return type(self)(views.permuted(self.view, range(self.ndim)[::-1]))

    @property
    def mT(self) -> Tensor:
        return type(self)(views.permuted(self.view, (*range(self.ndim - 2), -1, -2)))

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}, {self.shape}, {self.device or self.view.storage.role.value})"

    def __str__(self) -> str:
        storage = self.view.storage
        readable = (storage.resident or storage.constant) and not (tracing() or self.dtype.quantised)
        return str(np.asarray(self)) if readable else repr(self)

    def __format__(self, spec: str) -> str:
        return format(np.asarray(self), spec) if spec else str(self)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self if self.view.storage.constant else self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        """Its values are pickled, and the name of its device."""
        stored = to_stored(np.asarray(self), self.dtype)
        return _unpickled, (type(self), stored, self.dtype, self.device and self.device.name)

    def __len__(self) -> int:
        require(self.ndim > 0, "a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        require(not tracing(), "a traced value has no truth value yet; choose with ct.where")
        return bool(np.asarray(self))

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.ndim or not self.dtype.integer:
            raise WrongType(f"only an integer array with no axes stands for an integer, not {self.dtype} {self.shape}")
        return int(self)

    def item(self) -> Any:
        return np.asarray(self).item()

    def tolist(self) -> Any:
        return np.asarray(self).tolist()

    def to_device(self, device: str | Device, *, stream: None = None) -> Tensor:
        """Itself if it is there, and else a copy. Inside a trace, the planner moves values."""
        require(stream is None, "a copy between devices cannot be put on a stream")
        if tracing() or find_device(device) is self.device:
            return self
        return type(self)(
            runtime().upload(to_stored(np.asarray(self), self.dtype), self.dtype, find_device(device)).view
        )

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        require(api_version in (None, *_REVISIONS), f"the array API has revisions {_REVISIONS}, not {api_version!r}")
        return importlib.import_module("crosstie.array_api")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("reading an array from its device makes a copy; np.from_dlpack shares memory")
        return np.asarray(runtime().read(self), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return runtime().export(self, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return runtime().device_code(self)

    # Whatever computes is a function of the array library, which `arrays.methods` attaches.
    __getitem__: ClassVar[Callable[[Tensor, Any], Tensor]]
    __setitem__: ClassVar[Callable[[Tensor, Any, Any], None]]
    __array_ufunc__: ClassVar[_Method]
    copy: ClassVar[_Unary]
    nonzero: ClassVar[Callable[[Tensor], tuple[Tensor, ...]]]
    astype: ClassVar[_Method]
    reshape: ClassVar[_Method]
    ravel: ClassVar[_Method]
    flatten: ClassVar[_Method]
    transpose: ClassVar[_Method]
    swapaxes: ClassVar[_Method]
    squeeze: ClassVar[_Method]
    diagonal: ClassVar[_Method]
    repeat: ClassVar[_Method]
    clip: ClassVar[_Method]
    round: ClassVar[_Method]
    argsort: ClassVar[_Method]
    sum: ClassVar[_Method]
    prod: ClassVar[_Method]
    mean: ClassVar[_Method]
    var: ClassVar[_Method]
    std: ClassVar[_Method]
    max: ClassVar[_Method]
    min: ClassVar[_Method]
    any: ClassVar[_Method]
    all: ClassVar[_Method]
    argmax: ClassVar[_Method]
    argmin: ClassVar[_Method]
    cumsum: ClassVar[_Method]
    cumprod: ClassVar[_Method]
    __neg__: ClassVar[_Unary]
    __pos__: ClassVar[_Unary]
    __abs__: ClassVar[_Unary]
    __invert__: ClassVar[_Unary]
    __add__: ClassVar[_Binary]
    __radd__: ClassVar[_Binary]
    __iadd__: ClassVar[_Binary]
    __sub__: ClassVar[_Binary]
    __rsub__: ClassVar[_Binary]
    __isub__: ClassVar[_Binary]
    __mul__: ClassVar[_Binary]
    __rmul__: ClassVar[_Binary]
    __imul__: ClassVar[_Binary]
    __truediv__: ClassVar[_Binary]
    __rtruediv__: ClassVar[_Binary]
    __itruediv__: ClassVar[_Binary]
    __floordiv__: ClassVar[_Binary]
    __rfloordiv__: ClassVar[_Binary]
    __ifloordiv__: ClassVar[_Binary]
    __mod__: ClassVar[_Binary]
    __rmod__: ClassVar[_Binary]
    __imod__: ClassVar[_Binary]
    __pow__: ClassVar[_Binary]
    __rpow__: ClassVar[_Binary]
    __ipow__: ClassVar[_Binary]
    __and__: ClassVar[_Binary]
    __rand__: ClassVar[_Binary]
    __iand__: ClassVar[_Binary]
    __or__: ClassVar[_Binary]
    __ror__: ClassVar[_Binary]
    __ior__: ClassVar[_Binary]
    __xor__: ClassVar[_Binary]
    __rxor__: ClassVar[_Binary]
    __ixor__: ClassVar[_Binary]
    __lshift__: ClassVar[_Binary]
    __rlshift__: ClassVar[_Binary]
    __ilshift__: ClassVar[_Binary]
    __rshift__: ClassVar[_Binary]
    __rrshift__: ClassVar[_Binary]
    __irshift__: ClassVar[_Binary]
    __matmul__: ClassVar[_Binary]
    __rmatmul__: ClassVar[_Binary]
    __imatmul__: ClassVar[_Binary]
    __lt__: ClassVar[_Binary]
    __le__: ClassVar[_Binary]
    __gt__: ClassVar[_Binary]
    __ge__: ClassVar[_Binary]
    __eq__: ClassVar[_Binary]  # type: ignore[assignment]
    __ne__: ClassVar[_Binary]  # type: ignore[assignment]
    __hash__: ClassVar[None] = None  # type: ignore[assignment]


Operand: TypeAlias = Tensor | ArrayLike


def _unpickled(kind: type[Tensor], stored: NDArray[Any], dtype: DType, device: str | None) -> Tensor:
    if device:
        return kind(runtime().upload(stored, dtype, find_device(device)).view)
    storage = Storage(stored.nbytes, Role.CONSTANT, constant=Constant(stored.shape, dtype, lambda: stored))
    return kind(View.dense(storage, stored.shape, dtype))


class Runtime(Protocol):
    """What an array needs from the layers above this one, which hold its memory and run programs."""

    def upload(self, stored: NDArray[Any], dtype: DType, home: Device) -> Tensor: ...
    def filled(self, shape: Shape, one: NDArray[Any], dtype: DType, home: Device) -> Tensor: ...
    def read(self, tensor: Tensor) -> NDArray[Any]: ...
    def compute(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def export(self, tensor: Tensor) -> Any: ...
    def device_code(self, tensor: Tensor) -> tuple[int, int]: ...


@functools.cache
def runtime() -> Runtime:
    """Found by name, since those layers are built on this one."""
    found: Runtime = pkgutil.resolve_name("crosstie.core.jit.eager:Eager")()
    return found
