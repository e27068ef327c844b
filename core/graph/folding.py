"""Constants that are computed from other constants, when they are first read."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from crosstie.core.graph import expr
from crosstie.core.graph.dtypes import from_stored, to_stored
from crosstie.core.graph.nodes import Bytes, Constant, Node, Role, Storage, View
from crosstie.core.graph.primitives import Copy, Gather, Map

_KEPT_BYTES = 2**16

Evaluate = Callable[[Node], Sequence[NDArray[Any]]]
"""Runs a node whose inputs are constants and whose outputs are whole temporaries, and gives their values."""


class Folded(Constant):
    """Its `load` is a `_Recipe`."""


@dataclass(eq=False)
class _Recipe:
    """The nodes that fill `target`, which is a whole temporary. Their inputs are constants, which may be folded."""

    target: View
    nodes: Sequence[Node]
    evaluate: Evaluate | None
    kept: Bytes | None = None
    """A small result, which other recipes may start from."""

    def __call__(self) -> NDArray[Any]:
        # In order and without recursion, since a chain of recipes may be long and may meet itself again.
        needed, readers, waiting = {self: None}, dict[_Recipe, int](), [self]
        while waiting:
            for source in waiting.pop()._sources():
                readers[source] = readers.get(source, 0) + 1
                if source not in needed:
                    needed[source] = None
                    waiting.append(source)
        done: dict[_Recipe, Bytes] = {}
        for recipe in sorted(needed, key=lambda each: each.target.storage.serial):
            sources = recipe._sources()
            done[recipe] = recipe._run(done) if recipe.kept is None else recipe.kept
            for source in sources:
                readers[source] -= 1
                if not readers[source]:
                    del done[source]
        return self.target.numpy(done[self])

    def _sources(self) -> list[_Recipe]:
        constants = (view.storage.constant for node in self.nodes for view in node.inputs if self.kept is None)
        return [each.load for each in constants if each and isinstance(each.load, _Recipe)]

    def _run(self, done: Mapping[_Recipe, Bytes]) -> Bytes:
        memory = np.zeros(self.target.storage.nbytes, np.uint8)
        for node in self.nodes:
            inputs = [_bytes(view.storage, done) for view in node.inputs]
            for view, values in zip(node.outputs, self._values(node, inputs), strict=True):
                if view.storage is self.target.storage:
                    view.numpy(memory)[...] = values
        self.kept = memory if memory.size <= _KEPT_BYTES else None
        return memory

    def _values(self, node: Node, inputs: Sequence[Bytes]) -> Sequence[NDArray[Any]]:
        pairs = list(zip(node.inputs, inputs, strict=True))
        if isinstance(node.op, Copy):
            return [view.numpy(data) for view, data in pairs]
        if isinstance(node.op, Map):
            numbers = [from_stored(view.numpy(data), view.dtype) for view, data in pairs]
            return [to_stored(expr.evaluate(node.op.expr, *numbers), node.outputs[0].dtype)]
        if isinstance(node.op, Gather):
            table, ids = (view.numpy(data) for view, data in pairs)
            return [table[np.clip(ids, 0, len(table) - 1)]]
        assert self.evaluate is not None
        # On twins of the constants, so that the device does not keep them.
        results = self.evaluate(replace(node, inputs=tuple(_twin(view, data) for view, data in pairs)))
        return [to_stored(values, view.dtype) for view, values in zip(node.outputs, results, strict=True)]


def _bytes(storage: Storage, done: Mapping[_Recipe, Bytes]) -> Bytes:
    assert storage.constant is not None
    load = storage.constant.load
    return done[load] if isinstance(load, _Recipe) and load in done else storage.constant.bytes().reshape(-1)


def _twin(view: View, data: Bytes) -> View:
    original = view.storage.constant
    assert original is not None
    raw = View.dense(view.storage, original.shape, original.dtype).numpy(data)
    constant = Constant(original.shape, original.dtype, lambda: raw)
    return view._replace(storage=Storage(data.size, Role.CONSTANT, constant=constant))


_known: WeakValueDictionary[tuple[Any, ...], Constant] = WeakValueDictionary()


def folded(storage: Storage, writers: Sequence[Node], evaluate: Evaluate | None = None) -> Storage:
    """A constant that holds what these nodes, which read only constants, leave in a temporary.

    Equal work gives the same constant, so plans for different shapes share a computed weight.
    """
    key = (storage.nbytes, *(_work(node, storage) for node in writers))
    constant = _known.get(key)
    if constant is None:
        first = next(view for view in writers[-1].outputs if view.storage is storage)
        shape = first.shape if first.whole else (storage.nbytes // first.dtype.itemsize,)
        # A new storage, whose serial follows those of the recipes that it reads.
        target = View.temporary(shape, first.dtype)
        nodes = [replace(node, outputs=_moved(node.outputs, storage, target.storage)) for node in writers]
        constant = _known[key] = Folded(shape, first.dtype, _Recipe(target, nodes, evaluate))
    return Storage(storage.nbytes, Role.CONSTANT, constant=constant)


def _work(node: Node, storage: Storage) -> tuple[Any, ...]:
    inputs = tuple((view.storage.constant, view[1:]) for view in node.inputs)
    return node.op, node.device, inputs, tuple((view.storage is storage, view[1:]) for view in node.outputs)


def _moved(views: Sequence[View], old: Storage, new: Storage) -> tuple[View, ...]:
    return tuple(view._replace(storage=new) if view.storage is old else view for view in views)


def whole_constant(view: View) -> View:
    """A view of a constant of an element type, as a constant of its own, which a device may repack."""
    target = View.temporary(view.shape, view.dtype)
    storage = folded(target.storage, [Node(Copy(), (view,), (target,))])
    return target._replace(storage=replace(storage, name=view.storage.name))
