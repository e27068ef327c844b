"""Cases, and their ids. An id such as `softmax/n=33,layout=stepped` names a family and what differs from its defaults.

Any id that parses is a case, whether or not the catalogue lists it, so a shrunk failure can be repeated.
"""

import fnmatch
import functools
import hashlib
import importlib
import inspect
import itertools
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np

from crosstie.conformance.errors import UsageError
from crosstie.core.contract.device import Device
from crosstie.core.graph.dtypes import DType, dtype_of

GROUPS = ("Device", "Primitives", "Ops", "Weights", "Rules", "Programs")
_CASES = "crosstie.conformance.cases"

Grid = Sequence[Mapping[str, Any]]
Function = TypeVar("Function", bound=Callable[..., Any])
T = TypeVar("T")


class Stage(IntEnum):
    """Each stage avoids what the earlier ones disabled, so that one fault is not blamed on several features."""

    CONTRACT = 0
    OPS = 1
    PROGRAMS = 2
    SPEED = 3


@dataclass(frozen=True, eq=False)
class Family:
    function: Callable[..., Any]
    feature: str
    """Its row in the matrix. It may name parameters, as in `linear {dtype}`."""
    group: str
    stage: Stage
    traced: bool
    """Whether the function records ops on a `Bench`, to be judged by the oracles, or drives a `Rig` itself."""
    quick: Grid
    rest: Grid | Callable[[Device], Grid]
    """A function gives cases that depend on the device, all of which are quick."""

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        return {name: each.default for name, each in list(inspect.signature(self.function).parameters.items())[1:]}

    def case(self, parameters: Mapping[str, Any]) -> "Case":
        return Case(self, self.defaults | dict(parameters))


@dataclass(frozen=True, eq=False)
class Case:
    family: Family
    parameters: Mapping[str, Any]

    @functools.cached_property
    def id(self) -> str:
        changed = [f"{name}={value}" for name, value in self.parameters.items() if value != self.family.defaults[name]]
        return self.family.function.__name__ + ("/" + ",".join(changed) if changed else "")

    @property
    def feature(self) -> str:
        return self.family.feature.format(**self.parameters)

    def rng(self) -> np.random.Generator:
        return np.random.default_rng(list(hashlib.sha256(self.id.encode()).digest()[:8]))


_families: dict[str, Family] = {}


def grid(**choices: Any) -> list[dict[str, Any]]:
    """Every combination. A list gives several values, and anything else one."""
    lists = [values if isinstance(values, list) else [values] for values in choices.values()]
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*lists)]


def rows_of(names: str, *rows: Sequence[Any], **choices: Any) -> list[dict[str, Any]]:
    """Values that go together, each row crossed with `choices`."""
    return [dict(zip(names.split(), row, strict=True)) | rest for row in rows for rest in grid(**choices)]


def case(
    feature: str,
    group: str,
    quick: Grid = ({},),
    rest: Grid | Callable[[Device], Grid] = (),
    *,
    stage: Stage = Stage.OPS,
    traced: bool = True,
) -> Callable[[Function], Function]:
    """Add a family. Its parameters are integers, words or types, and their defaults make its simplest case."""

    def register(function: Function) -> Function:
        assert function.__name__ not in _families, function.__name__
        _families[function.__name__] = Family(function, feature, group, stage, traced, quick, rest)
        return function

    return register


def promise(
    feature: str, quick: Grid = ({},), rest: Grid = (), *, group: str = "Device", stage: Stage = Stage.CONTRACT
) -> Callable[[Function], Function]:
    """Add a family that drives the device itself, and makes its own comparisons."""
    return case(feature, group, quick, rest, stage=stage, traced=False)


@functools.cache
def families() -> Mapping[str, Family]:
    """Every module in `cases` adds its own."""
    for module in pkgutil.iter_modules(importlib.import_module(_CASES).__path__):
        importlib.import_module(f"{_CASES}.{module.name}")

    def place(family: Family) -> tuple[int, int, str]:
        return family.stage, GROUPS.index(family.group), family.function.__module__

    return {family.function.__name__: family for family in sorted(_families.values(), key=place)}


def catalogue(device: Device, quick: bool = False) -> list[Case]:
    found: dict[str, Case] = {}
    for family in families().values():
        rest = family.rest(device) if callable(family.rest) else () if quick else family.rest
        found |= {each.id: each for each in map(family.case, (*family.quick, *rest))}
    return list(found.values())


def parse(identifier: str) -> Case:
    name, _, listed = identifier.strip().partition("/")
    if name not in families():
        raise UsageError(f"there is no case {identifier!r}; `crosstie conform --list` shows the cases")
    family, parameters = families()[name], {}
    for part in listed.split(",") if listed else ():
        key, _, text = part.partition("=")
        if key not in family.defaults:
            raise UsageError(f"{name} has no parameter {key!r}; it has {', '.join(family.defaults) or 'none'}")
        default = family.defaults[key]
        if isinstance(default, int) and not (text.isdecimal() and len(text) < 12):
            raise UsageError(f"{key} of {name} is a whole number, not {text!r}")
        parameters[key] = dtype_of(text) if isinstance(default, DType) else type(default)(text)
    return family.case(parameters)


def matching(cases: Iterable[Case], patterns: Sequence[str]) -> list[Case]:
    """The cases whose id, feature or group holds all the words of any pattern. `*` is a wildcard and `!` negates."""

    def holds(each: Case, word: str) -> bool:
        if word.startswith("!"):
            return not holds(each, word[1:])
        spelt = " ".join(f"{name}={value}" for name, value in each.parameters.items())
        return fnmatch.fnmatchcase(f"{each.id} {spelt} {each.feature} {each.family.group}".lower(), f"*{word.lower()}*")

    return [each for each in cases if any(all(holds(each, word) for word in pattern.split()) for pattern in patterns)]


def one_of(choices: Mapping[str, T], name: str) -> T:
    """What a case's parameter names."""
    if name not in choices:
        raise UsageError(f"{name!r} is not one of {', '.join(choices)}")
    return choices[name]
