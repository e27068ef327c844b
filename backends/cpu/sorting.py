"""Steps for kernels/sort.c."""

import numpy as np

from crosstie.backends import Node, to_stored
from crosstie.backends.cpu.compiler import tuned
from crosstie.backends.cpu.steps import Binding, Field, Shared, Step
from crosstie.backends.cpu.variant import Variant
from crosstie.backends.ops import Sort

_BYTES_PER_CELL = 32
_LONG_ROW = 2**18
"""Longer rows take turns in one room, since the threads' own memory is never given back."""


def _sort(node: Node, binding: Binding) -> list[Step]:
    x, order = node.views
    (rows, length), dtype = x.shape, x.dtype
    infinity = int(to_stored(np.array([np.inf]), dtype).view(f"u{dtype.itemsize}")[0]) if dtype.floating else 0
    room, in_turn = _BYTES_PER_CELL * length, length > _LONG_ROW
    arguments: list[Field] = [binding.array(x), binding.array(order), Shared(room) if in_turn else 0]
    parameters = [dtype.itemsize, dtype.kind == "int", infinity, rows if in_turn else 1]
    items, scratch = (1, 0) if in_turn else (rows, room)
    return [Step(tuned("sort.c", "sort"), arguments, parameters, items, 20 * x.size, scratch)]


VARIANTS = (Variant("radix", Sort, _sort, every_type=True),)
