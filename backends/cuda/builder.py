"""Puts a tuned kernel's source together: constants, a struct of typed views, generated functions, then its file."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from crosstie.backends import Node, Op, Refusal, Storage, View, ceil_div
from crosstie.backends.dtypes import bf16, boolean, f16, f32, i8, i32, u8
from crosstie.backends.expr import Expr
from crosstie.backends.generator import TYPES, literal, render

MAX_GRID_Y = 65535
_RESERVED_SHARED_BYTES = 1024
_MOST_SPREAD = 8
_ELEMENTS = {f32: "float", f16: "Half", bf16: "u16", i32: "int", u8: "u8", i8: "signed char", boolean: "u8"}


@dataclass(frozen=True)
class Chip:
    capability: int
    """The compute capability, times ten."""
    multiprocessors: int
    shared_bytes: int
    """Of a multiprocessor."""

    @property
    def architecture(self) -> str:
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"

    @property
    def overlaps_launches(self) -> bool:
        return self.capability >= 90

    def block_shared_bytes(self, resident: int = 1) -> int:
        """What each block may have, when so many are to share a multiprocessor."""
        return self.shared_bytes // resident - _RESERVED_SHARED_BYTES * (self.capability >= 80)

    def spreading_bytes(self, blocks: int) -> int:
        """Shared memory to ask for, or small blocks that start early all crowd onto the first free multiprocessors."""
        resident = max(ceil_div(blocks, 2 * self.multiprocessors), 2)
        return self.block_shared_bytes(resident) if self.overlaps_launches and resident <= _MOST_SPREAD else 0


@dataclass(frozen=True)
class Setting:
    """All that a kernel depends on, besides its node."""

    chip: Chip
    prelude: str
    narrowed: Mapping[Storage, int] = field(default_factory=dict)
    """f32 temporaries that only products read, and that are kept in their form: the `RUN` of each one's shuffle."""
    grouped: Collection[Node] = ()
    """Products of experts that find their rows sorted by an earlier one."""


class Scratch(NamedTuple):
    """Memory that all kernels of an executable share by name. "arrivals" starts as zeros, and is left so."""

    name: str
    nbytes: int


class Launch(NamedTuple):
    name: str
    source: str
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    arguments: tuple[View | Scratch, ...]
    early: tuple[View, ...]
    """What it reads before it waits for the kernel before it."""


class Variant(NamedTuple):
    name: str
    op: type[Op] | tuple[type[Op], ...]
    refuse: Callable[[Node, Chip], Refusal | None]
    build: Callable[[Node, Setting], Sequence[Launch]]
    every_type: bool = False
    """Whether `refuse` alone decides which optional types it takes."""


def loaded(view: View, element: str) -> str:
    """An element of a view, as its compute type."""
    return f"bfloat_low({element})" if view.dtype is bf16 else f"({TYPES[view.dtype.compute]}){element}"


class Builder:
    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self._defines: list[str] = []
        self._members: list[str] = []
        self._functions: list[str] = []
        self._arguments: list[View | Scratch] = []
        self._early: list[View] = []

    def define(self, **values: float | str) -> None:
        for name, value in values.items():
            text = literal(value) if isinstance(value, float) else int(value) if isinstance(value, bool) else value
            self._defines.append(f"#define {name} {text}")

    def code(self, text: str) -> None:
        self._functions.append(text)

    def pointer(self, name: str, element: str, target: View | Scratch, *, early: bool = False) -> None:
        self._member(f"{element}* {name}", target, early)

    def pointers(self, name: str, targets: Sequence[View], *, early: bool = False) -> None:
        self._members.append(f"char* {name}[{len(targets)}]")
        self._arguments += targets
        self._early += targets if early else ()

    def views(self, *, early: bool = False, **views: View) -> None:
        for name, view in views.items():
            if run := self.setting.narrowed.get(view.storage):
                view = view._replace(offset=view.offset // 2)
            strides = (stride * (length > 1) for length, stride in zip(view.shape, view.element_strides, strict=True))
            kind = f"Shuffled<{run}" if run else f"View<{_ELEMENTS[view.dtype]}"
            self._member(f"{kind}, {', '.join(map(str, strides))}> {name}", view, early)

    def _member(self, declaration: str, target: View | Scratch, early: bool) -> None:
        self._members.append(declaration)
        self._arguments.append(target)
        if early and isinstance(target, View):
            self._early.append(target)

    def epilogue(self, result: Expr, operands: Sequence[View], out: View) -> None:
        """Define `operands_of` and `finish`, which take an element's indices and store `result` of its value."""
        self.views(early=False, out=out, **{f"operand{i}": view for i, view in enumerate(operands)})
        indices = ", ".join(f"i{axis}" for axis in range(len(out.shape)))
        head = f"const Arguments& a, {indices.replace('i', 'int i')}"
        loads = ", ".join(loaded(view, f"a.operand{i}({indices})") for i, view in enumerate(operands))
        statements, value = render(result, ["value", *(f"operands.o{i}" for i in range(len(operands)))])
        self.operand_struct(operands)
        self.code(f"DEVICE Operands operands_of({head}) {{ return Operands{{{loads}}}; }}")
        self.code(f"DEVICE void finish({head}, float value, const Operands& operands) {{")
        self.code(f"{statements}\na.out({indices}) = {value};\n}}")

    def operand_struct(self, operands: Sequence[View]) -> None:
        members = " ".join(f"{TYPES[view.dtype.compute]} o{i};" for i, view in enumerate(operands))
        self.code(f"struct Operands {{ {members} }};")

    def launch(self, name: str, grid: Sequence[int], threads: int, shared_bytes: int = 0) -> Launch:
        """`name` is both the kernel and its file."""
        parts = [
            self.setting.prelude,
            '#include "tiles.cuh"',
            *self._defines,
            f"#define SHARED_BYTES {shared_bytes}",
            f"struct Arguments {{ {'; '.join(self._members)}; }};",
            *self._functions,
            f'#include "{name}.cu"\n',
        ]
        x, y, z = (*grid, 1, 1)[:3]
        arguments, early = tuple(self._arguments), tuple(self._early)
        return Launch(name, "\n".join(parts), (x, y, z), threads, shared_bytes, arguments, early)
