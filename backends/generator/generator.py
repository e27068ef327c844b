"""What a backend calls: the kernels that a node can have, their launches, and where their arguments lie."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from crosstie.backends import (
    FASTEST_COPY,
    PLAIN,
    Buffer,
    Constant,
    Device,
    Node,
    Partition,
    Refusal,
    Rule,
    Storage,
    View,
    cache,
    formulas_in,
)
from crosstie.backends.dtypes import f64
from crosstie.backends.generator import (
    accumulation,
    attention,
    attention_step,
    byte_products,
    contraction,
    copies,
    elementwise,
    flash,
    matrix_prompt,
    matvec,
    packed_maps,
    packed_rows,
    planes,
    products,
    ranking,
    recurrent,
    reductions,
    rope,
    rows,
    shallow,
    tiles,
)
from crosstie.backends.generator.builder import (
    NARROW_LIMIT,
    SCRATCH,
    Argument,
    Kernel,
    Launch,
    Variant,
    reach,
    refuse_optional_types,
)
from crosstie.backends.generator.dialects import Target
from crosstie.backends.generator.expressions import LIBRARY_FUNCTIONS
from crosstie.backends.generator.matrices import TENSOR_CORES, MatrixUnit

GENERIC = (
    *copies.VARIANTS,
    *elementwise.VARIANTS,
    *rows.VARIANTS,
    *reductions.VARIANTS,
    *ranking.VARIANTS,
    *products.VARIANTS,
    *accumulation.VARIANTS,
)
TUNED = (
    *tiles.VARIANTS,
    *contraction.VARIANTS,
    *byte_products.VARIANTS,
    *shallow.VARIANTS,
    *flash.VARIANTS,
    *matvec.VARIANTS,
    *planes.VARIANTS,
    *attention.VARIANTS,
    *attention_step.VARIANTS,
    *rope.VARIANTS,
    *recurrent.VARIANTS,
)
PACKED = (*packed_maps.VARIANTS, *packed_rows.VARIANTS)
TUNED_RULES: tuple[Rule, ...] = (*rope.RULES, *attention_step.RULES)
MAX_BUILT = 512
_MOST_SCRATCH_PER_ELEMENT = 512
"""In bytes, for each element of a node's first input or of an output. Split attention takes the most."""


def matrix_variants(unit: MatrixUnit) -> list[Variant]:
    """The products and the attention of 16-bit floats, for a device that has matrix hardware."""
    return [contraction.on_matrices(unit), flash.on_matrices(unit), matrix_prompt.on_matrices(unit)]


class Bound(NamedTuple):
    """An argument in memory. Its first element is at `offset`, and it touches the bytes from `low` up to `high`."""

    buffer: Buffer
    offset: int
    low: int
    high: int
    written: bool


class Generator:
    """Writes the kernels of one device.

    `variants` are the device's own, tried first. With `planes`, quantised constants are repacked for the tuned
    products. With `driver_copies`, the device runs a Copy whose kernel is "driver" itself (see `pitched`).
    """

    def __init__(
        self,
        device: Device,
        target: Target,
        *,
        planes: bool = True,
        variants: Sequence[Variant] = (),
        driver_copies: bool = False,
    ) -> None:
        self.device, self.target, self._driver_copies = device, target, driver_copies
        tuned = [each for each in (*TUNED, *PACKED) if target.dialect.grouped and (planes or not each.planes)]
        on_tensor_cores = matrix_variants(TENSOR_CORES) if target.dialect.tensor_cores else []
        self._variants = (*variants, *on_tensor_cores, *tuned, *GENERIC)
        self.rules = TUNED_RULES if target.dialect.grouped else ()
        self._built = cache.Recent[tuple[Any, ...], list[tuple[Launch, list[int | None]]]](MAX_BUILT)
        self._scratch: Callable[[], Buffer | None] = lambda: None

    @cached_property
    def prelude(self) -> str:
        return self.target.dialect.prelude(self.target)

    def unit(self, kernels: Iterable[Kernel]) -> str:
        """One translation unit."""
        return "\n".join([self.prelude, *dict.fromkeys(kernel.source for kernel in kernels)])

    def kernels(self, node: Node) -> Sequence[str] | Refusal:
        dialect = self.target.dialect
        if len(node.views) > dialect.max_arguments:
            return Refusal(f"a kernel takes at most {dialect.max_arguments} arrays")
        if not dialect.wide_indices and max(map(reach, node.views)) >= NARROW_LIMIT:
            return Refusal("its indices do not fit in 32 bits")
        if any(view.span[1] - view.span[0] > self.target.max_span for view in node.views):
            return Refusal(f"an operand covers more than {self.target.max_span:,} bytes")
        for step in () if dialect.f64_library else (step for formula in formulas_in(node) for step in formula.steps):
            if step.dtype is f64 and step.op in LIBRARY_FUNCTIONS:
                return Refusal(f"{dialect.name.upper()} has no {step.op} for f64")
        answers = [(v.name, self._refusal(v, node)) for v in self._variants if isinstance(node.op, v.op)]
        names = list(dict.fromkeys(name for name, refusal in answers if refusal is None))
        if dialect.grouped and copies.pitched(node):
            return [FASTEST_COPY, *self.copy_kernels(node)]
        return names or (answers and answers[-1][1]) or Refusal(f"it has no kernel for {node.op.name}")

    def _refusal(self, variant: Variant, node: Node) -> Refusal | None:
        if not variant.every_type and (refusal := refuse_optional_types(node)):
            return refusal
        refusal, limit = variant.refuse(node, self.target), self.target.max_span
        sizes = (view.size for view in (*node.inputs[:1], *node.outputs) if not view.dtype.quantised)
        # Building costs too much to do for every question.
        if refusal is None and max(sizes, default=0) * _MOST_SCRATCH_PER_ELEMENT > limit:
            needed = _scratch_bytes(variant.build(replace(node, kernel=variant.name), self.target))
            if needed > limit:
                return Refusal(f"it needs {needed:,} bytes of scratch memory, and can have {limit:,}")
        return refusal

    def copy_kernels(self, node: Node) -> list[str]:
        """The ways to run a pitched copy, in the order of their usual speed."""
        names = [each.name for each in copies.VARIANTS if not each.refuse(node, self.target)]
        return names + ["driver"] * self._driver_copies

    def settled(self, node: Node) -> Node:
        """The node, with FASTEST_COPY replaced by the kernel that is fastest for it on this device."""
        if node.kernel != FASTEST_COPY:
            return node
        return replace(node, kernel=copies.fastest(self.device, node, self.copy_kernels(node)))

    def launches(self, node: Node) -> Sequence[Launch]:
        """What to run, in order, for `node.kernel`. Nodes that differ only in their storages share the work of this."""
        node = self.settled(node)
        places: dict[Storage, int] = {}
        key = (node.kernel, node.invariant) + tuple(
            (part.op, *((places.setdefault(v.storage, len(places)), v.storage.layout, *v[1:]) for v in part.views))
            for part in (node, *node.body)
        )
        if (launches := self._built.get(key)) is None:
            built = self._variant(node).build(node, self.target)
            scratch_bytes = _scratch_bytes(built)
            # Kept without its storages, whose memory it would otherwise hold.
            launches = [
                (
                    _moved(launch._replace(scratch_bytes=scratch_bytes), [SCRATCH] * len(launch.arguments)),
                    [None if view.storage is SCRATCH else places[view.storage] for _, view, _ in launch.arguments],
                )
                for launch in built
                if launch.groups  # Drivers refuse a launch of none.
            ]
            self._built.put(key, launches)
        storages = list(places)
        return [
            _moved(launch, [SCRATCH if place is None else storages[place] for place in where])
            for launch, where in launches
        ]

    def locate(self, launch: Launch, partition: Partition) -> list[Bound]:
        """Where each argument lies. Bind all of a node's launches before those of another, and keep the buffers."""
        bounds = []
        for _, view, written in launch.arguments:
            if view.storage is SCRATCH:
                buffer, start = self.scratch_for(launch.scratch_bytes), 0
            else:
                buffer, start, _ = partition.regions[view.storage]
            low, high = view.span
            bounds.append(Bound(buffer, start + view.offset, start + low, start + high, written))
        return bounds

    def scratch_for(self, nbytes: int) -> Buffer:
        # A device is one queue, so all nodes can share it. It goes with the last executable that uses it.
        buffer = self._scratch()
        if buffer is None or buffer.nbytes < nbytes:
            buffer = self.device.allocate(max(nbytes, 1 << 16))
            self._scratch = weakref.ref(buffer)
        return buffer

    def _variant(self, node: Node) -> Variant:
        named = (each for each in self._variants if each.name == node.kernel and isinstance(node.op, each.op))
        return next(each for each in named if not each.refuse(node, self.target))

    def layout(self, node: Node, index: int) -> str:
        repacks = any(
            each.planes and each.name == node.kernel for each in self._variants if isinstance(node.op, each.op)
        )
        return planes.PLANES if repacks and planes.repackable(node.inputs[index]) else PLAIN

    def prepare(self, constant: Constant, layout: str) -> Buffer:
        if layout == planes.PLANES:
            return planes.prepare(self.device, constant)
        return Device.prepare(self.device, constant, layout)


def _scratch_bytes(launches: Sequence[Launch]) -> int:
    views = (argument.view for launch in launches for argument in launch.arguments)
    return max((view.span[1] for view in views if view.storage is SCRATCH), default=0)


def _moved(launch: Launch, storages: Sequence[Storage]) -> Launch:
    pairs = zip(launch.arguments, storages, strict=True)
    return launch._replace(arguments=tuple(Argument(a.name, View(at, *a.view[1:]), a.written) for a, at in pairs))
