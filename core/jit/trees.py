"""Takes nested tuples, lists and dicts apart into their leaves, and puts them together again."""

from collections.abc import Iterable
from typing import Any

_LEAF = ()


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves, and a hashable description of the rest. None is part of the rest."""
    leaves: list[Any] = []
    return leaves, _describe(tree, leaves)


def _describe(part: Any, leaves: list[Any]) -> Any:
    if isinstance(part, tuple | list):
        return type(part), None, tuple([_describe(each, leaves) for each in part])
    if isinstance(part, dict):
        return dict, tuple(part), tuple([_describe(each, leaves) for each in part.values()])
    if part is None:
        return None
    leaves.append(part)
    return _LEAF


def unflatten(structure: Any, leaves: Iterable[Any]) -> Any:
    leaves = iter(leaves)
    if not structure:
        return None if structure is None else next(leaves)
    kind, keys, described = structure
    parts = [unflatten(part, leaves) for part in described]
    if kind is dict:
        return dict(zip(keys, parts, strict=True))
    return kind(*parts) if hasattr(kind, "_fields") else kind(parts)
