"""Takes nested tuples, lists, dicts, slices and dataclasses apart into their leaves, and puts them together again."""

import dataclasses
from collections.abc import Iterable
from typing import Any

_LEAF = ()


def flatten(tree: Any, *, keep_hashable: bool = False) -> tuple[list[Any], Any]:
    """The leaves, and a hashable description of the rest. None is part of the rest.

    With `keep_hashable`, a dataclass that can be hashed is a leaf, as a configuration or a method's `self` should be.
    """
    leaves: list[Any] = []
    return leaves, _describe(tree, leaves, keep_hashable)


def _describe(part: Any, leaves: list[Any], keep_hashable: bool) -> Any:
    kind, keys = type(part), None
    if isinstance(part, (tuple, list)):
        children = part
    elif isinstance(part, dict):
        kind, keys, children = dict, tuple(part), list(part.values())
    elif kind is slice:
        children = part.start, part.stop, part.step
    elif part is None:
        return None
    elif hasattr(kind, "__dataclass_fields__") and not (keep_hashable and _hashable(part)):
        fields = (field.name for field in dataclasses.fields(part) if hasattr(part, field.name))
        keys = tuple(dict.fromkeys((*fields, *getattr(part, "__dict__", ()))))
        children = [getattr(part, name) for name in keys]
    else:
        leaves.append(part)
        return _LEAF
    return kind, keys, tuple([_describe(each, leaves, keep_hashable) for each in children])


def _hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def unflatten(structure: Any, leaves: Iterable[Any]) -> Any:
    leaves = iter(leaves)
    if not structure:
        return None if structure is None else next(leaves)
    kind, keys, described = structure
    parts = [unflatten(part, leaves) for part in described]
    if kind is dict:
        return dict(zip(keys, parts, strict=True))
    if keys is None:
        return kind(*parts) if kind is slice or hasattr(kind, "_fields") else kind(parts)
    # Without __init__, which has already checked and converted these values once.
    instance = object.__new__(kind)
    for name, part in zip(keys, parts, strict=True):
        object.__setattr__(instance, name, part)
    return instance
