"""Parses the header of a GGUF file, in time and memory that are bounded whatever the header claims."""

import struct
from dataclasses import dataclass
from typing import Any

from crosstie.plugins.files.errors import HeaderCutShort, ModelFileError

MAX_HEADER_BYTES = 2**27
MAX_KEYS = MAX_TENSORS = 2**16
MAX_VALUES = 2**22
"""For all arrays together. The largest vocabularies, with their merges, hold about a quarter of this."""
MAX_RANK = 4

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class TensorEntry:
    """`shape` is in numpy's order, and `offset` counts from the start of the data."""

    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int


@dataclass(frozen=True)
class Header:
    values: dict[str, Any]
    tensors: tuple[TensorEntry, ...]
    nbytes: int


def parse_header(data: bytes | memoryview, source: str) -> Header:
    """`data` is the start of the file, up to MAX_HEADER_BYTES of it. Errors name `source`."""
    return _Parser(data, source).header()


class _Parser:
    def __init__(self, data: bytes | memoryview, source: str) -> None:
        self.data, self.source = data, source
        self.at = 0
        self.values_left = MAX_VALUES

    def header(self) -> Header:
        if self.data[: len(_MAGIC)] != _MAGIC:
            raise ModelFileError(f"{self.source} is not a GGUF file; give a .gguf file, a model folder or a hub id")
        self.at = len(_MAGIC)
        version, tensor_count, key_count = self.unpack("IQQ")
        if version not in _VERSIONS:
            raise ModelFileError(
                f"{self.source} has GGUF version {version}; only little-endian files of versions 2 and 3 can be read"
            )
        self.limit(tensor_count, MAX_TENSORS, "tensors")
        self.limit(key_count, MAX_KEYS, "keys")
        values: dict[str, Any] = {}
        for _ in range(key_count):
            (key,) = self.strings(1)
            if key in values:
                raise self.damaged(f"the key {key[:80]!r} appears twice")
            values[key] = self.value()
        tensors = tuple(self.tensor() for _ in range(tensor_count))
        return Header(values, tensors, self.at)

    def tensor(self) -> TensorEntry:
        (name,), (rank,) = self.strings(1), self.unpack("I")
        self.limit(rank, MAX_RANK, "axes for one tensor")
        *lengths, type_id, offset = self.unpack(f"{rank}QIQ")
        return TensorEntry(name, tuple(reversed(lengths)), type_id, offset)

    def value(self) -> Any:
        (kind,) = self.unpack("I")
        return self.array(*self.unpack("IQ")) if kind == _ARRAY else self.array(kind, 1)[0]

    def array(self, kind: int, count: int) -> tuple[Any, ...]:
        self.limit(count, self.values_left, "more values")
        self.values_left -= count
        if kind == _STRING:
            return self.strings(count)
        if kind not in _SCALARS:
            raise self.damaged(f"byte {self.at:,} starts a value of the unsupported type {kind}")
        return self.unpack(f"{count}{_SCALARS[kind]}")

    def strings(self, count: int) -> tuple[str, ...]:
        # A vocabulary passes through this loop, so it makes no method calls.
        data, end, size, length_at = self.data, self.at, len(self.data), _LENGTH.unpack_from
        found = []
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + length_at(data, end)[0] if start <= size else start
            if end > size:
                raise self.ended()
            found.append(str(data[start:end], "utf-8", "replace"))
        self.at = end
        return tuple(found)

    def unpack(self, layout: str) -> tuple[Any, ...]:
        fields = struct.Struct("<" + layout)
        start, self.at = self.at, self.at + fields.size
        if self.at > len(self.data):
            raise self.ended()
        return fields.unpack_from(self.data, start)

    def limit(self, count: int, most: int, what: str) -> None:
        if count > most:
            raise self.damaged(f"its header claims {count:,} {what}, and the limit is {most:,}")

    def ended(self) -> ModelFileError:
        if len(self.data) >= MAX_HEADER_BYTES:
            return self.damaged(f"its header runs past the limit of {MAX_HEADER_BYTES >> 20} MiB")
        return HeaderCutShort(f"{self.source} is truncated or damaged: it ends inside its header; download it again")

    def damaged(self, how: str) -> ModelFileError:
        return ModelFileError(f"{self.source} is damaged: {how}; download it again")
