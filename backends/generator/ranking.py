"""Top-k, in rounds that each leave fewer or longer sorted runs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from crosstie.backends import Node, Refusal, View, ceil_div, power_of_two
from crosstie.backends.dtypes import i32
from crosstie.backends.generator.builder import Builder, Launch, Scratch, Variant, generic
from crosstie.backends.generator.cuts import items_per_group
from crosstie.backends.generator.dialects import Target
from crosstie.backends.ops import TopK

_MOST_SELECTED = 256
_NETWORK = 1024
_FAN = 8


class _Rounds:
    """Passes the entries that survive each round to the next, and has the last round write the node's outputs."""

    def __init__(self, node: Node) -> None:
        self.node, self.launches = node, list[Launch]()
        self.rows, self.count = math.prod(node.inputs[0].shape[:-1]), node.inputs[0].shape[-1]
        self.finished = False
        self._scratch, self._held = Scratch(), list[View]()

    def add(self, k: Builder, span: int, wanted: int, launch: Callable[..., Launch]) -> None:
        """A round that keeps `wanted` of each `span` entries."""
        kept = self.count // span * wanted + min(self.count % span, wanted)
        context: dict[str, Any] = {"entries": None, "values": None, "indices": None}
        k.read("x", self.node.inputs[0])
        if self.launches:
            context["entries"] = k.read("entries", self._held[(len(self.launches) - 1) % 2])
        self.finished = self.count <= span
        if self.finished:
            context |= {
                name: k.write(name, v) for name, v in zip(("values", "indices"), self.node.outputs, strict=True)
            }
        else:
            if len(self._held) < 2:
                self._held.append(self._scratch.take((self.rows, kept, 2), i32))
            k.write("survivors", self._held[len(self.launches) % 2])
        self.launches.append(launch(count=self.count, kept=kept, wanted=wanted, **context))
        self.count = kept


def _merge(node: Node, target: Target) -> list[Launch]:
    assert isinstance(node.op, TopK)
    rounds, run = _Rounds(node), 1
    while not rounds.finished:
        k, wanted = Builder(target), min(run * _FAN, node.op.k)
        batch = items_per_group(k, 1, 8 * _FAN)
        groups = ceil_div(rounds.rows * rounds.count, batch)
        context: dict[str, Any] = {"rows": rounds.rows, "run": run, "fan": _FAN, "batch": batch}
        rounds.add(k, run * _FAN, wanted, partial(k.launch, "top_k_merge", groups, **context))
        run = wanted
    return rounds.launches


def _select(node: Node, target: Target) -> list[Launch]:
    assert isinstance(node.op, TopK)
    rounds, wanted = _Rounds(node), node.op.k
    while not rounds.finished:
        if not target.dialect.grouped:
            span, room = 1 << 15, _MOST_SELECTED
        elif wanted == 1:
            span, room = 2048, 0
        else:
            span, room = min(power_of_two(rounds.count), _NETWORK), _NETWORK
        k, parts = Builder(target), ceil_div(rounds.count, span)
        context: dict[str, Any] = {"parts": parts, "span": span, "room": room, "run": power_of_two(wanted)}
        rounds.add(k, span, wanted, partial(k.launch, "top_k_select", rounds.rows * parts, **context))
    return rounds.launches


def _refuse_select(node: Node, target: Target) -> Refusal | None:
    assert isinstance(node.op, TopK)
    return None if node.op.k <= _MOST_SELECTED else Refusal(f"it selects at most {_MOST_SELECTED}")


VARIANTS = [Variant("select", TopK, _refuse_select, _select), generic(TopK, _merge)]
