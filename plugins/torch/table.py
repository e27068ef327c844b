"""The table of operators. An operator is a function that takes an ATen op's arguments, with our arrays for tensors.

Its results are converted and reshaped to what PyTorch would give, so it need not mind `keepdim` or a `dtype` that only
names the result's. It may ask for two more keywords: `out`, the shape and type of its first result, and `check`.
If it raises `Unsupported` or `ct.TraceError`, the op runs in PyTorch.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, TypeVar

import crosstie as ct
from crosstie import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
Number: TypeAlias = bool | int | float
Check: TypeAlias = Callable[[Tensor, type[Exception], str], None]
"""Makes the call raise this error with this message, unless the condition holds everywhere."""


class Out(NamedTuple):
    shape: tuple[int, ...]
    dtype: ct.DType


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    promotes: int
    when: Callable[..., bool] | None

    @cached_property
    def asks_for(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.function).parameters) & {"out", "check"}


_table: dict[str, Operator] = {}


def operator(*names: str, promotes: int = 0, when: Callable[..., bool] | None = None) -> Callable[[Function], Function]:
    """Enter a function for ATen ops: "max.dim" names one overload, and "add" all that write nothing.

    promotes: so many leading arguments arrive in their common type, or in f32 if that is a narrower float.
    when: is given PyTorch's arguments, and says whether this form is the function's. Others are decomposed.
    """

    def enter(function: Function) -> Function:
        _table.update(dict.fromkeys(names, Operator(function, promotes, when)))
        return function

    return enter


def names_of(op: Any) -> tuple[str, str]:
    """As in "max.dim" and "max". An op outside ATen starts with its namespace."""
    full = str(op).removeprefix("aten.")
    return full, full.rpartition(".")[0]


def find(op: Any) -> Operator | None:
    overload, packet = names_of(op)
    return _table.get(overload) or (None if op._schema.is_mutable else _table.get(packet))
