"""Settings read from a file, with accessors that check their types."""

import math
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from crosstie.plugins.files.errors import ModelFileError

T = TypeVar("T")


def _is_integer(value: object) -> bool:
    return type(value) is int


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < math.inf


def _is_flag(value: object) -> bool:
    return type(value) in (bool, int) and value in (0, 1)


def _is_text(value: object) -> bool:
    return type(value) is str


class Metadata(Mapping[str, Any]):
    """Keys and values. An accessor without a default insists on its key, and a null counts as absent.

    Keys may leave out `prefix`, which for a model is its architecture: `integer("block_count")` reads
    `llama.block_count`.
    """

    def __init__(self, source: str, values: Mapping[str, Any], prefix: str = "") -> None:
        self.source = source
        self._values = {key: value for key, value in values.items() if value is not None}
        self._prefix = f"{prefix}." if prefix else ""
        self._read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        return self._values[key if key in self._values else self._prefix + key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def unread(self) -> list[str]:
        """The keys under the prefix, and without it, that no accessor has been asked for."""
        names = [key.removeprefix(self._prefix) for key in self._values if key.startswith(self._prefix)]
        return [name for name in names if self._read.isdisjoint((name, self._prefix + name))]

    def error(self, key: str, problem: str) -> ModelFileError:
        """The error to raise about a key, where `problem` reads like "must be even"."""
        whole = key in self._values or key.startswith(("general.", "tokenizer.", "split.", self._prefix))
        return ModelFileError(f"{self.source}: {key if whole else self._prefix + key} {problem}")

    def integer(self, key: str, default: int | None = None, *, minimum: int = 0, maximum: int = 2**31 - 1) -> int:
        value = self._one(key, default, _is_integer, "a whole number")
        if key in self and not minimum <= value <= maximum:
            raise self.error(key, f"must be from {minimum:,} to {maximum:,}, not {value:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._one(key, default, _is_number, "a finite number"))

    def flag(self, key: str, default: bool | None = None) -> bool:
        return bool(self._one(key, default, _is_flag, "true or false"))

    def text(self, key: str, default: str | None = None) -> str:
        return self._one(key, default, _is_text, "text")

    def integers(self, key: str, length: int | None = None, default: int | None = None) -> tuple[int, ...]:
        """A list. Given a `length`, such as the number of layers, a single value stands for that many."""
        return self._many(key, length, default, _is_integer, "whole numbers")

    def numbers(self, key: str, length: int | None = None, default: float | None = None) -> tuple[float, ...]:
        return tuple(map(float, self._many(key, length, default, _is_number, "finite numbers")))

    def flags(self, key: str, length: int | None = None, default: bool | None = None) -> tuple[bool, ...]:
        return tuple(map(bool, self._many(key, length, default, _is_flag, "true or false values")))

    def texts(self, key: str) -> tuple[str, ...]:
        return self._many(key, None, None, _is_text, "texts")

    def section(self, key: str) -> "Metadata":
        """A nested JSON object, which is empty when it is absent."""
        values: dict[str, Any] = self._one(key, {}, lambda value: isinstance(value, dict), "an object")
        return Metadata(self.source, {f"{key}.{name}": value for name, value in values.items()}, key)

    def _one(self, key: str, default: T | None, fits: Callable[[Any], bool], kind: str) -> T:
        self._read.add(key)
        value: T | None = self.get(key, default)
        if value is None:
            raise self.error(key, "is missing")
        if not fits(value):
            raise self.error(key, f"must be {kind}, not {reprlib.repr(value)}")
        return value

    def _many(
        self, key: str, length: int | None, default: T | None, fits: Callable[[Any], bool], kind: str
    ) -> tuple[T, ...]:
        value: Any = self._one(
            key, default, lambda found: all(map(fits, found)) if isinstance(found, list | tuple) else fits(found), kind
        )
        if not isinstance(value, list | tuple):
            return (value,) * (1 if length is None else length)
        if length is not None and len(value) < length:
            raise self.error(key, f"must hold {length} values, not {len(value)}")
        return tuple(value[:length])
