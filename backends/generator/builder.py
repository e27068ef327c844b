"""Turns a template and the views that it works on into a launch.

A template is a jinja2 body in the subset of C that the dialects share (see `preludes/common.h`), run by each THREAD of
each GROUP. Beside the prelude it has `GET(x, i)` and `SET(x, i, value)`, which convert from and to the argument's
element type, and lines such as `shared float tile[64];`. It must not `return`.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from crosstie.backends import Node, Op, Refusal, Shape, Storage, View, cache, dense_nbytes, merge_axes, round_up
from crosstie.backends.dtypes import BASIC_TYPES, DType, u8, u16
from crosstie.backends.generator.dialects import FOLDER, Pointer, Signature, Target
from crosstie.backends.generator.expressions import literal, render
from crosstie.backends.ops import Matmul

if TYPE_CHECKING:
    from pathlib import Path

    import jinja2

SCRATCH = Storage(0, name="scratch")
"""Stands for memory that lasts from one launch of a node to its next."""
NARROW_LIMIT = 2**31 - 2**20
"""Indices below this fit an int, with room for the threads that run past an end."""

_SHARED = re.compile(r"^[ \t]*shared (.*;)[ \t]*\n", re.MULTILINE)
_ACCESS = re.compile(r"\b(GET|SET)\((\w+),")
_COLLECTIVE = re.compile(r"\b(lanes|group)_(sum|max|fold)\(")
_NAME = "KERNEL_NAME"
_AS_INT = {u8: "byte", u16: "short"}
"""`LOAD_u8` and `LOAD_u16` give raw bits, but these types compute as int."""


@dataclass(frozen=True)
class Kernel:
    name: str
    """It differs whenever the source does."""
    source: str
    threads: int
    wide: bool
    """Whether its parameters have 64 bits."""


class Argument(NamedTuple):
    name: str
    view: View
    written: bool


class Launch(NamedTuple):
    kernel: Kernel
    arguments: tuple[Argument, ...]
    parameters: tuple[int, ...]
    groups: int
    grid: tuple[int, int, int]
    scratch_bytes: int = 0
    """What all the launches of its node need. The generator fills it in."""


def accept(node: Node, target: Target) -> None:
    return None


class Variant(NamedTuple):
    """One way to run an op."""

    name: str
    op: type[Op] | tuple[type[Op], ...]
    refuse: Callable[[Node, Target], Refusal | None]
    build: Callable[[Node, Target], Sequence[Launch]]
    planes: bool = False
    """It reads each quantised constant in the layout of `planes.py`."""
    every_type: bool = False
    """It takes every element type of the dialect, and not only the basic ones."""


def generic(
    op: type[Op] | tuple[type[Op], ...], build: Callable[[Node, Target], Sequence[Launch]], *, every_type: bool = False
) -> Variant:
    """The variant that takes every node of an op."""
    return Variant("generic", op, accept, build, every_type=every_type)


def refuse_optional_types(node: Node) -> Refusal | None:
    """For a kernel that was written for the basic types, and would misread or narrow another."""
    for view in node.views:
        if not view.dtype.quantised and view.dtype not in BASIC_TYPES:
            return Refusal(f"its kernel for {node.op.name} does not take {view.dtype}")
    if isinstance(node.op, Matmul) and node.outputs[0].dtype.integer:
        return Refusal("its kernel for matmul does not take integers")
    return None


def element_name(dtype: DType) -> str:
    """What follows `LOAD_` and `STORE_` in the macros that convert from and to an element type."""
    return _AS_INT.get(dtype, dtype.name)


def aligned(view: View, nbytes: int = 16) -> bool:
    """Whether each row is contiguous and starts on a multiple of `nbytes`."""
    steps = [stride for length, stride in zip(view.shape[:-1], view.strides, strict=False) if length > 1]
    return view.rows_contiguous and all(step % nbytes == 0 for step in (view.offset, *steps))


def reach(view: View) -> int:
    """A bound on any index into the view, and on the number of its elements."""
    low, high = view.span
    return max((high - low) // view.raw.dtype.itemsize, view.size)


class Scratch:
    """Hands out views that pass values between the launches of one node."""

    def __init__(self) -> None:
        self._used = 0

    def take(self, shape: Shape, dtype: DType) -> View:
        view = View.dense(SCRATCH, shape, dtype)._replace(offset=self._used)
        self._used += round_up(dense_nbytes(shape, dtype), 256)
        return view


@functools.cache
def _templates(folder: Path) -> jinja2.Environment:
    import jinja2

    class OnDisk(jinja2.BytecodeCache):
        """Compiling a template takes longer than all else that a warm start does with it."""

        def load_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
            bucket.bytecode_from_string(cache.lookup("templates", jinja2.__version__ + bucket.key) or b"")

        def dump_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
            cache.store("templates", jinja2.__version__ + bucket.key, bucket.bytecode_to_string())

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([folder, FOLDER / "templates"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        bytecode_cache=OnDisk(),
    )
    environment.globals.update(literal=literal, render=render)
    return environment


@functools.lru_cache(maxsize=4096)
def _kernel(stem: str, source: str, threads: int, wide: bool) -> Kernel:
    name = f"{stem}_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    return Kernel(name, source.replace(_NAME, name), threads, wide)


class Builder:
    """Collects the arguments and parameters of one launch."""

    def __init__(self, target: Target, threads: int | None = None) -> None:
        self.target = target
        self.threads = min(threads or target.threads, target.threads) if target.dialect.grouped else 1
        self._arguments: list[Argument] = []
        self._parameters: list[int] = []

    def read(self, name: str, view: View) -> View:
        self._arguments.append(Argument(name, view, False))
        return view

    def write(self, name: str, view: View) -> View:
        """An argument that the kernel writes, and may read."""
        self._arguments.append(Argument(name, view, True))
        return view

    def number(self, value: int) -> str:
        """A parameter. It is given at launch, so kernels that differ only in parameters are compiled once."""
        self._parameters.append(value)
        return f"p{len(self._parameters) - 1}"

    def fixed(self, value: int) -> str:
        """A number that hardware runs faster for knowing. Software drivers compile slowly, and get a parameter."""
        return self.number(value) if self.target.software else str(value)

    def step(self, value: int) -> str:
        """The stride of an innermost loop. A C compiler needs to see a 0, a 1 or a 2 there, to vectorise."""
        return str(value) if value in (0, 1, 2) and not self.target.dialect.grouped else self.number(value)

    def offsets(self, index: str, shape: Shape, **strides: Shape) -> str:
        """Statements that define, for each keyword, the offset of element number `index` of `shape`."""
        lengths, merged = merge_axes(shape, *strides.values())
        rank = 1 if len(lengths) <= 1 else max(len(lengths), 3)
        padding = rank - len(lengths)
        lengths = (1,) * padding + lengths
        rest = next(iter(strides)) + "_rest"
        lines = [f"index_t {rest}{rank - 1} = {index};"]
        for axis in range(rank - 1, 0, -1):
            length = self.number(lengths[axis])
            lines.append(
                f"index_t {rest}{axis - 1} = {rest}{axis} / {length}; {rest}{axis} -= {rest}{axis - 1} * {length};"
            )
        for name, steps in zip(strides, merged, strict=True):
            terms = [f"{rest}{axis} * {self.number(step)}" for axis, step in enumerate((0,) * padding + steps)]
            lines.append(f"index_t {name} = {' + '.join(terms)};")
        return "\n".join(lines)

    def launch(self, template: str, groups: int, folder: Path = FOLDER / "templates", **context: Any) -> Launch:
        """The template sees `context`, this builder as `k`, and each argument's view by its name."""
        views = {each.name: each.view for each in self._arguments}
        body = _templates(folder).get_template(f"{template}.kernel").render({**views, **context, "k": self})

        def typed(access: re.Match[str]) -> str:
            return (
                f"{'LOAD' if access[1] == 'GET' else 'STORE'}_{element_name(views[access[2]].raw.dtype)}({access[2]},"
            )

        shared = _SHARED.findall(body)
        if self.target.dialect.grouped and _COLLECTIVE.search(body):
            shared.append(f"uint exchange[{self.threads}];")
        wide = max(groups * self.threads, *map(reach, views.values()), *self._parameters) >= NARROW_LIMIT
        pointers = [Pointer(a.name, a.written, a.view.span[0] < a.view.offset) for a in self._arguments]
        pairs = itertools.combinations(self._arguments, 2)
        apart = not any((a.written or b.written) and a.view.overlaps(b.view) for a, b in pairs)
        parameters = [f"p{i}" for i in range(len(self._parameters))]
        signature = Signature(pointers, parameters, self.threads, shared, wide, apart)
        source = self.target.dialect.wrap(_NAME, signature, _ACCESS.sub(typed, _SHARED.sub("", body)))
        kernel = _kernel(template, source, self.threads, wide)
        return Launch(kernel, tuple(self._arguments), tuple(self._parameters), groups, self.target.dialect.grid(groups))
