"""A function, traced and planned for one signature."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crosstie.core.errors import TraceError, require
from crosstie.core.graph import Graph, Node, Role, Storage, View, dense_nbytes
from crosstie.core.jit import signatures, trees
from crosstie.core.planning.plan import Plan
from crosstie.core.runtime.bindings import Bindings
from crosstie.core.runtime.executor import Arguments
from crosstie.core.runtime.residency import Allocation
from crosstie.core.tracing.constants import as_tensor, host_array
from crosstie.core.tracing.scalars import Feed
from crosstie.core.tracing.tensor import Tensor
from crosstie.core.tracing.trace import Trace


class Tracing(NamedTuple):
    """How a function's variants are made."""

    function: Callable[..., Any]
    plan: Callable[[Graph], Plan]
    invariant: bool = False
    keeps_views: bool = False
    """A result that is a view of an array argument is given as one, and not as a copy."""


class _Result(NamedTuple):
    kind: type[Tensor]
    layout: tuple[Any, ...]
    """Its view, less the storage. For a view of an argument, the offset counts from the argument's."""
    argument: int | None = None


class Variant:
    def __init__(
        self, how: Tracing, leaves: Sequence[Any], structure: Any, arguments: Arguments, feed: Feed, fed: bool
    ) -> None:
        """Without `fed`, the function gets plain floats, and the variant holds only for their values."""
        self.feed = feed
        self.used = 0
        """When it was last called."""
        parameters = [
            Storage(region.nbytes, Role.STATE, f"arg{place}", home=array.home)
            for place, (array, region) in enumerate(zip(arguments.arrays, arguments.regions, strict=True))
        ]
        views = _stand_ins(leaves, arguments, parameters)
        self._inputs = [
            (at, view, view.dtype.stored_as) for at, view in views.items() if view.storage.role is Role.INPUT
        ]
        traced: dict[int, Any] = feed.scalars() if fed else {}
        feed.read.update(() if fed else feed.floats)
        traced |= {at: (type(leaves[at]) if view.storage.home else Tensor)(view) for at, view in views.items()}
        args, kwargs = signatures.unflatten(structure, [traced.get(at, leaf) for at, leaf in enumerate(leaves)])
        try:
            with Trace(how.invariant).recording() as trace:
                returned, self._structure = trees.flatten(how.function(*args, **kwargs))
                outputs = self._outputs([as_tensor(each) for each in returned], trace, views, how.keeps_views)
        finally:
            feed.tracing = False
        graph = Graph(tuple(trace.nodes), (*views.values(), *feed.inputs.values()), outputs)
        self.captured = _captured(graph)
        """The serials of the arrays that the function closes over."""
        self.plan = how.plan(graph)
        self.bindings = Bindings(self.plan, parameters)

    def _outputs(
        self, returned: Sequence[Tensor], trace: Trace, views: Mapping[int, View], keeps_views: bool
    ) -> tuple[View, ...]:
        """The results, then the numpy arguments that were written. Each gets a whole temporary of its own."""
        changed = _written_by(trace.nodes)
        fed = (view.storage for view in self.feed.inputs.values())
        require(changed.isdisjoint(fed), "a float argument cannot be written; start from ct.full or x.copy()")
        self.written = [at for at, view, _ in self._inputs if view.storage in changed]
        arrays = {view.storage: at for at, view in views.items() if keeps_views and view.storage.home}
        outputs: dict[Storage, View] = {}

        def output(view: View) -> View:
            own = view.storage.role is Role.TEMPORARY and view.storage in changed and view.storage not in outputs
            view = view if own and view.whole else Tensor(view).copy().view
            return outputs.setdefault(view.storage, View.dense(view.storage, view.shape, view.dtype))

        self._results = []
        for tensor in returned:
            view, at = tensor.view, arrays.get(tensor.view.storage)
            layout = output(view)[1:] if at is None else (*view[1:-1], view.offset - views[at].offset)
            self._results.append(_Result(type(tensor), layout, at))
        for at in self.written:
            output(views[at])
        return tuple(outputs.values())

    def add_inputs(self, leaves: Sequence[Any], inputs: dict[Storage, NDArray[Any]]) -> None:
        for at, view, stored_as in self._inputs:
            leaf = leaves[at]
            inputs[view.storage] = leaf if leaf.dtype == stored_as and type(leaf) is np.ndarray else host_array(leaf)[0]
        for at in self.written:
            others = (leaves[place] for place, _, _ in self._inputs if place != at)
            require(leaves[at].flags.writeable, "the function writes into a numpy argument that is read-only")
            require(
                not any(np.shares_memory(leaves[at], other) for other in others),
                "the function writes into a numpy argument that overlaps another; pass views of a ct.asarray instead",
            )

    def arrays(self, leaves: Sequence[Any], storages: list[Allocation]) -> Any:
        """What the function returned, given the memory of the plan's outputs."""
        made, results = iter(storages), []
        for kind, layout, at in self._results:
            results.append(kind(View(next(made), *layout)) if at is None else _view_of(leaves[at], kind, layout))
        if self.written:
            views = self.plan.graph.outputs[-len(self.written) :]
            for at, view, storage in zip(self.written, views, made, strict=True):
                _write_back(leaves[at], np.asarray(Tensor(view._replace(storage=storage))))
        return trees.unflatten(self._structure, results)

    def on_host(self, leaves: Sequence[Any], outputs: Sequence[NDArray[Any]]) -> Any:
        """The same as numpy arrays."""
        for at, values in zip(self.written, outputs[len(self._results) :], strict=True):
            _write_back(leaves[at], values)
        return trees.unflatten(self._structure, outputs)


def _stand_ins(leaves: Sequence[Any], arguments: Arguments, parameters: Sequence[Storage]) -> dict[int, View]:
    """For the place of each array among the leaves, the view that takes its place in the trace."""
    twins: dict[Storage, tuple[Storage, int]] = {
        array: (twin, region.offset - array.region.offset)
        for array, region, twin in zip(arguments.arrays, arguments.regions, parameters, strict=True)
    }
    views = {}
    for at, leaf in enumerate(leaves):
        if isinstance(leaf, np.ndarray):
            dtype = host_array(leaf)[1]
            storage = Storage(dense_nbytes(leaf.shape, dtype), Role.INPUT, f"input{at}")
            views[at] = View.dense(storage, leaf.shape, dtype)
        elif isinstance(leaf, Tensor) and leaf.view.storage in twins:
            twin, start = twins[leaf.view.storage]
            views[at] = leaf.view._replace(storage=twin, offset=leaf.view.offset - start)
    return views


def _written_by(nodes: Sequence[Node]) -> set[Storage]:
    return {view.storage for node in nodes for view in node.outputs}


def _captured(graph: Graph) -> set[int]:
    known = _written_by(graph.nodes) | {view.storage for view in (*graph.inputs, *graph.outputs)}
    storages = {view.storage for node in graph.nodes for view in node.views}
    if any(each.nbytes and not each.constant and not each.resident for each in storages - known):
        raise TraceError("a tensor from another trace was used; return it from that function instead")
    return {each.serial for each in storages if each.resident}


def _view_of(argument: Tensor, kind: type[Tensor], layout: tuple[Any, ...]) -> Tensor:
    dtype, shape, strides, offset = layout
    view = View(argument.view.storage, dtype, shape, strides, argument.view.offset + offset)
    return argument if view == argument.view and kind is type(argument) else kind(view)


def _write_back(argument: NDArray[Any], values: NDArray[Any]) -> None:
    """Cells that were not written keep the precision that float64 lost on its way to the device."""
    narrowed = argument.dtype.kind == "f" and argument.dtype.itemsize > values.dtype.itemsize
    changed = host_array(argument)[0].view(np.int32) != values.view(np.int32) if narrowed else True
    np.copyto(argument, values, "unsafe", changed)
