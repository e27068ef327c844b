"""Steps for kernels/recurrent.c."""

from crosstie.backends import Node
from crosstie.backends.cpu.compiler import tuned
from crosstie.backends.cpu.steps import Binding, Step
from crosstie.backends.cpu.variant import Variant
from crosstie.backends.generator import ceil_div, round_up
from crosstie.backends.ops import CausalConv, GatedDelta

CHANNELS, ROWS = 256, 32


def _causal_conv(node: Node, binding: Binding) -> list[Step]:
    assert isinstance(node.op, CausalConv)
    x, (channels, width) = node.inputs[0], node.inputs[1].shape
    kernel, arguments = tuned("recurrent.c", "causal_conv"), [*map(binding.array, node.views)]
    scratch = 4 * (2 * width + 1) * CHANNELS
    return [Step(kernel, arguments, [node.op.store], ceil_div(channels, CHANNELS), 2 * width * x.size, scratch)]


def _gated_delta(node: Node, binding: Binding) -> list[Step]:
    assert isinstance(node.op, GatedDelta)
    v, key_size = node.inputs[2], node.inputs[0].shape[3]
    kernel, arguments = tuned("recurrent.c", "gated_delta"), [*map(binding.array, node.views)]
    items = v.shape[2] * ceil_div(v.shape[3], ROWS)
    scratch = 4 * ((ROWS + 3) * round_up(key_size, binding.lanes) + ROWS)
    return [Step(kernel, arguments, [node.op.store, node.op.grouped], items, 2 * v.size * key_size, scratch)]


VARIANTS = (Variant("vector", CausalConv, _causal_conv), Variant("vector", GatedDelta, _gated_delta))
