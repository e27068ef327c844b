"""Cuts a large node down to one of its class that the oracle can judge quickly."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from crosstie.conformance.judging.oracle import unfused
from crosstie.core import ops
from crosstie.core.contract.capabilities import Refusal, tags_of
from crosstie.core.contract.device import Device
from crosstie.core.graph import Node, Op, Role, Shape, Storage, View
from crosstie.core.ops.sequence.cached_attention import OverCache
from crosstie.core.tracing.emit import emit_decomposition
from crosstie.core.tracing.trace import Trace

_COMFORTABLE = 2**23
"""Elements of operands. The oracle holds each as a float64, so a larger node is cut down where its class allows."""
_HEAVIEST = 5 * 2**23


def views_in(node: Node) -> Iterator[View]:
    yield from node.views
    for part in node.body:
        yield from views_in(part)


def with_views(node: Node, change: Callable[[View], View]) -> Node:
    inputs, outputs = (tuple(map(change, views)) for views in (node.inputs, node.outputs))
    return replace(
        node, inputs=inputs, outputs=outputs, device=None, body=tuple(with_views(p, change) for p in node.body)
    )


def weight_of(node: Node) -> int:
    """The oracle also holds the values that fusion has done away with."""
    return sum({v.storage: v.storage.nbytes // v.dtype.itemsize * v.dtype.block for v in views_in(node)}.values())


def _lighter(length: int) -> int:
    """About half, with the same remainder by every likely tile."""
    tile = 256 if length >= 512 else 8
    return length % tile + tile * -(-(length // tile) // 2)


def _by_storage(node: Node) -> dict[Storage, list[View]]:
    found: dict[Storage, list[View]] = {}
    for view in views_in(node):
        found.setdefault(view.storage, []).append(view)
    return found


def _packed(view: View, shape: Shape) -> View:
    """Another shape with no gaps, whose axes are in the view's order of memory."""
    if view.contiguous:
        return View.dense(view.storage, shape, view.dtype)
    order = sorted(range(len(shape)), key=lambda axis: (view.strides[axis], view.shape[axis]))
    strides = [
        view.dtype.itemsize * math.prod(shape[a] for a in order[: order.index(axis)]) for axis in range(len(shape))
    ]
    return View(view.storage, view.dtype, shape, tuple(s * (n > 1) for s, n in zip(strides, shape, strict=True)))


def _fills(view: View) -> bool:
    """Whether it is all of its storage, in any order of its axes."""
    pairs = zip(view.shape, view.strides, _packed(view, view.shape).strides, strict=True)
    dense = not view.dtype.quantised and all(length == 1 or a == b for length, a, b in pairs)
    return view.whole or (dense and view.offset == 0 and view.nbytes == view.storage.nbytes)


def _resized(node: Node, old: int, new: int) -> Node | None:
    """The node with every axis of one length cut to another. None where its views would no longer agree."""
    changed: dict[View, View] = {}
    for storage, views in _by_storage(node).items():
        cut = [view._replace(shape=tuple(new if n == old else n for n in view.shape)) for view in views]
        if any(view.dtype.quantised and view.shape[-1] % view.dtype.block for view in cut):
            return None
        if all(map(_fills, views)):
            constant = storage.constant
            if constant:
                constant = replace(constant, shape=tuple(new if n == old else n for n in constant.shape))
            sizes = {view.size for view in cut} | ({math.prod(constant.shape)} if constant else set())
            if len({view.nbytes for view in cut}) > 1 or (constant and len(sizes) > 1):
                return None
            smaller = Storage(cut[0].nbytes, storage.role, storage.name, constant)
            cut = [_packed(view, each.shape)._replace(storage=smaller) for view, each in zip(views, cut, strict=True)]
        elif len({view.shape for view in views}) > 1 and cut != views and storage.role is Role.TEMPORARY:
            return None
        changed |= dict(zip(views, cut, strict=True))
    return with_views(node, changed.__getitem__)


def _shapes_agree(node: Node) -> bool:
    """For the ops that treat the items of a batch alike. Of any other it cannot be told."""
    op, shapes = node.op, [view.shape for view in node.views]
    if isinstance(op, ops.Matmul | ops.Contract):
        op, (a, b, _) = ops.Contract.of(node)
        shared = [(x.shape[: op.batch], x.shape[len(x.shape) - op.depth :]) for x in (a, b)]
        return shared[0] == shared[1] and op.shape(a.shape, b.shape) == shapes[-1]
    if isinstance(op, ops.Reduce):
        return shapes[0][:-1] == shapes[1]
    if isinstance(op, ops.Map | ops.Copy | ops.Softmax):
        return len(set(shapes)) == 1
    if isinstance(op, ops.LayerNorm):
        return shapes[0] == shapes[-1] and all(each == shapes[0][-1:] for each in shapes[1:-1])
    return isinstance(op, ops.Attention) and len({shape[0] for shape in shapes}) == 1


def _first_half(node: Node) -> Node | None:
    """The node for half of its batch, which its views may have joined with other axes, or see through windows."""
    batches = {part.outputs[0].shape[:1] for part in (node, *unfused(node))}

    def halved(view: View) -> View:
        return view._replace(shape=(view.shape[0] // 2, *view.shape[1:]))

    def by_items(view: View) -> bool:
        if view.shape[:1] not in batches or not view.shape or view.shape[0] % 2:
            return False
        low, high = view._replace(shape=(1, *view.shape[1:])).span
        return low >= 0 and high <= view.strides[0] and view.shape[0] * view.strides[0] == view.storage.nbytes

    changed: dict[View, View] = {}
    for storage, views in _by_storage(node).items():
        if not storage.constant and all(map(by_items, views)):
            smaller = Storage(storage.nbytes // 2, storage.role, storage.name)
            changed |= {view: halved(view)._replace(storage=smaller) for view in views}
        else:
            changed |= {v: halved(v) if v.shape[:1] in batches and v.strides[:1] == (0,) else v for v in views}
    half = with_views(node, changed.__getitem__)
    return half if all(view.size for view in half.views) and all(map(_shapes_agree, unfused(half))) else None


def _smaller_pool(node: Node) -> Node | None:
    """The node with fewer pages in the caches that are its largest operands. It may also see them as rows of cells."""
    attention = next((part for part in unfused(node) if isinstance(part.op, OverCache)), None)
    if attention is None or attention.inputs[1].size < max(view.size for view in node.views):
        return None
    pages = attention.inputs[1].shape[0]
    fewer = _lighter(pages) if pages >= 16 else -(-pages // 2)
    views = _by_storage(node)
    changed: dict[View, View] = {}
    for storage in {view.storage for view in (*attention.inputs[1:3], *attention.inputs[5:])}:
        smaller = Storage(storage.nbytes // pages * fewer, storage.role, storage.name)
        for view in views.get(storage, ()):
            if storage.constant or not view.whole or view.shape[0] % pages:
                return None
            changed[view] = View.dense(smaller, (view.shape[0] // pages * fewer, *view.shape[1:]), view.dtype)
    return with_views(node, lambda view: changed.get(view, view))


def _is_valid(node: Node) -> bool:
    """One length may follow from another, as a table's pairs do from a head's size. A decomposition knows which.

    A primitive's related lengths are equal, so they are cut together. Of an op with only an oracle it cannot be told.
    """
    try:
        with Trace().recording():
            return all(emit_decomposition(part) or type(part.op).oracle is Op.oracle for part in unfused(node))
    except Exception:  # A plugin's op may refuse shapes with any error.
        return False


def _class_of(node: Node) -> set[str]:
    """Its tags, but for those that cutting it down must lose. What they disable, they disable when longer too."""
    return {tag for tag in tags_of(node, node.kernel) if not tag.startswith(("extent:", "depth:"))}


def longest_axis(node: Node) -> int:
    return max((length for view in node.views for length in view.shape), default=1)


def cut_down(node: Node, device: Device, spared: int = 0) -> Node:
    """Halve the outer axes of the largest operands, so long as the node keeps its kernel and its class.

    Axes of the `spared` length are cut last, and only if the node is still too heavy.
    """
    if weight_of(node) <= _COMFORTABLE or not _is_valid(node):
        return node
    tags = _class_of(node)

    def alike(candidate: Node | None) -> bool:
        if candidate is None or weight_of(candidate) >= weight_of(node) or _class_of(candidate) != tags:
            return False
        offered = device.kernels(replace(candidate, kernel=""))
        return not isinstance(offered, Refusal) and node.kernel in offered and _is_valid(candidate)

    while weight_of(node) > _COMFORTABLE:
        views = sorted(node.views, key=lambda view: -view.size)
        lengths = dict.fromkeys([n for view in views for n in view.shape[:-1]] + [n for v in views for n in v.shape])
        order = [length for length in lengths if length >= 16 and length != spared]
        order += [spared] if spared and weight_of(node) > _HEAVIEST else []
        candidates = (_resized(node, length, _lighter(length)) for length in order)
        # Halving the batch keeps all other lengths, so it comes first unless it would cut the spared one.
        half = [_first_half(node)]
        early, late = ([], half * (spared in order)) if node.outputs[0].shape[:1] == (spared,) else (half, [])
        pool = [_smaller_pool(node)] if not spared or spared in order else []
        smaller = next(filter(alike, itertools.chain(pool, early, candidates, late)), None)
        if smaller is None:
            break
        node, spared = smaller, spared and longest_axis(smaller)
    return node
