"""Describes native calls in Python, and lays them out as the structures of kernels/step.h."""

import array
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from crosstie.backends import Partition, Region, Shape, Storage, View, merge_axes
from crosstie.backends.cpu.compiler import Symbol
from crosstie.backends.dtypes import DType, bf16, f16

MAX_RANK = 5
PARALLEL_COST = 20_000
"""Cheaper steps stay on the calling thread. The unit is about one pass over one float."""

_ARRAY = struct.Struct(f"{2 + 2 * MAX_RANK}q")
_TYPES = {f16: 1, bf16: 2}
NO_ARRAY = bytes(_ARRAY.size)


@dataclass(frozen=True)
class Shared:
    """A pointer to memory that one step of a node leaves for the next."""

    nbytes: int


@dataclass(frozen=True)
class PointerTo:
    fields: "Sequence[Field]"


class Within(NamedTuple):
    """A pointer into a storage, which may move, and the rest of the structure that the pointer starts."""

    storage: Storage
    offset: int
    rest: bytes = b""


Field = int | float | bytes | Symbol | Shared | PointerTo | Within
"""An i64, a double, a ready structure, or one of four kinds of pointer."""


class Step(NamedTuple):
    kernel: Symbol
    arguments: Sequence[Field]
    parameters: Sequence[Field]
    items: int
    cost: int
    scratch: int = 0
    """The bytes that each thread needs."""


def raw_array(address: int, dtype: DType, shape: Shape, strides: Shape) -> bytes:
    spare = MAX_RANK - len(shape)
    return _ARRAY.pack(address, _TYPES.get(dtype, 0), *shape, *[1] * spare, *strides, *[0] * spare)


def with_leading_axes(count: int, kept: int, *views: View) -> list[View] | None:
    """Views that agree on all but their last `kept` axes, with just `count` axes before those. None if too strided."""
    lengths, strides = merge_axes(views[0].shape[:-kept], *(view.strides[:-kept] for view in views))
    spare = count - len(lengths)
    if spare < 0:
        return None
    return [
        view._replace(
            shape=(1,) * spare + lengths + view.shape[-kept:], strides=(0,) * spare + own + view.strides[-kept:]
        )
        for view, own in zip(views, strides, strict=True)
    ]


def permuted(view: View, *axes: int) -> View:
    return view._replace(shape=tuple(view.shape[a] for a in axes), strides=tuple(view.strides[a] for a in axes))


@dataclass(frozen=True)
class Binding:
    """What a kernel's steps depend on, besides the node."""

    partition: Partition
    lanes: int
    tile_vectors: int
    threads: int
    prelude: str
    """The generator's, for epilogues."""

    def array(self, view: View | None) -> Field:
        if view is None:
            return NO_ARRAY
        return Within(view.storage, view.offset, raw_array(0, view.dtype, view.shape, view.strides)[8:])


def pointers(fields: Sequence[Field]) -> Iterator[Symbol | Shared]:
    for field in fields:
        if isinstance(field, PointerTo):
            yield from pointers(field.fields)
        elif isinstance(field, Symbol | Shared):
            yield field


class Image:
    """Native structures, and the memory that holds them. Pointers into storages are filled in by `move`."""

    def __init__(self, addresses: Mapping[Symbol, int], shared: int) -> None:
        self._addresses, self._shared = addresses, shared
        self._held: list[array.array[int]] = []
        self._within: dict[Storage, list[tuple[array.array[int], int, int]]] = {}

    def place(self, fields: Sequence[Field]) -> int:
        words = array.array("q")
        self._held.append(words)
        for field in fields:
            if isinstance(field, int):
                words.append(field)
            elif isinstance(field, Within):
                self._within.setdefault(field.storage, []).append((words, len(words), field.offset))
                words.append(0)
                words.frombytes(field.rest)
            elif isinstance(field, bytes):
                words.frombytes(field)
            elif isinstance(field, float):
                words.frombytes(struct.pack("d", field))
            elif isinstance(field, Symbol):
                words.append(self._addresses[field])
            elif isinstance(field, PointerTo):
                words.append(self.place(field.fields))
            else:
                words.append(self._shared if isinstance(field, Shared) else field)
        return words.buffer_info()[0]

    def move(self, regions: Mapping[Storage, Region]) -> None:
        for storage, (buffer, start, _) in regions.items():
            for words, index, offset in self._within.get(storage, ()):
                words[index] = buffer.host_address + start + offset
