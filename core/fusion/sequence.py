"""The rule that only sequence models need."""

from dataclasses import replace

from crosstie.core import arrays as fn
from crosstie.core.arrays import scatter
from crosstie.core.contract.capabilities import Refusal
from crosstie.core.contract.rules import Proposal, Replace, Surroundings, rule
from crosstie.core.fusion.formulas import example
from crosstie.core.graph import Node
from crosstie.core.graph.dtypes import f32
from crosstie.core.ops import Scatter
from crosstie.core.ops.sequence.recurrent import Recurrent, causal_conv, gated_delta
from crosstie.core.tracing.constants import constant
from crosstie.core.tracing.tensor import Tensor


def _verify_step(x: Tensor, taps: Tensor, gates: Tensor, windows: Tensor, states: Tensor) -> Tensor:
    indices = slots, _, _ = constant([2, 0]), constant([1, -1]), constant([4, 3])
    mixed, recent = causal_conv(x, taps, windows, *indices, snapshots=4)
    scatter(windows, slots, recent)
    q, k, v = (fn.tanh(part) / 4 for part in fn.moveaxis(mixed.reshape(2, 4, 3, 2, 32), 2, 0))
    y, latest = gated_delta(q, k, v, -abs(gates[..., None]), fn.sigmoid(gates), states, *indices, snapshots=4)
    scatter(states, slots, latest)
    return y


@rule(Scatter, example=example(_verify_step, (2, 4, 192), (192, 4), (2, 4, 2), (3, 4, 3, 192), (3, 4, 2, 32, 32)))
def snapshots_into_cache(node: Node, graph: Surroundings) -> Proposal:
    (snapshots, ids), (cache,) = node.inputs, node.outputs
    step = graph.producer(snapshots)
    if not step or not isinstance(step.op, Recurrent) or snapshots.storage is not step.outputs[1].storage:
        return None
    slots = step.inputs[-3]
    if not snapshots.whole or snapshots.shape != step.outputs[1].shape or cache.dtype is not f32:
        return Refusal("the kernel stores all of its snapshots, in order, as f32")
    if (ids.storage, ids.span, ids.contiguous) != (slots.storage, slots.span, True) or not slots.contiguous:
        return Refusal("the snapshots go to other slots than the sequences' own")
    if not cache._replace(shape=cache.shape[2:], strides=cache.strides[2:]).contiguous:
        return Refusal("the kernel stores each state as one block")
    return Replace([step, node], [Node(replace(step.op, store=True), step.inputs, (step.outputs[0], cache))])
