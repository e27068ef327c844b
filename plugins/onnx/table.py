"""The table of operators. An operator is a function: its positional parameters are the node's inputs, and its keywords
are the node's attributes, so an attribute that it does not name is refused.

An input's annotation says how it arrives: `Tensor`, `Known`, `Array`, or as it is. These keywords are not attributes:
`xp` is the library of the `Array`s, `outputs` is how many the node has, and `run` is the `Run` in progress.
"""

import inspect
import types
import typing
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, Literal, TypeVar, get_args, get_origin

from crosstie import Tensor
from crosstie.plugins.onnx.values import Array, Known

Function = TypeVar("Function", bound=Callable[..., Any])
MICROSOFT = "com.microsoft"
_GIVEN = ("xp", "outputs", "run")


class Takes(Enum):
    TENSOR = Tensor
    KNOWN = Known
    ARRAY = Array
    ANYTHING = None


def _choices(parameter: inspect.Parameter) -> tuple[Any, ...]:
    either = get_origin(parameter.annotation) in (typing.Union, types.UnionType)
    return get_args(parameter.annotation) if either else (parameter.annotation,)


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    opsets: range = range(2**31)
    between_programs: bool = False
    """It runs on the host, and never inside a trace: its results' shapes depend on values, or it loops."""
    converts: bool = False
    """Its result need not have the element type of its first input."""
    takes_numbers: bool = False
    """A second input that the model fixes as a single float comes as Python's, which a kernel can hold."""

    @cached_property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.function).parameters)

    @cached_property
    def given(self) -> frozenset[str]:
        return frozenset(_GIVEN).intersection(self._parameters)

    def takes(self, count: int) -> list[Takes] | None:
        """How each of so many inputs arrives. None if there are too many."""
        found: list[Takes] = []
        for each in self._parameters.values():
            if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD, each.VAR_POSITIONAL):
                way = next((way for way in Takes if way.value in _choices(each)), Takes.ANYTHING)
                found += [way] * (count if each.kind is each.VAR_POSITIONAL else 1)
        return found[:count] if len(found) >= count else None

    def missing(self, inputs: Sequence[str], attributes: Collection[str]) -> list[str]:
        """What it needs and a node leaves out. An older opset may give an input as an attribute."""
        found = []
        for at, (name, each) in enumerate(self._parameters.items()):
            if each.default is not each.empty or name in (*attributes, *_GIVEN):
                continue
            if each.kind is each.VAR_KEYWORD:
                required = get_args(each.annotation)[0].__required_keys__
                found += [f"its attribute {key}" for key in sorted(required) if key not in attributes]
            elif each.kind is each.KEYWORD_ONLY:
                found.append(f"its attribute {name}")
            elif each.kind is each.VAR_POSITIONAL:
                left_out = (
                    [] if types.NoneType in _choices(each) else [n for n in range(at, len(inputs)) if not inputs[n]]
                )
                found += [f"input {n}" for n in left_out]
            elif at >= len(inputs) or not (inputs[at] or types.NoneType in _choices(each)):
                found.append(f"input {at} ({name})")
        return found

    def refusals(self, attributes: dict[str, Any]) -> list[str]:
        """The attributes that it does not know, or not with that value."""
        refused = []
        for name, value in attributes.items():
            annotation = self._parameters[name].annotation if name in self._parameters else self._shared.get(name)
            if annotation is None or name in _GIVEN:
                refused.append(f"attribute {name}")
            elif get_origin(annotation) is Literal and value not in get_args(annotation):
                refused.append(f"{name}={value}")
        return refused

    @cached_property
    def _shared(self) -> dict[str, Any]:
        """Attributes that several operators have are declared once, as `**attributes: Unpack[SomeTypedDict]`."""
        rest = [each.annotation for each in self._parameters.values() if each.kind is each.VAR_KEYWORD]
        return typing.get_type_hints(get_args(rest[0])[0]) if rest else {}


_table: dict[tuple[str, str], list[Operator]] = defaultdict(list)


def operator(
    *names: str,
    domains: Collection[str] = ("",),
    since: int = 0,
    until: int = 2**31,
    between_programs: bool = False,
    converts: bool = False,
    takes_numbers: bool = False,
) -> Callable[[Function], Function]:
    """Enter a function for these op types, in the opsets from `since` to `until`.

    It may return NotImplemented, and the function body that ONNX defines for the op then runs in its place.
    """

    def enter(function: Function) -> Function:
        for key in ((domain, name) for domain in domains for name in names):
            _table[key].append(Operator(function, range(since, until + 1), between_programs, converts, takes_numbers))
        return function

    return enter


def find(domain: str, name: str, opset: int) -> Operator | None:
    return next((each for each in _table.get((domain, name), ()) if opset in each.opsets), None)
