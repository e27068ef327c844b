"""Further contents for a node's operands, each chosen to expose one kind of fault.

Only the primitives and f32 products get them, since only their definitions say what becomes of every value.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from crosstie.conformance.judging.data import Array, random_values
from crosstie.conformance.judging.oracle import unfused
from crosstie.core import ops
from crosstie.core.arrays.products import Contract
from crosstie.core.graph import Bytes, Node, Shape, Storage, View
from crosstie.core.graph.dtypes import DType, f16, f32, f64, to_stored

LEVEL = 1 + 2.0**-8
"""Up to 2^16 of these add up exactly in f32. A longer serial sum loses the fraction of every further one."""
_NOT_FINITE = (np.nan, np.inf, -np.inf)
_ADDING = (ops.Reduce, ops.CumSum, ops.Matmul, Contract, ops.Linear)
_MOVING = (ops.Copy, ops.Gather, ops.Scatter)
_DEFINED = (ops.Map, ops.Reduce, ops.CumSum, ops.Matmul, Contract, ops.TopK, *_MOVING)
_ENOUGH_DRAWS, _MOST_EDGE_ROUNDS = 1024, 16
_BUDGET, _FEWEST_ROUNDS = 2**23, 3
"""The rounds of one node stop once they have drawn this many elements, and number at least this."""


class Round(NamedTuple):
    contents: Mapping[Storage, Bytes]
    special: bool
    """Its values are unusual, so a failure says nothing about layouts or sizes."""


class _Draw(NamedTuple):
    values: Sequence[Array]
    special: bool = True


def counts(rng: np.random.Generator, shape: Shape) -> Array:
    """Small positive integers. Their sums are exact in any order, so one term too few or too many shows."""
    if max(shape, default=0) < 2**21:
        return rng.integers(1, 4, shape, np.int8)
    values = rng.integers(0, 2, shape, np.int8)
    values.flat[:4], values.flat[-4:] = 1, 1
    return values


def magnitudes(rng: np.random.Generator, shape: Shape, low: float, high: float) -> Array:
    """Either sign, and every power of ten from `low` to `high` about as often."""
    return np.asarray(rng.choice([-1.0, 1.0], shape) * 10 ** rng.uniform(np.log10(low), np.log10(high), shape))


def ids_to_the_end(rng: np.random.Generator, rows: int, count: int, distinct: bool) -> Array:
    """The last ids name the last rows. Distinct ids that outnumber the rows lie outside them."""
    ids = rng.choice(max(rows, count) if distinct else rows, count, replace=not distinct)
    for place in range(1, min(rows, count, 3) + 1):
        if distinct:
            ids[ids == rows - place] = ids[-place]
        ids[-place] = rows - place
    return ids


def _sprinkled(rng: np.random.Generator, view: View, value: float) -> Array:
    """Counts with zeros among them, and the value in so few places that most sums stay finite."""
    values = rng.integers(0, 4, view.shape).astype(np.float32)
    if view.dtype.floating and view.size:
        lines = view.size // max(view.shape[-2:], default=1)
        places = [0, view.size - 1, int(rng.integers(view.size))]
        ends = places[:2] if lines > 3 else [places[rng.integers(3)]]
        values.flat[[*ends, *rng.integers(0, view.size, lines // 3)]] = value
    return values


def _scaled(rng: np.random.Generator, view: View, power: int) -> Array:
    """Numbers whose products stay within f32, and that in f16 are subnormal or near the largest."""
    if not view.dtype.floating:
        return random_values(rng, view.shape, view.dtype, "wide")
    return rng.uniform(-1, 1, view.shape) * 2.0 ** (power * (15 if view.dtype is f16 else 48))


def _for_sums(rng: np.random.Generator, views: Sequence[View], parts: Sequence[Node]) -> Iterator[_Draw]:
    yield _Draw([counts(rng, view.shape) for view in views], special=False)
    sums = (part for part in parts if isinstance(part.op, ops.Reduce) and part.op.kind == "sum")
    if any(part.inputs[0].shape[-1] > 2**16 for part in sums):
        yield _Draw([np.full(view.shape, LEVEL, np.float32) for view in views], special=False)
    if any(view.dtype.floating for view in views):
        for value in _NOT_FINITE:
            yield _Draw([_sprinkled(rng, view, value) for view in views])
        for value, chosen in itertools.product(_NOT_FINITE, range(len(views)) if len(views) == 2 else ()):
            yield _Draw([_sprinkled(rng, view, value if place == chosen else 0) for place, view in enumerate(views)])
        for chosen in range(len(views)) if len(views) == 2 else ():
            yield _Draw([np.full(view.shape, np.nan if place == chosen else 0) for place, view in enumerate(views)])
    for power in (1, -1):
        yield _Draw([_scaled(rng, view, power) for view in views])
    yield _Draw([random_values(rng, view.shape, view.dtype, "edges") for view in views])


def _tiny(rng: np.random.Generator, shape: Shape, dtype: DType) -> Array:
    """Subnormal in the type. A move must keep them, though arithmetic in f32 need not."""
    if not dtype.floating:
        return random_values(rng, shape, dtype, "wide")
    return rng.uniform(-1, 1, shape) * (2.0**-14 if dtype is f16 else 2.0**-1022 if dtype is f64 else 2.0**-126)


def _for_elements(rng: np.random.Generator, views: Sequence[View], parts: Sequence[Node]) -> Iterator[_Draw]:
    def drawn(kind: str) -> _Draw:
        return _Draw([random_values(rng, view.shape, view.dtype, kind) for view in views])

    yield drawn("edges")
    if all(isinstance(part.op, _MOVING) and part.inputs[0].dtype is part.outputs[0].dtype for part in parts):
        yield _Draw([_tiny(rng, view.shape, view.dtype) for view in views])
    else:
        yield from map(drawn, ("ties", "wide", "positive"))
        # A small node has room for few of the edges at a time.
        yield from map(drawn, ["edges"] * min(_ENOUGH_DRAWS // max(views[0].size, 1), _MOST_EDGE_ROUNDS))
    for power in (1, -1):
        yield _Draw([_scaled(rng, view, power) for view in views])


def _defined_everywhere(parts: Sequence[Node]) -> bool:
    if len(parts) == 1 and isinstance(parts[0].op, ops.Linear):
        return all(view.dtype is f32 for view in parts[0].views)
    return all(isinstance(part.op, _DEFINED) for part in parts)


def rounds(nodes: Sequence[Node], contents: Mapping[Storage, Bytes], rng: np.random.Generator) -> list[Round]:
    """Other contents for the same operands. Indices keep theirs, until a last round puts some out of range."""
    parts = [part for node in nodes for part in unfused(node)]
    if not _defined_everywhere(parts):
        return []
    indexes = any(isinstance(part.op, ops.Gather | ops.Scatter) for part in parts)
    views = [
        view
        for node in nodes
        for view in (node.inputs[:1] if indexes and len(parts) == 1 else node.inputs)
        if view.storage in contents and (view.dtype.floating or not indexes or len(parts) == 1)
    ]
    if not views:
        return []
    draws = _for_sums if any(isinstance(part.op, _ADDING) for part in parts) else _for_elements
    work = max(sum(view.size for node in nodes for view in node.views), 1)
    found = []
    for draw in itertools.islice(draws(rng, views, parts), max(_BUDGET // work, _FEWEST_ROUNDS)):
        changed = {view.storage: contents[view.storage].copy() for view in views}
        for view, values in zip(views, draw.values, strict=True):
            view.numpy(changed[view.storage])[...] = to_stored(values, view.dtype)
        found.append(Round({**contents, **changed}, draw.special))
    if indexes and len(parts) == 1 and (ids := parts[0].inputs[1]).storage in contents:
        outside = contents[ids.storage].copy()
        strays = ids.numpy(outside)[::2]
        rows = (parts[0].inputs[0] if isinstance(parts[0].op, ops.Gather) else parts[0].outputs[0]).shape[0]
        strays[...] = np.resize([-1, rows, 2**31 - 1, -(2**31)], strays.shape)
        found.append(Round({**contents, ids.storage: outside}, special=True))
    return found
