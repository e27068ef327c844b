"""Rules that gather the maps round a reduction or a norm, and further reductions of its rows, into a `MapReduce`."""

import itertools
import math
from collections.abc import Callable

from crosstie.core import arrays as fn
from crosstie.core.contract.rules import Proposal, Replace, Surroundings, rule
from crosstie.core.fusion.formulas import (
    example,
    formula_of,
    inlined,
    is_small,
    operand,
    read_only_by,
    stored_value,
    widens,
)
from crosstie.core.fusion.spaces import arranged, in_shape, tidied
from crosstie.core.graph import Node, Shape, View
from crosstie.core.graph.dtypes import f16
from crosstie.core.graph.expr import COSTLY_FUNCTIONS, Expr, arg, total
from crosstie.core.ops import Copy, LayerNorm, Map, MapReduce, Reduce, Softmax
from crosstie.core.ops.norms import Norm, layer_norm
from crosstie.core.tracing.tensor import Tensor

MAX_FOLDS = 3
MAX_OUTPUTS = 4
MAX_VISITS = 24
"""How many readers a reduction looks at, which keeps planning linear."""
LONGEST_SOFTMAX = 8192
"""Over longer rows, its own kernel reads the input less often than a `MapReduce` does."""


def _repeated(view: View, lengths: Shape) -> View:
    return view._replace(shape=view.shape + lengths, strides=view.strides + (0,) * len(lengths))


class _Rows:
    """A `MapReduce` as it grows. Every view has the whole shape, so a value for each row is repeated along it."""

    def __init__(self, node: Node, graph: Surroundings) -> None:
        op, operands = MapReduce.of(node)
        self.graph, self.members, self.axes, self.shape = graph, [node], op.axes, operands[0].shape
        self.operands, self.kinds, self.terms = operands, list(op.kinds), list(op.terms)
        made = (tidied(_repeated(view, self.shape[len(view.shape) :])) for view in node.outputs)
        self.values = dict(zip(made, op.results, strict=True))

    def take_in_twins(self) -> None:
        """Reductions that find what its first fold does, as when a softmax's rows are tested for being all hidden."""
        x = self.operands[0]
        for node in self.graph.readers(x)[:MAX_VISITS] if self.terms[0] is arg(0) else ():
            alike = isinstance(node.op, Reduce) and node.op.kind == self.kinds[0] and node.inputs[0] == x
            if alike and self.graph.producer(node.outputs[0]) is node:
                self.values[tidied(_repeated(node.outputs[0], x.shape[-1:]))] = total(0)
                self.members.append(node)

    def _is_per_row(self, view: View) -> bool:
        return not any(view.strides[-self.axes :])

    def _needed(self) -> dict[View, Expr]:
        return {view: value for view, value in self.values.items() if not read_only_by(self.members, view, self.graph)}

    def take_in_sources(self, wanted: Callable[[Node], bool] = lambda node: True) -> None:
        while any(self._take_in(view, wanted) for view in self.operands):
            pass

    def take_in_shared_source(self) -> None:
        """A map that others read too, such as the sum of a residual. Its result becomes one more output."""
        place = self.terms[0].reads[0]
        x = self.operands[place]
        source = self.graph.producer(x)
        if source and isinstance(source.op, Map) and x.whole and len(self._needed()) < MAX_OUTPUTS:
            self.values[tidied(x)] = arg(place, x.dtype)
            if not self._inline(source, x):
                del self.values[tidied(x)]

    def _take_in(self, view: View, wanted: Callable[[Node], bool]) -> bool:
        source = self.graph.producer(view)
        if not (source and isinstance(source.op, Map | Copy) and read_only_by(self.members, view, self.graph)):
            return False
        return wanted(source) and self._inline(source, view)

    def _inline(self, source: Node, view: View) -> bool:
        # Each pass over a row would compute it again.
        passes = sum(self.operands.index(view) in each.reads for each in (*self.terms, *self._needed().values()))
        if passes > 1 and formula_of(source).functions & COSTLY_FUNCTIONS:
            return False
        found = inlined(source, self.operands, [*self.terms, *self.values.values()])
        if found is None or not found.operands:
            return False
        self.shape, self.axes = tuple(itertools.chain(*found.splits)), sum(map(len, found.splits[-self.axes :]))
        made, folds = map(tidied, in_shape(list(self.values), self.shape) or ()), len(self.terms)
        self.terms, self.values = found.formulas[:folds], dict(zip(made, found.formulas[folds:], strict=True))
        self.operands = found.operands
        self.members.append(source)
        return True

    def take_on_readers(self) -> None:
        """In order. Once one is left out, the whole must run before it, and so cannot wait for anything later."""
        graph, left_out, visited = self.graph, list[Node](), set(self.members)
        for _ in range(MAX_VISITS):
            firsts = (next((each for each in graph.readers(v) if each not in visited), None) for v in self.values)
            waiting = [each for each in firsts if each]
            if not waiting:
                return
            node = next(each for each in waiting if not any(graph.precedes(other, each) for other in waiting))
            visited.add(node)
            writers = (each for view in node.inputs for each in graph.writers(view) if each not in self.members)
            too_late = left_out and not all(graph.precedes(each, left_out[0]) for each in writers)
            if too_late or not self._take_on(node):
                left_out.append(node)

    def _in_own_axes(self, node: Node) -> list[View] | None:
        views, reduced = list(node.views), self.shape[-self.axes :]
        if isinstance(node.op, Reduce):
            views[-1] = _repeated(views[-1], views[0].shape[-1:])
        elif views[-1].size * math.prod(reduced) == math.prod(self.shape):
            views = [_repeated(view, reduced) for view in views]
        pairs = [(view, like) for view in views[:-1] for like in self.values if like.storage is view.storage]
        found = arranged(views, *min(pairs, key=lambda pair: self._is_per_row(pair[1])))
        own = {view.storage for view in self.values}
        return found if found and all(view in self.values for view in found if view.storage in own) else None

    def _take_on(self, node: Node) -> bool:
        if not isinstance(node.op, Map | Copy | Reduce) or self.graph.producer(node.outputs[0]) is not node:
            return False
        views = self._in_own_axes(node) if node.device is self.members[0].device else None
        if views is None or len(self._needed()) >= MAX_OUTPUTS:
            return False
        operands = list(self.operands)
        reads = [self.values.get(view) or operand(view, operands) for view in views[:-1]]
        value = total(len(self.terms), views[-1].dtype) if isinstance(node.op, Reduce) else stored_value(node, reads)
        if not is_small([value], operands):
            return False
        if isinstance(node.op, Reduce):
            same_rows = self._is_per_row(views[-1]) and node.inputs[0].shape[-1] == math.prod(self.shape[-self.axes :])
            if not same_rows or len(self.terms) == MAX_FOLDS:
                return False
            self.kinds.append(node.op.kind)
            self.terms.append(reads[0])
        self.operands, self.values[views[-1]] = operands, value
        self.members.append(node)
        return True

    def proposal(self) -> list[Replace]:
        needed, kept = self._needed(), len(self.shape) - self.axes
        if len(self.members) == 1 or not needed:
            return []
        outputs = tuple(
            view._replace(shape=view.shape[:kept], strides=view.strides[:kept]) if self._is_per_row(view) else view
            for view in needed
        )
        op = MapReduce(self.axes, tuple(self.kinds), tuple(self.terms), tuple(needed.values()))
        return [Replace(list(self.members), [Node(op, tuple(self.operands), outputs)])]


def _standardised(x: Tensor, weight: Tensor) -> Tensor:
    centred = x - fn.mean(x, -1, keepdims=True)
    return centred / fn.sqrt(fn.mean(centred * centred, -1, keepdims=True) + 1e-5) * weight


def _is_exact(node: Node) -> bool:
    return not any(view.dtype.floating for view in node.views)


def _can_grow(node: Node, graph: Surroundings) -> bool:
    # The order in which a fused kernel adds may depend on how many rows there are, which only floats show.
    own_outputs = all(graph.producer(view) is node for view in node.outputs)
    return own_outputs and (_is_exact(node) or not node.invariant) and node.inputs[0].shape[-1] > 1


@rule(Norm, example=example(lambda x, w: layer_norm(x.astype(f16), w).astype(f16), (4, 96), (96,)))
def casts_into_norm(node: Node, graph: Surroundings) -> Proposal:
    """It comes before maps are fused, so that whatever makes the norm's input still stores that in 16 bits."""
    source = graph.producer(node.inputs[0])
    # A softmax waits, since it may be part of attention.
    if isinstance(node.op, Softmax) or not (source and widens(source) and _can_grow(node, graph)):
        return None
    rows = _Rows(node, graph)
    rows.take_in_sources(widens)
    only_sources = rows.proposal()
    rows.take_on_readers()
    return rows.proposal() + only_sources


@rule((Reduce, LayerNorm, Softmax, MapReduce), example=example(_standardised, (4, 96), (96,)))
def maps_into_reduction(node: Node, graph: Surroundings) -> Proposal:
    too_long = isinstance(node.op, Softmax) and node.inputs[0].shape[-1] > LONGEST_SOFTMAX
    if too_long or "maps_into_reduction" in node.rules or not _can_grow(node, graph):
        return None
    rows = _Rows(node, graph)
    if node.invariant:
        rows.take_in_sources(_is_exact)
        return rows.proposal()
    if isinstance(node.op, Softmax):
        rows.take_in_twins()
    rows.take_in_sources()
    proposals = rows.proposal()
    rows.take_on_readers()
    rows.take_in_sources()
    proposals = rows.proposal() + proposals
    if not isinstance(node.op, Reduce) and rows.terms[0].reads:
        rows.take_in_shared_source()
        proposals = rows.proposal() + proposals
    return proposals
