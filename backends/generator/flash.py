"""`Attention` that stores no scores: a group keeps some queries, and passes over the keys once."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from crosstie.backends import Node, Refusal, ceil_div, round_up
from crosstie.backends.generator.builder import NARROW_LIMIT, Builder, Launch, Variant
from crosstie.backends.generator.dialects import FOLDER, Target
from crosstie.backends.generator.expressions import literal
from crosstie.backends.generator.matrices import TENSOR_CORES, MatrixUnit
from crosstie.backends.generator.sheets import Extent, axes_of, sheet
from crosstie.backends.ops import Attention

_FEWEST_QUERIES = 8
_LONG = 2048
"""So many keys need enough groups to occupy the device, since each group passes over them all."""
_MOST_SUMS = 128
"""That a thread keeps in registers."""
LOWEST = literal(float(np.finfo(np.float32).min))
"""The top score of a query that has seen nothing."""


class Blocking(NamedTuple):
    """In full precision: a group's queries, the keys of a step, and the threads that share 4 queries."""

    queries: int
    keys: int
    lanes: int
    speed: float = 1.0
    """When it fills the device, beside the fastest."""

    @property
    def threads(self) -> int:
        return self.queries // 4 * self.lanes

    def padded(self, size: int, value_size: int) -> tuple[int, int]:
        return round_up(size, 8), round_up(value_size, 4 * self.lanes)

    def sums(self, size: int, value_size: int) -> int:
        """With the keys or values that a thread holds on their way in."""
        return 4 * value_size // self.lanes + self.keys * max(size, value_size) // self.threads

    def shared_bytes(self, size: int, value_size: int) -> int:
        tiles = self.queries * (size + 4) + self.keys * (max(size, value_size) + 4) + self.keys * (self.queries + 4)
        return 4 * (tiles + self.threads)


class MatrixBlocking(NamedTuple):
    """On matrix hardware: a group's queries, the keys of a step, and the queries of each subgroup."""

    queries: int
    keys: int
    own_queries: int
    speed: float = 1.0
    unit: MatrixUnit = TENSOR_CORES

    def on(self, unit: MatrixUnit) -> "MatrixBlocking":
        """The same number of matrices, where they are not 16 by 16."""
        queries, keys, own = (each * unit.rows // 16 for each in self[:3])
        return self._replace(queries=queries, keys=keys, own_queries=own, unit=unit)

    @property
    def threads(self) -> int:
        return self.queries // self.own_queries * self.unit.lanes

    def padded(self, size: int, value_size: int) -> tuple[int, int]:
        return round_up(size, 16), round_up(value_size, 16)

    def sums(self, size: int, value_size: int) -> int:
        """With the queries."""
        return self.own_queries * (value_size + size // 2) // self.unit.lanes

    def shared_bytes(self, size: int, value_size: int) -> int:
        staged = max(self.keys * (size + value_size + 16), self.queries * (size + 8))
        return 2 * staged + 16 * self.queries // self.own_queries * self.unit.spare


FULL_PRECISION = [Blocking(64, 32, 8), Blocking(32, 64, 16, 0.8), Blocking(32, 32, 16, 0.65), Blocking(16, 16, 16, 0.3)]
ON_MATRICES = [MatrixBlocking(128, 64, 32), MatrixBlocking(64, 64, 16, 0.9), MatrixBlocking(32, 32, 16, 0.4)]


def _offered(unit: MatrixUnit | None) -> Sequence[Blocking | MatrixBlocking]:
    return [each.on(unit) for each in ON_MATRICES] if unit else FULL_PRECISION


def _groups(node: Node, blocking: Blocking | MatrixBlocking) -> int:
    batch, heads, tokens, _ = node.inputs[0].shape
    return batch * heads * ceil_div(tokens, blocking.queries)


def _choose(unit: MatrixUnit | None, node: Node, target: Target) -> Blocking | MatrixBlocking | None:
    """Large blocks read the keys least often, but few of them leave multiprocessors idle."""
    sizes = node.inputs[0].shape[3], node.inputs[2].shape[3]
    fitting = [
        each
        for each in _offered(unit)
        if each.threads <= target.threads
        and each.shared_bytes(*each.padded(*sizes)) <= target.shared_bytes
        and each.sums(*each.padded(*sizes)) <= _MOST_SUMS
    ]

    def cost(blocking: Blocking | MatrixBlocking) -> float:
        """One more round stands for the start and the end, when a group has no other to overlap with."""
        rounds = ceil_div(_groups(node, blocking), target.units) + 1
        return rounds * blocking.queries / blocking.speed

    return min(fitting, key=cost, default=None)


def _refuse(unit: MatrixUnit | None, node: Node, target: Target) -> Refusal | None:
    q, keys, values = node.inputs[:3]
    if unit and not (q.dtype is keys.dtype is values.dtype and q.dtype in unit.dtypes):
        return Refusal(f"its matrices need q, k and v all in {' or all in '.join(map(str, unit.dtypes))}")
    if unit and not unit.square:
        return Refusal("it needs square matrices")
    if node.invariant:
        return Refusal("its rows must keep the bits that they would have alone")
    if q.shape[2] < _FEWEST_QUERIES or not all(view.size for view in node.views):
        return Refusal(f"it is empty, or has fewer than {_FEWEST_QUERIES} queries")
    blocking = None if target.software else _choose(unit, node, target)
    if blocking is None:
        return Refusal("it needs a GPU whose groups can hold heads of this size")
    if keys.shape[2] > _LONG and 8 * _groups(node, blocking) < target.units:
        return Refusal("so few queries over so many keys would leave most of the device idle")
    if max(q.shape[2] + keys.shape[2], _groups(node, blocking)) >= NARROW_LIMIT:
        return Refusal("its tokens cannot be counted in 32 bits")
    return None


def _flash(unit: MatrixUnit | None, node: Node, target: Target) -> list[Launch]:
    blocking = _choose(unit, node, target)
    assert isinstance(node.op, Attention) and blocking
    k = Builder(target, blocking.threads)
    views = {name: k.read(name, view) for name, view in zip(("q", "keys", "values", "mask"), node.inputs, strict=False)}
    views["y"] = k.write("y", node.outputs[0])
    (batch, heads, tokens, size), (_, key_heads, length, value_size) = views["q"].shape, views["values"].shape
    sharing, (padded, value_padded) = heads // key_heads, blocking.padded(size, value_size)

    queries, keys = (tokens, "tokens", blocking.queries), (length, "key_count", blocking.keys)
    head, value_head = (size, str(size), padded), (value_size, str(value_size), value_padded)
    sides = {
        "q": (queries, head),
        "keys": (keys, head),
        "values": (keys, value_head),
        "mask": (queries, keys),
        "y": (queries, value_head),
    }
    sheets = {}
    for name, view in views.items():
        of_batch, of_head, *own = view.element_strides
        of_heads = (of_head, 0) if name in ("keys", "values") else (of_head * sharing, of_head)
        leading = axes_of((batch, key_heads, sharing), **{name: (of_batch, *of_heads)})
        rows, columns = (
            Extent(axes_of((n,), **{name: (stride,)}), variable, tile)
            for (n, variable, tile), stride in zip(sides[name], own, strict=True)
        )
        run = 1 if name == "mask" else 8 if unit and name != "y" else 4
        sheets[name] = sheet(k, name, view, run, leading, rows, columns)
    template, folder = ("matrix_flash", unit.folder) if unit else ("flash", FOLDER / "templates")
    launch = k.launch(
        template,
        _groups(node, blocking),
        folder,
        t=blocking,
        unit=unit,
        kind=views["q"].dtype,
        of=SimpleNamespace(**sheets),
        tokens=tokens,
        length=length,
        scale=node.op.scale,
        causal=node.op.causal,
        lowest=LOWEST,
    )
    return [launch]


def on_matrices(unit: MatrixUnit) -> Variant:
    return Variant("matrix_flash", Attention, partial(_refuse, unit), partial(_flash, unit))


VARIANTS = [Variant("flash", Attention, partial(_refuse, None), partial(_flash, None))]
