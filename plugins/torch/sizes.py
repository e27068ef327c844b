"""Numbers that differ between calls: dynamic lengths, and what `item()` reads. Each is a formula over symbols."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
import torch
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
Sizes: TypeAlias = tuple[tuple[Any, Any], ...]
"""Each symbol with its value in one call, as `size` gives that."""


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


class _InPython(PythonReferenceAnalysis):  # type: ignore[misc]
    """PyTorch's meanings for the functions in a formula, and the `math` module's for those that it lacks."""

    def __getattr__(self, name: str) -> Any:
        return getattr(math, name)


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


def size(number: Any) -> Any:
    """A number as part of a key. A float is its text, by which -0.0 differs from 0.0 and a NaN equals itself."""
    return repr(float(number)) if isinstance(number, float) else number


def evaluated(value: Any, sizes: Sizes) -> Any:
    return _evaluated(value, sizes) if type(value) is Formula else value


@functools.lru_cache(2**14)
def _evaluated(formula: Formula, sizes: Sizes) -> Any:
    numbers = {symbol: float(value) if isinstance(value, str) else value for symbol, value in sizes}
    if any(numbers[each] == 0 and isinstance(numbers[each], float) for each in formula.expression.free_symbols):
        # sympy has no negative zero.
        return formula.kind(sympy_interp(_InPython(), numbers, formula.expression))
    values = {symbol: sympy.sympify(int(each) if isinstance(each, bool) else each) for symbol, each in numbers.items()}
    return formula.kind(formula.expression.xreplace(values))
