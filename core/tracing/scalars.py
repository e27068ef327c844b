"""The float arguments of a compiled function, whose values are fed on each call and are no part of the program."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstie.core.graph import Constant, Role, Storage, View
from crosstie.core.graph.dtypes import DType, to_stored
from crosstie.core.tracing.tensor import Tensor

FLOATS = frozenset({float, np.float64, np.float32})
_NUMBERS = FLOATS | {int, bool}
_FITS_F32 = 3e38


class Feed:
    """What one trace did with its float arguments, which are given by their places among all its arguments."""

    def __init__(self, floats: Mapping[int, Any]) -> None:
        self.floats = floats
        self.read: set[int] = set()
        """The places whose values Python looked at. The trace holds only for the values that they had."""
        self.escaped = False
        """Whether one was looked at after the trace, from something that the trace kept, such as an op's parameter."""
        self.tracing = True
        self.inputs: dict[tuple[int, DType], View] = {}
        """For a register and a type, the input that carries it to the devices."""
        self._registers: list[Any] = list(floats.values())
        self._steps: list[tuple[int, Callable[..., Any], list[int]]] = []

    def scalars(self) -> dict[int, Scalar]:
        return {place: Scalar(self, register, frozenset({place})) for register, place in enumerate(self.floats)}

    def values(self, arguments: Sequence[Any]) -> dict[Storage, NDArray[Any]] | None:
        """The inputs for a call with these arguments. None if the trace does not hold for them."""
        if self.escaped or (self.read and any(repr(arguments[at]) != repr(self.floats[at]) for at in self.read)):
            return None
        registers = self._registers.copy()
        for register, place in enumerate(self.floats):
            registers[register] = arguments[place]
        for register, function, operands in self._steps:
            try:
                registers[register] = function(*[registers[each] for each in operands])
            except ArithmeticError:
                return None  # The function may catch it, so it must meet it.
            if type(registers[register]) not in FLOATS:
                return None
        return {view.storage: _stored(registers[register], dtype) for (register, dtype), view in self.inputs.items()}

    def _hold(self, value: Any) -> int:
        self._registers.append(value)
        return len(self._registers) - 1

    def _apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        own = [each for each in operands if type(each) is Scalar and each._feed is self]
        if self.tracing and all(type(each) in _NUMBERS or any(each is one for one in own) for each in operands):
            registers = [each._register if type(each) is Scalar else self._hold(each) for each in operands]
            try:
                value = function(*(self._registers[each] for each in registers))
            except ArithmeticError:
                value = None
            if type(value) in FLOATS:
                self._steps.append((self._hold(value), function, registers))
                return Scalar(self, self._steps[-1][0], frozenset().union(*(each._places for each in own)))
        return function(*map(_plain, operands))


def _stored(value: Any, dtype: DType) -> NDArray[Any]:
    if dtype.itemsize >= 4 and -_FITS_F32 < value < _FITS_F32:
        return np.array(value, dtype.stored_as)
    return to_stored(np.array(value), dtype)


class Scalar:
    """A float argument while its function is traced. It acts as the float does, and notes when its value is read.

    It claims to be a float but is no subclass of one, because C code reads a float's value without calling anything.
    """

    __slots__ = ("_feed", "_places", "_register")

    def __init__(self, feed: Feed, register: int, places: frozenset[int]) -> None:
        self._feed, self._register, self._places = feed, register, places

    def tensor(self, dtype: DType) -> Tensor:
        """Its value on each call, in a float type, with no axes."""
        feed = self._feed
        if not feed.tracing:
            data = _stored(_plain(self), dtype)
            storage = Storage(dtype.itemsize, Role.CONSTANT, constant=Constant((), dtype, lambda: data))
            return Tensor(View.dense(storage, (), dtype))
        if (self._register, dtype) not in feed.inputs:
            storage = Storage(dtype.itemsize, Role.INPUT, f"scalar{len(feed.inputs)}")
            feed.inputs[self._register, dtype] = View.dense(storage, (), dtype)
        return Tensor(feed.inputs[self._register, dtype])

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._feed._registers[self._register])

    def __getattr__(self, name: str) -> Any:
        getattr(self.__class__, name)  # Asking for what a float lacks is no reading.
        return getattr(_plain(self), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__class__, (_plain(self),)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(_plain(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(_plain, operands), **options)


def _plain(value: Any) -> Any:
    if type(value) is not Scalar:
        return value
    feed = value._feed
    feed.read |= value._places
    feed.escaped |= not feed.tracing
    return feed._registers[value._register]


def _method(function: Callable[..., Any], stays: bool, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Scalar, *others: Any) -> Any:
        if others and isinstance(others[0], Tensor):
            return NotImplemented
        operands = (*others, self) if reflected else (self, *others)
        return self._feed._apply(function, *operands) if stays else function(*map(_plain, operands))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Scalar, f"__{_name}__", _method(getattr(operator, _name), stays=True))
    setattr(Scalar, f"__r{_name}__", _method(getattr(operator, _name), stays=True, reflected=True))
for _name in ("neg", "pos", "abs"):
    setattr(Scalar, f"__{_name}__", _method(getattr(operator, _name), stays=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Scalar, f"__{_name}__", _method(getattr(operator, _name), stays=False))
_READERS: Any = (float, int, bool, complex, hash, repr, str, format, round, divmod, math.floor, math.ceil, math.trunc)
for _reader in _READERS:
    setattr(Scalar, f"__{_reader.__name__}__", _method(_reader, stays=False))
setattr(Scalar, "__rdivmod__", _method(divmod, stays=False, reflected=True))  # noqa: B010
