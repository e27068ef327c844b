"""Values and shapes that differ between the members of a family."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx import values
from crosstie.plugins.onnx.values import Value

Length: TypeAlias = int | tuple[int, ...]
"""That of an axis: one for all members, or each member's. The first member is the longest."""
Shape: TypeAlias = tuple[Length, ...]


class CannotPad(Exception):
    """The family gets no program, and each member is planned for its own shapes."""


def only_if(condition: object, otherwise: str) -> None:
    if not condition:
        raise CannotPad(otherwise)


@dataclass(frozen=True)
class Listed:
    """An array that the host computes, for each member."""

    arrays: Sequence[NDArray[Any]]


@dataclass(frozen=True)
class Padded:
    """An array that a device computes, with at least one axis that varies."""

    array: Tensor
    shape: Shape
    # Devices run `softmax(product + mask) @ values` as one kernel. These two let the rules keep that form.
    terms: tuple[Tensor, Tensor] | None = None
    """What it is the sum of, so that a softmax can hide the padding in the mask."""
    zeroed: Tensor | None = None
    """The same array with zeros as the padding of its last axis, as a softmax leaves it and a product needs it."""


def varies(*lengths: Length) -> bool:
    return any(isinstance(each, tuple) for each in lengths)


def fixed(*lengths: Length) -> None:
    only_if(not varies(*lengths), "it works along an axis that varies")


def same_for_all(*settings: Value) -> None:
    only_if(not any(isinstance(each, Listed | Padded | Tensor) for each in settings), "it has a setting that may vary")


def longest(shape: Shape) -> tuple[int, ...]:
    return of_member(shape, 0)


def of_member(shape: Shape, member: int) -> tuple[int, ...]:
    return tuple(each[member] if isinstance(each, tuple) else each for each in shape)


def joined(shapes: Sequence[Sequence[int]]) -> Shape:
    """One shape, from each member's."""
    only_if(len({len(each) for each in shapes}) == 1, "the number of axes varies")
    shape = tuple(each[0] if len(set(each)) == 1 else each for each in zip(*shapes, strict=True))
    for each in shape:
        only_if(isinstance(each, int) or 0 < min(each) <= max(each) == each[0], f"cannot pad the lengths {each}")
    return shape


def shape_of(value: Value) -> Shape:
    if isinstance(value, Listed):
        return joined([each.shape for each in value.arrays])
    return () if value is None or isinstance(value, float) else tuple(value.shape)


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    axes = zip(*((1,) * (rank - len(each)) + each for each in shapes), strict=True)
    choices = [set(each) - {1} or {1} for each in axes]
    only_if(all(len(each) == 1 for each in choices), f"the shapes {shapes} do not always broadcast together")
    return tuple(each.pop() for each in choices)


def typed_like(array: Tensor, source: Tensor) -> Tensor:
    """crosstie's functions forget that an array is of one of ONNX's narrow types."""
    return values.as_type(array, values.code_of(source))


def taken(x: Tensor, places: Tensor, axis: int) -> Tensor:
    return typed_like(ct.take(x, places, axis), x)


def on_the_host(arrays: Sequence[Any]) -> Value:
    """One value, from each member's."""
    arrays = list(map(np.asarray, arrays))
    return arrays[0] if len({(each.shape, each.tobytes()) for each in arrays}) == 1 else Listed(arrays)


def on_a_device(array: Tensor, shape: Shape, zeroed: Tensor | None = None) -> Value:
    only_if(array.shape == longest(shape), f"an array of {array.shape} should have the shape {longest(shape)}")
    return Padded(array, shape, zeroed=zeroed) if varies(*shape) else array


def padded_to(array: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
    for axis, length in enumerate(shape):
        if array.shape[axis] != length:
            array = array.take(np.arange(length), axis, mode="clip")
    return array


def true_part(array: NDArray[Any], shape: Shape, member: int) -> NDArray[Any]:
    return array[tuple(map(slice, of_member(shape, member)))]


class Members:
    """A family, as its program sees it. `which` is the number of the member that is being run."""

    def __init__(self, count: int, which: Tensor) -> None:
        self.numbers, self._which = range(count), which
        self._tables: dict[tuple[Any, ...], Tensor] = {}
        self._places: dict[Length, Tensor] = {}
        self._truths: dict[Length, Tensor] = {}

    def shapes(self, shape: Shape) -> list[tuple[int, ...]]:
        return [of_member(shape, member) for member in self.numbers]

    def lengths(self, length: Length) -> Sequence[int]:
        return length if isinstance(length, tuple) else [length for _ in self.numbers]

    def known(self, value: Value) -> Sequence[Value]:
        """For each member, an operand whose values the host needs."""
        only_if(not isinstance(value, Padded | Tensor), "the host needs what a device holds")
        return value.arrays if isinstance(value, Listed) else [value for _ in self.numbers]

    def chosen(self, arrays: Sequence[NDArray[Any]]) -> Tensor:
        """The running member's array, padded."""
        shape = longest(joined([each.shape for each in arrays]))
        table = np.stack([padded_to(each, shape) for each in arrays])
        key = table.dtype, table.shape, table.tobytes()
        if key not in self._tables:
            self._tables[key] = ct.take(values.to_tensor(table), self._which, 0)
        return values.as_type(self._tables[key], values.code_of(table))

    def array(self, value: Value) -> Value:
        """An operand as the program holds it."""
        if isinstance(value, Listed):
            return self.chosen(value.arrays)
        return value.array if isinstance(value, Padded) else value

    def number(self, numbers: Iterable[int]) -> Tensor:
        """The running member's, from each member's."""
        tensor: Tensor = values.to_tensor(self.array(on_the_host([np.int32(each) for each in numbers])))
        return tensor

    def places(self, length: Length) -> Tensor:
        """Along an axis: 0, 1, 2 and so on, padded."""
        if length not in self._places:
            lengths = self.lengths(length)
            self._places[length] = ct.minimum(ct.arange(lengths[0]), self.number(each - 1 for each in lengths))
        return self._places[length]

    def _is_true(self, lengths: tuple[int, ...]) -> Tensor:
        if lengths not in self._truths:
            self._truths[lengths] = ct.arange(lengths[0]) < self.number(lengths)
        return self._truths[lengths]

    def filled(self, x: Tensor, shape: Shape, axes: Iterable[int], fill: float) -> Tensor:
        """With this number as the padding of these axes. x may be one that broadcasts to the shape."""
        for axis in axes:
            if isinstance(lengths := shape[axis], tuple):
                later_axes = [1] * (len(shape[axis:]) - 1)
                is_true = self._is_true(lengths).reshape(-1, *later_axes)
                x = typed_like(ct.where(is_true, x, ct.constant(fill, x.dtype)), x)
        return x

    def repadded(self, x: Tensor, shape: Shape, axes: Iterable[int]) -> Tensor:
        """With a copy of the last true entry as the padding of these axes, whatever was there."""
        for axis in axes:
            if varies(shape[axis]):
                x = taken(x, self.places(shape[axis]), axis)
        return x
