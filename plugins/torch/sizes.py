"""Numbers that differ between calls: dynamic lengths, and what `item()` reads. Each is a formula over symbols."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
import torch

SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
Sizes: TypeAlias = tuple[tuple[Any, Any], ...]
"""Each symbol with its value, in one call."""


@dataclass(frozen=True)
class Formula:
    expression: Any
    kind: type

    @property
    def symbol(self) -> Any:
        """The symbol that has the same value, if there is one. PyTorch writes a boolean as `symbol == 1`."""
        whole = self.expression
        bare = whole.lhs if isinstance(whole, sympy.Eq) and whole.rhs == 1 else whole
        return bare if bare.is_Symbol else None


def nested(function: Callable[[Any], Any], value: Any) -> Any:
    """The value, with a function applied to all that its lists, tuples and dicts hold."""
    if isinstance(value, list | tuple):
        return [nested(function, each) for each in value]
    if isinstance(value, dict):
        return {name: nested(function, each) for name, each in value.items()}
    return function(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    nested(found.append, value)
    return found


def captured(number: Any) -> Any:
    """One of PyTorch's symbolic numbers as a formula, and anything else as it is."""
    if (kind := SYMBOLIC.get(type(number))) is None:
        return number
    expression = number.node.expr
    return Formula(expression, kind) if expression.free_symbols else kind(expression)


def evaluated(value: Any, sizes: Sizes) -> Any:
    return _evaluated(value, sizes) if type(value) is Formula else value


@functools.lru_cache(2**14)
def _evaluated(formula: Formula, sizes: Sizes) -> Any:
    values = {symbol: sympy.sympify(int(value) if isinstance(value, bool) else value) for symbol, value in sizes}
    return formula.kind(formula.expression.xreplace(values))
