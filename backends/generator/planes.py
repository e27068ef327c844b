"""Quantised weights, repacked so that adjacent threads read adjacent, aligned words.

A row is cut into units of 32 weights, and holds one plane after another, each with one item per unit:

- codes, in planes of 4, 2 or 1 bits, lowest bits first. An item of a plane of w bits is w words. Quad q, the weights
  4q to 4q + 3, has a byte each in word q % w, at bit w * (q // w). Codes of 8 bits are signed, in two 16-byte planes.
- factors, for formats whose blocks have several scales: an int8 for each scale of the unit, then for each minimum.
- bases, with an item per block: the 16-bit float that multiplies the scales, then that of the minima.

Nothing is rounded. All of it is derived from `core.formats`.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from crosstie.backends import (
    FORMATS,
    Buffer,
    Constant,
    Device,
    Format,
    Node,
    Op,
    Partition,
    Refusal,
    Region,
    Storage,
    View,
    ceil_div,
    round_up,
)
from crosstie.backends.dtypes import DType, u8
from crosstie.backends.expr import Expr
from crosstie.backends.generator.builder import Builder, Launch, Variant, generic
from crosstie.backends.generator.cuts import items_per_group
from crosstie.backends.generator.dialects import Target
from crosstie.backends.ops import Embed

PLANES = "planes"
UNIT = 32
_STAGED_BYTES = 32 << 20
_LOADS = {1: ("uint", "u8"), 2: ("uint", "u16"), 4: ("uint", "u32"), 8: ("uint2", "u32x2"), 16: ("uint4", "u32x4")}


class Plane(NamedTuple):
    name: str
    size: int
    """Bytes per item."""
    start: int
    units: int
    """Units per item."""


class Scaling(NamedTuple):
    """A scale or a minimum, as a 16-bit float that the block shares, times an optional small integer."""

    base: Expr
    factor: Expr | None
    kind: str

    @staticmethod
    def of(expr: Expr) -> "Scaling":
        base, factor = (expr.args[0], expr.args[1].args[0]) if expr.op == "mul" else (expr, None)
        return Scaling(base, factor, "bfloat" if base.op == "f32_from_bits" else "half")


@dataclass(frozen=True)
class Planes:
    """The layout of rows of `depth` weights, and source text that reads it."""

    dtype: DType
    depth: int

    @property
    def format(self) -> Format:
        return FORMATS[self.dtype]

    @property
    def zero(self) -> int:
        """What to subtract from each signed byte of a quad."""
        return 0 if self.format.bits == 8 else self.format.zero

    @property
    def signed(self) -> bool:
        """Whether the bytes of a quad can be negative."""
        return self.format.bits == 8 or self.format.table is not None

    @property
    def groups(self) -> int:
        """Scales per unit."""
        return UNIT // self.format.group

    @cached_property
    def widths(self) -> tuple[int, ...]:
        return tuple(width for width in (8, 4, 2, 1) if self.format.bits & width)

    @cached_property
    def scalings(self) -> tuple[Scaling, ...]:
        return tuple(Scaling.of(expr) for expr in (self.format.scale, self.format.minimum) if expr is not None)

    @cached_property
    def planes(self) -> tuple[Plane, ...]:
        sizes = {"first": 16, "second": 16} if self.widths == (8,) else {f"bits{w}": 4 * w for w in self.widths}
        if self.scalings[0].factor is not None:
            sizes["factors"] = self.groups * len(self.scalings)
        sizes["bases"] = 2 * len(self.scalings)
        planes, start = [], 0
        for name, size in sizes.items():
            planes.append(Plane(name, size, start, self.dtype.block // UNIT if name == "bases" else 1))
            start += round_up(self.depth // UNIT // planes[-1].units * size, 16)
        return tuple(planes)

    @cached_property
    def pitch(self) -> int:
        """Bytes per row, a multiple of 32."""
        last = self.planes[-1]
        return round_up(last.start + self.depth // UNIT // last.units * last.size, 32)

    def view(self, weights: View) -> View:
        """A repacked constant, as the bytes that a kernel takes as its argument."""
        return View.dense(weights.storage, (math.prod(weights.shape[:-1]), self.pitch), u8)

    def index(self, k: Builder, plane: Plane, row: str, unit: str) -> str:
        pitch, start = (k.fixed(size // plane.size) for size in (self.pitch, plane.start))
        return f"({row}) * {pitch} + {start} + ({unit}){f' / {plane.units}' * (plane.units > 1)}"

    def load(
        self, k: Builder, name: str, argument: str, row: str, unit: str, once: bool = False, again: bool = False
    ) -> str:
        """Statements that read a unit into variables whose names start with `name`. The methods below use them.

        They declare the variables, unless they read into them `again`.
        """
        lines = []
        for plane in self.planes:
            kind, access = _LOADS[plane.size]
            macro = "LOAD_ONCE" if once and plane.size == 16 else "LOAD"
            variable = f"{name}_{plane.name}" if again else f"{kind} {name}_{plane.name}"
            lines.append(f"{variable} = {macro}_{access}({argument}, {self.index(k, plane, row, unit)});")
        return "\n".join(lines)

    def quad(self, name: str, q: int) -> str:
        """A uint of four signed bytes: the levels, plus `zero`, of weights 4q to 4q + 3."""
        if self.widths == (8,):
            return f"{name}_{'first' if q < 4 else 'second'}.{'xyzw'[q % 4]}"
        fields, place = [], 0
        for width in self.widths:
            word = f"{name}_bits{width}" + (f".{'xyzw'[q % width]}" if width > 1 else "")
            shift, mask = width * (q // width) - place, ((1 << width) - 1 << place) * 0x01010101
            fields.append(f"(({word} {'>>' if shift >= 0 else '<<'} {abs(shift)}) & {mask:#x}u)")
            place += width
        codes = f"({' | '.join(fields)})"
        if self.format.table is None:
            return codes
        words = np.array(self.format.table, np.int8).view("<u4")
        return f"look_up({codes}, {', '.join(f'{word:#x}u' for word in words)})"

    def scale(self, name: str, group: int, which: int = 0) -> str:
        scaling = self.scalings[which]
        base = f"{scaling.kind}_{'high' if which else 'low'}({name}_bases)"
        if scaling.factor is None:
            return base
        return f"MUL({base}, F32(signed_byte({name}_factors, {which * self.groups + group})))"

    def minimum(self, name: str, group: int) -> str | None:
        return self.scale(name, group, 1) if self.scalings[1:] else None

    def weight(self, name: str, j: int) -> str:
        """Weight j of the unit, as a float."""
        group = j // self.format.group
        level = f"F32(signed_byte({self.quad(name, j // 4)}, {j % 4}) - {self.zero})"
        minimum = self.minimum(name, group)
        return f"(MUL({self.scale(name, group)}, {level}){f' - {minimum}' if minimum else ''})"


@dataclass(frozen=True)
class Repack(Op):
    """(quantised weights[rows, k]) -> u8 [rows, pitch]."""

    name = "repack"


def repack(target: Target, weights: View, packed: View) -> Launch:
    k, planes = Builder(target), Planes(weights.dtype, weights.shape[1])
    k.read("raw", weights)
    k.write("packed", packed)
    count, batch = weights.size // UNIT, items_per_group(k, 1, UNIT)
    return k.launch("repack", ceil_div(count, batch), planes=planes, count=count, batch=batch, accesses=_LOADS)


def prepare(device: Device, constant: Constant) -> Buffer:
    """Upload a constant a piece at a time, and repack it on the device."""
    raw, pitch = constant.bytes(), Planes(constant.dtype, constant.shape[-1]).pitch
    raw = raw.reshape(-1, raw.shape[-1])
    step = min(max(_STAGED_BYTES // raw.shape[1], 1), len(raw))
    packed, staging = device.allocate(len(raw) * pitch), device.allocate(step * raw.shape[1])
    for first in range(0, len(raw), step):
        piece = raw[first : first + step]
        source = View.dense(Storage(piece.size), (len(piece), constant.shape[-1]), constant.dtype)
        result = View.temporary((len(piece), pitch), u8)
        regions = {
            source.storage: Region(staging, 0, piece.size),
            result.storage: Region(packed, first * pitch, result.nbytes),
        }
        device.upload(piece.reshape(-1), regions[source.storage])
        node = Node(Repack(), (source,), (result,), device=device, kernel="generic")
        device.compile(Partition((node,), regions, frozenset({source.storage}), frozenset({result.storage}))).launch()
    return packed


def repackable(view: View) -> bool:
    return view.dtype.quantised and view.whole_constant and view.size > 0


def _refuse_embed(node: Node, target: Target) -> Refusal | None:
    return None if repackable(node.inputs[0]) else Refusal("the table is not a whole quantised constant")


def _embed(node: Node, target: Target) -> list[Launch]:
    (table, ids, y), k = node.views, Builder(target, 64)
    planes = Planes(table.dtype, table.shape[1])
    k.read("table", planes.view(table))
    k.read("ids", ids)
    k.write("y", y)
    return [k.launch("unpack", ceil_div(y.size // UNIT, k.threads), planes=planes)]


VARIANTS = [
    Variant("planes", Embed, _refuse_embed, _embed, planes=True),
    generic(Repack, lambda node, target: [repack(target, *node.views)]),
]
