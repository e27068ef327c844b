"""What tells one trace of a function from another: all about its arguments but the contents of arrays and floats."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from crosstie.core.contract.device import Region
from crosstie.core.errors import TraceError
from crosstie.core.graph import Storage, View
from crosstie.core.jit import trees
from crosstie.core.runtime.executor import Arguments
from crosstie.core.runtime.residency import Allocation, region_of
from crosstie.core.tracing.scalars import FLOATS
from crosstie.core.tracing.tensor import Tensor

_PLAIN_LEAVES = (Tensor, np.ndarray, int, str, np.generic)


def flatten(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Sequence[Any], Any]:
    """The leaves of a call's arguments, and their structure, which is None where the leaves are the arguments."""
    if not kwargs:
        for each in args:
            if not isinstance(each, _PLAIN_LEAVES) and type(each) is not float:
                break
        else:
            return args, None
    leaves, structure = trees.flatten((args, dict(kwargs)), keep_hashable=True)
    return [leaf if isinstance(leaf, _PLAIN_LEAVES) else _as_own(leaf) for leaf in leaves], structure


def unflatten(structure: Any, leaves: Sequence[Any]) -> tuple[Sequence[Any], Mapping[str, Any]]:
    args, kwargs = (leaves, {}) if structure is None else trees.unflatten(structure, leaves)
    return args, kwargs


def _as_own(leaf: Any) -> Any:
    """As part of the signature, another library's array would keep the values that it had on the first call."""
    if not hasattr(type(leaf), "__array__"):
        return leaf
    if isinstance(leaf, float):
        return float(leaf)  # A Scalar that outlived its trace.
    try:
        return np.asarray(leaf)
    except (TypeError, RuntimeError) as error:
        raise TraceError(f"cannot read this {type(leaf).__name__} ({error}); ct.from_dlpack may share it") from None


def signature(leaves: Sequence[Any], captured: Container[int], arguments: Arguments) -> list[Any]:
    """An entry for each leaf. The arrays that others could take the place of are added to `arguments`.

    `captured` has the serials of arrays that the function also closes over, which no other array can stand for.
    """
    entries: list[Any] = []
    places: dict[Storage, int] = {}
    uses: Counter[Storage] | None = None
    for leaf in leaves:
        kind = type(leaf)
        if isinstance(leaf, Tensor):
            storage, dtype, shape, strides, offset = leaf.view
            if not isinstance(storage, Allocation) or storage.serial in captured:
                entries.append((kind, leaf.view))
                continue
            region = region_of(storage)
            if offset:
                uses = uses or Counter(each.view.storage for each in leaves if isinstance(each, Tensor))
                if uses[storage] == 1:
                    region = _around(leaf.view, storage)
                    offset -= region.offset - storage.region.offset
            if storage not in places:
                places[storage] = len(places)
                arguments.arrays.append(storage)
                arguments.regions.append(region)
            entries.append((kind, places[storage], storage.home, region.nbytes, dtype, shape, strides, offset))
        elif kind in FLOATS:
            entries.append(kind)
        elif isinstance(leaf, np.ndarray):
            entries.append((leaf.shape, leaf.dtype))
        else:
            entries.append((kind, repr(leaf) if isinstance(leaf, (float, np.floating)) else leaf))
    return entries


def _around(view: View, storage: Allocation) -> Region:
    """Only the bytes that a view reaches, so that one program serves `x[i]` for many `i`."""
    start, end = view.span
    start -= start % storage.home.capabilities.alignment
    if not view.size:
        return storage.region
    return Region(storage.region.buffer, storage.region.offset + start, end - start)
