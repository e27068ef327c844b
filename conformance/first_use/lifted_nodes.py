"""A node lifted out of a user's graph, to be run by itself on made-up operands."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from crosstie.conformance.errors import Declined
from crosstie.conformance.harness.traced import Bench
from crosstie.conformance.judging.data import MOST_ELEMENTS, Array, poisoned, random_values, random_weights
from crosstie.conformance.judging.hostile import ids_to_the_end
from crosstie.conformance.judging.oracle import unfused
from crosstie.core import ops
from crosstie.core.contract.capabilities import Refusal, tags_of
from crosstie.core.contract.device import Device
from crosstie.core.graph import Bytes, Constant, Node, Op, Role, Shape, Storage, View
from crosstie.core.graph.dtypes import DType, to_stored
from crosstie.core.ops.sequence.cached_attention import OverCache
from crosstie.core.ops.sequence.recurrent import Recurrent

_KEPT_CONSTANT_BYTES, _KEPT_BYTES = 2**16, 2**24
_COMFORTABLE = 2**23
"""Elements of operands. The oracle holds each as a float64, so a larger node is cut down where its class allows."""
_HEAVIEST = 5 * 2**23


def _views(node: Node) -> Iterator[View]:
    yield from node.views
    for part in node.body:
        yield from _views(part)


def _mapped(node: Node, change: Callable[[View], View]) -> Node:
    inputs, outputs = (tuple(map(change, views)) for views in (node.inputs, node.outputs))
    return replace(node, inputs=inputs, outputs=outputs, device=None, body=tuple(_mapped(p, change) for p in node.body))


def _size(node: Node) -> int:
    """The oracle also holds the values that fusion has done away with."""
    return sum({v.storage: v.storage.nbytes // v.dtype.itemsize * v.dtype.block for v in _views(node)}.values())


def _not_loaded() -> Array:
    raise AssertionError("a lifted node's constants get their values when it is built")


def _lighter(length: int) -> int:
    """About half, with the same remainder by every likely tile."""
    tile = 256 if length >= 512 else 8
    return length % tile + tile * -(-(length // tile) // 2)


def _resized(node: Node, old: int, new: int) -> Node | None:
    """The node with every axis of one length cut to another. None where its views would no longer agree."""
    by_storage: dict[Storage, list[View]] = {}
    for view in _views(node):
        by_storage.setdefault(view.storage, []).append(view)
    changed: dict[View, View] = {}
    for storage, views in by_storage.items():
        cut = [view._replace(shape=tuple(new if n == old else n for n in view.shape)) for view in views]
        if any(view.dtype.quantised and view.shape[-1] % view.dtype.block for view in cut):
            return None
        if all(view.whole for view in views):
            if len({view.nbytes for view in cut}) > 1:
                return None
            constant = storage.constant
            if constant:
                constant = replace(constant, shape=tuple(new if n == old else n for n in constant.shape))
            smaller = Storage(cut[0].nbytes, storage.role, storage.name, constant)
            cut = [View.dense(smaller, view.shape, view.dtype) for view in cut]
        elif len({view.shape for view in views}) > 1 and cut != views and storage.role is Role.TEMPORARY:
            return None
        changed |= dict(zip(views, cut, strict=True))
    return _mapped(node, changed.__getitem__)


def _class_of(node: Node) -> set[str]:
    """Its tags, but for those that cutting it down must lose. What they disable, they disable when longer too."""
    return {tag for tag in tags_of(node, node.kernel) if not tag.startswith(("extent:", "depth:"))}


def _longest(node: Node) -> int:
    return max((length for view in node.views for length in view.shape), default=1)


def _cut_down(node: Node, device: Device, spared: int = 0) -> Node:
    """Halve the outer axes of the largest operands, so long as the node keeps its kernel and its class.

    Axes of the `spared` length are cut last, and only if the node is still too heavy.
    """
    tags = _class_of(node)

    def alike(candidate: Node | None) -> bool:
        if candidate is None or _size(candidate) >= _size(node) or _class_of(candidate) != tags:
            return False
        offered = device.kernels(replace(candidate, kernel=""))
        return not isinstance(offered, Refusal) and node.kernel in offered

    while _size(node) > _COMFORTABLE:
        views = sorted(node.views, key=lambda view: -view.size)
        lengths = dict.fromkeys([n for view in views for n in view.shape[:-1]] + [n for v in views for n in v.shape])
        order = [length for length in lengths if length >= 16 and length != spared]
        order += [spared] if spared and _size(node) > _HEAVIEST else []
        candidates = (_resized(node, length, _lighter(length)) for length in order)
        smaller = next(filter(alike, candidates), None)
        if smaller is None:
            break
        node, spared = smaller, spared and _longest(smaller)
    return node


@dataclass(frozen=True)
class LiftedNode:
    node: Node
    constants: dict[str, Array]
    """By the name of their storages, the values of small constants: they may be indices, or their sign may matter."""
    contents: Mapping[str, Bytes] = field(default_factory=dict)
    """Likewise, the real bytes of its other operands, where it was seen to fail on those."""

    def build(self, bench: Bench) -> None:
        if _size(self.node) > MOST_ELEMENTS:
            raise Declined("it is too large for the oracle, and no smaller node is of its class")
        twins: dict[Storage, Storage] = {}
        memory: dict[Storage, Array] = {}
        for storage in dict.fromkeys(view.storage for view in _views(self.node)):
            constant = storage.constant
            if constant:
                raw = self._constant(bench, storage.name, constant.shape, constant.dtype, storage.nbytes)
                constant = Constant(constant.shape, constant.dtype, raw.view)
            home = bench.device if storage.role is Role.STATE else None
            twins[storage] = twin = Storage(storage.nbytes, storage.role, storage.name, constant, home=home)
            if constant and storage.name not in self.constants:
                memory[twin] = raw.reshape(-1).view(np.uint8)
        node = replace(_mapped(self.node, lambda view: view._replace(storage=twins[view.storage])), device=bench.device)
        for view in (*node.outputs, *node.inputs) if node.op.keeps_output else node.inputs:
            if not view.storage.constant:
                if view.storage not in memory:
                    memory[view.storage] = bench.contents[view.storage] = poisoned(view.storage.nbytes)
                view.numpy(memory[view.storage])[...] = _values(bench.rng, view.shape, view.dtype)
        for view, values in (each for part in unfused(node) for each in _constraints(part, bench.rng)):
            if view.storage in memory:
                view.numpy(memory[view.storage])[...] = to_stored(np.resize(values, view.shape), view.dtype)
        for twin in (twin for twin in twins.values() if twin.name in self.contents):
            bench.contents[twin] = self.contents[twin.name]
        bench.routed, bench.hostile, bench.special = [node], True, bool(self.contents)

    def _constant(self, bench: Bench, name: str, shape: Shape, dtype: DType, nbytes: int) -> Array:
        if name in self.constants:
            return np.ascontiguousarray(self.constants[name]).reshape(-1).view(np.uint8)[:nbytes].view(dtype.stored_as)
        return random_weights(bench.rng, shape, dtype) if dtype.floating else _values(bench.rng, shape, dtype)


def _values(rng: np.random.Generator, shape: Shape, dtype: DType) -> Array:
    if dtype.quantised:
        return random_weights(rng, shape, dtype)
    return to_stored(random_values(rng, shape, dtype, "positive" if dtype.integer else "normal"), dtype)


def _constraints(node: Node, rng: np.random.Generator) -> Iterator[tuple[View, Array]]:
    """Values for the operands that an op cannot take at random."""
    op, inputs = node.op, node.inputs
    if isinstance(op, ops.Gather | ops.Embed | ops.ExpertLinear | ops.Rope):
        yield inputs[-1], ids_to_the_end(rng, inputs[-2].shape[0], inputs[-1].size, distinct=False)
    elif isinstance(op, ops.Scatter):
        yield inputs[1], ids_to_the_end(rng, node.outputs[0].shape[0], inputs[1].size, distinct=True)
    elif isinstance(op, OverCache):
        (count, page), (sequences, tokens), each = inputs[1].shape[:2], inputs[4].shape, op.pages(node).shape[1]
        yield inputs[3], np.array([np.resize(rng.permutation(count), each) for _ in range(sequences)])
        context = min(count, each) * page
        # Far enough in to span several tiles. A long prompt starts nearer, since its oracle costs by the token.
        yield (
            inputs[4],
            np.minimum(min(context, 1000 if tokens < 32 else tokens + 70) - np.arange(tokens, 0, -1), context),
        )
    elif isinstance(op, Recurrent):
        sequences, tokens = inputs[0].shape[:2]
        yield inputs[-3], rng.permutation(max(inputs[-4].shape[0], sequences))[:sequences]
        yield from ((inputs[-2], np.array(0)), (inputs[-1], np.array(tokens)))
    elif type(op).oracle is not Op.oracle:
        # Its integers may be indices, and these are valid along any axis.
        shortest = min((length for view in node.views for length in view.shape if length > 1), default=1)
        yield from ((view, rng.integers(0, shortest, view.shape)) for view in inputs if view.dtype.integer)
    if isinstance(op, ops.GatedDelta):
        yield from ((view, rng.standard_normal(view.shape) / np.sqrt(view.shape[-1])) for view in inputs[:2])
        yield from ((inputs[3], -rng.random(inputs[3].shape)), (inputs[4], rng.random(inputs[4].shape)))


def _detached(node: Node, kept_bytes: int) -> tuple[LiftedNode, dict[Storage, str]]:
    """The node on storages of its own, and their names. Constants up to that size keep their values."""
    twins: dict[Storage, Storage] = {}
    constants: dict[str, Array] = {}
    for storage in dict.fromkeys(view.storage for view in _views(node)):
        name, constant = f"s{len(twins)}", storage.constant
        if constant and storage.nbytes <= kept_bytes:
            constants[name] = np.array(constant.load())
        constant = constant and Constant(constant.shape, constant.dtype, _not_loaded)
        twins[storage] = Storage(storage.nbytes, storage.role, name, constant)
    detached = _mapped(node, lambda view: view._replace(storage=twins[view.storage]))
    return LiftedNode(detached, constants), {storage: twin.name for storage, twin in twins.items()}


def lift(node: Node, device: Device) -> list[LiftedNode]:
    """If the longest axis of a large node has to be cut, a second node keeps that one and cuts the rest."""
    whole, _ = _detached(node, _KEPT_CONSTANT_BYTES)
    cuts = [_cut_down(whole.node, device)]
    if _longest(cuts[0]) < _longest(whole.node):
        cuts.append(_cut_down(whole.node, device, _longest(whole.node)))
    return [replace(whole, node=each) for each in cuts]


def lift_with_contents(node: Node, device: Device, contents: Mapping[Storage, Bytes]) -> LiftedNode:
    """With the data that it ran on, unless that is too much to keep."""
    if sum(storage.nbytes for storage in {view.storage for view in node.views}) > _KEPT_BYTES:
        return lift(node, device)[0]
    whole, names = _detached(node, _KEPT_BYTES)
    return replace(whole, contents={names[each]: contents[each] for each in node.needs() if each in contents})
