"""Gives every node a kernel: its own, one by a route on the same device, or one on another device."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from crosstie.core.arrays import gather, scatter
from crosstie.core.arrays.writes import write
from crosstie.core.contract.capabilities import Refusal
from crosstie.core.contract.device import Device
from crosstie.core.errors import PlanError
from crosstie.core.graph import Graph, Node, Role, Storage, View
from crosstie.core.graph.dtypes import bf16, f16, f32
from crosstie.core.graph.expansions import expanded
from crosstie.core.graph.loops import Loop
from crosstie.core.graph.primitives import Copy, Fused, Map, Matmul
from crosstie.core.ops import Contract
from crosstie.core.planning.emulation import in_basic_types, in_float_products
from crosstie.core.planning.support import Support
from crosstie.core.tracing.emit import emit_decomposition
from crosstie.core.tracing.tensor import Tensor
from crosstie.core.tracing.trace import Trace

MAX_INDEXED_COPY = 2**26


@dataclass(frozen=True)
class Fallback:
    """An op that did not get the best kernel of the device that it was placed on."""

    op: str
    device: str
    route: str
    reason: str
    left_device: bool = False


def _dense(view: View) -> bool:
    return view.contiguous and view.offset == 0


def _on_dense_operands(node: Node, trace: Trace) -> bool:
    if isinstance(node.op, Copy | Fused) or all(map(_dense, node.views)):
        return False

    def made_dense(view: View, keeps_contents: bool) -> View:
        if _dense(view):
            return view
        return Tensor(view).copy().view if keeps_contents else View.temporary(view.shape, view.dtype)

    inputs = [made_dense(view, True) for view in node.inputs]
    outputs = [made_dense(view, node.op.keeps_output) for view in node.outputs]
    trace.add(node.op, inputs, outputs)
    for target, value in zip(node.outputs, outputs, strict=True):
        write(Tensor(target), Tensor(value))
    return True


def _on_f32_operands(node: Node, trace: Trace) -> bool:
    if not isinstance(node.op, Matmul) or not any(view.dtype in (f16, bf16) for view in node.inputs):
        return False
    trace.add(node.op, [Tensor(view).astype(f32).view for view in node.inputs], node.outputs)
    return True


def _by_indices(node: Node, trace: Trace) -> bool:
    """A strided copy, as a gather and an indexed write on flat arrays."""
    if not isinstance(node.op, Copy):
        return False
    (source,), (target,) = node.inputs, node.outputs
    if source.size > MAX_INDEXED_COPY or any(view.storage.nbytes >= 2**31 * view.dtype.itemsize for view in node.views):
        return False

    def flat(view: View) -> tuple[Tensor, np.ndarray]:
        axes = np.indices(view.shape, sparse=True)
        cells = sum(axis * stride for axis, stride in zip(axes, view.element_strides, strict=True))
        everything = View.dense(view.storage, (view.storage.nbytes // view.dtype.itemsize,), view.dtype)
        return Tensor(everything), np.ravel(cells + view.offset // view.dtype.itemsize)

    values = gather(*flat(source))
    if target.whole:
        last = trace.nodes.pop()
        trace.add(last.op, last.inputs, [View.dense(target.storage, values.shape, target.dtype)])
    else:
        scatter(*flat(target), values)
    return True


def _with_expanded_functions(node: Node, trace: Trace) -> bool:
    if not isinstance(node.op, Map) or (formula := expanded(node.op.expr)) is node.op.expr:
        return False
    trace.add(Map(formula), node.inputs, node.outputs)
    return True


def _in_emulated_types(node: Node, trace: Trace) -> bool:
    return in_float_products(node, trace) or in_basic_types(node, trace)


def _decomposed(node: Node, trace: Trace) -> bool:
    if node.body:
        trace.nodes += [replace(part, kernel="") for part in node.body]
        return True
    if (results := emit_decomposition(node)) is None:
        return False
    for target, result in zip(node.outputs, results, strict=True):
        write(Tensor(target), result)
    return True


def _copies_help(node: Node, with_copies: Sequence[Node], device: Device, support: Support) -> bool:
    """Whether the device takes the op on contiguous operands. A product of floats may go on to have them widened."""
    if isinstance(node.op, Matmul) and node.outputs[0].dtype is f32:
        return True
    return not any(isinstance(support.on(device, part), Refusal) for part in with_copies if part.op == node.op)


class _Route(NamedTuple):
    name: str
    expand: Callable[[Node, Trace], bool]
    """Records the node in other ops, if the route is for its kind."""
    helps: Callable[[Node, Sequence[Node], Device, Support], bool] = lambda *_: True
    """Whether what was recorded is worth lowering."""


_ROUTES = (
    _Route("on contiguous copies of its operands", _on_dense_operands, _copies_help),
    _Route("on f32 copies of its operands", _on_f32_operands),
    _Route("with expanded functions", _with_expanded_functions),
    _Route("in emulated types", _in_emulated_types),
    _Route("as a gather and an indexed write", _by_indices),
    _Route("as its decomposition", _decomposed),
)


def _lower(node: Node, device: Device, support: Support) -> tuple[list[Node], list[Fallback]] | Refusal:
    """The node as kernels of one device."""
    placed = support.on(device, node)
    if not isinstance(placed, Refusal):
        reason = support.passed_over.get((device, node.op.name, placed.kernel))
        return [placed], [Fallback(node.op.name, device.name, f"as kernel {placed.kernel}", reason)] if reason else []
    deeper = ""
    for route, expand, helps in _ROUTES:
        with Trace(node.invariant, device).recording() as trace:
            if not expand(node, trace):
                continue
        if not helps(node, trace.nodes, device, support):
            continue
        nodes: list[Node] = []
        fallbacks = [Fallback(node.op.name, device.name, route, placed.reason)]
        for part in trace.nodes:
            lowered = _lower(part, device, support)
            if isinstance(lowered, Refusal):
                deeper = f"; {route}, it needs {part.op.name}: {lowered.reason}"
                break
            nodes += lowered[0]
            fallbacks += lowered[1]
        else:
            if not node.body:
                nodes = [replace(part, origin=node.origin or (node.op.name, route)) for part in nodes]
            return nodes, fallbacks
    return Refusal(placed.reason + deeper)


def route(
    graph: Graph, support: Support, others: Callable[[], Iterable[Device]] | None
) -> tuple[Graph, tuple[Fallback, ...]]:
    """`others` gives the devices that may take what a node's own cannot. With None, that is an error."""

    def elsewhere(node: Node, home: Device, reason: str) -> Iterator[tuple[Sequence[Node], Sequence[Fallback]]]:
        for device in others() if others else ():
            lowered = Refusal(reason) if device is home else _lower(node, device, support)
            if not isinstance(lowered, Refusal):
                yield lowered[0], [Fallback(node.op.name, home.name, f"on {device}", reason, True), *lowered[1]]
        remedy = "No other device can either" if others else "Without strict, another device would run it"
        raise PlanError(f"{home} cannot run {node.op.name} on {list(node.inputs)}: {reason}. {remedy}.")

    nodes: list[Node] = []
    fallbacks: list[Fallback] = []
    for node in graph.nodes:
        assert node.device is not None
        lowered = ([node], []) if isinstance(node.op, Loop) else _lower(node, node.device, support)
        parts, notes = next(elsewhere(node, node.device, lowered.reason)) if isinstance(lowered, Refusal) else lowered
        nodes += parts
        fallbacks += notes
    return replace(graph, nodes=tuple(nodes)), tuple(fallbacks)


def _reading(node: Node, moved: Mapping[View, View]) -> Node:
    inputs = tuple(map(moved.get, node.inputs, node.inputs))
    return node if inputs == node.inputs else replace(node, inputs=inputs)


def pack_constants(graph: Graph) -> Graph:
    """Point each node at its constants in the layout that its kernel reads."""
    in_layout: dict[tuple[Storage, str], Storage] = {}

    def packed(node: Node, index: int, view: View) -> View:
        storage = view.storage
        if storage.role is not Role.CONSTANT or node.device is None:
            return view
        if not view.whole_constant and not isinstance(node.op, Contract):
            return view
        layout = node.device.layout(node, index)
        if layout == storage.layout:
            return view
        if (storage, layout) not in in_layout:
            in_layout[storage, layout] = replace(storage, layout=layout)
        return view._replace(storage=in_layout[storage, layout])

    def repointed(node: Node) -> Node:
        if isinstance(node.op, Loop):
            return node
        inputs = tuple(packed(node, index, view) for index, view in enumerate(node.inputs))
        if inputs == node.inputs:
            return node
        moved = dict(zip(node.inputs, inputs, strict=True))
        body = tuple(_reading(part, moved) for part in node.body)
        return replace(node, inputs=inputs, body=body)

    return replace(graph, nodes=tuple(map(repointed, graph.nodes)))
