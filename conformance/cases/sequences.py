"""The contract as random sequences of calls over shared buffers, beside a model of what each buffer must hold."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from crosstie.conformance.errors import Declined
from crosstie.conformance.harness.catalogue import Stage, grid, promise
from crosstie.conformance.harness.driven import Rig
from crosstie.conformance.harness.launching import partition_of
from crosstie.core import ops
from crosstie.core.contract.capabilities import Refusal
from crosstie.core.contract.certificates import WHOLE_DEVICE
from crosstie.core.contract.device import Buffer, Region
from crosstie.core.graph import PLAIN, Bytes, Constant, Node, Role, Storage, View, expr
from crosstie.core.graph.dtypes import i32
from crosstie.core.planning.support import Support

_SLOTS = (1, 2, 3, 4, 64, 300)
"""The sizes of buffers, in slots. There are few, so that an allocator that reuses memory soon does."""
_MOST_BUFFERS, _MOST_PROGRAMS = 8, 4


@dataclass(eq=False)
class _Held:
    buffer: Buffer
    model: Bytes


class _Program(NamedTuple):
    """It holds the models of its buffers but not the buffers, which the device itself must keep alive."""

    launch: Callable[[], object]
    mirror: Callable[[], object]


@dataclass
class _Model:
    rig: Rig
    rng: np.random.Generator
    held: list[_Held] = field(default_factory=list)
    programs: list[_Program] = field(default_factory=list)

    @property
    def _slot(self) -> int:
        return max(self.rig.device.capabilities.alignment, 256)

    def _any(self) -> _Held:
        if not self.held:
            self.allocate()
        return self.held[self.rng.integers(len(self.held))]

    def _span(self, held: _Held, most: int | None = None) -> tuple[int, int]:
        size = int(min(held.model.size, most or held.model.size) ** self.rng.choice([1, self.rng.random()]))
        return int(self.rng.integers(held.model.size - size + 1)), size

    def _random(self, size: int) -> Bytes:
        return self.rng.integers(0, 256, size, np.uint8)

    def allocate(self) -> None:
        if len(self.held) >= _MOST_BUFFERS:
            self.free()
        data = self._random(int(self.rng.choice(_SLOTS)) * self._slot + int(self.rng.choice([0, 0, 4, 7])))
        self.held.append(_Held(self.rig.filled(data.copy()).buffer, data))

    def free(self) -> None:
        self.held.remove(self._any())

    def upload(self) -> None:
        held = self._any()
        start, size = self._span(held)
        held.model[start : start + size] = data = self._random(size)
        self.rig.device.upload(data, Region(held.buffer, start, size))
        data[:] = 0

    def download(self) -> None:
        held = self._any()
        start, size = self._span(held)
        found = self.rig.read(Region(held.buffer, start, size))
        self.rig.expect_equal(found, held.model[start : start + size], f"{size} bytes at {start} of {held.model.size}")

    def copy(self) -> None:
        source, target = self._any(), self._any()
        there, size = self._span(target, source.model.size)
        here = int(self.rng.integers(source.model.size - size + 1))
        if source is not target or abs(here - there) >= size:
            target.model[there : there + size] = source.model[here : here + size]
            self.rig.device.copy(Region(source.buffer, here, size), Region(target.buffer, there, size))

    def synchronize(self) -> None:
        self.rig.device.synchronize()

    def compile(self) -> None:
        """One to three nodes, over slots of any buffers and a constant. A later node may read what another wrote."""
        device, count = self.rig.device, int(self.rng.choice([1, 7, self._slot // 4]))
        fixed = self._random(4 * count).view(np.int32)
        constant = Constant((count,), i32, fixed.copy)
        weights = Storage(4 * count, Role.CONSTANT, constant=constant)
        regions, models = {weights: Region(device.prepare(constant, PLAIN), 0, 4 * count)}, {weights: fixed}
        buffers = [self._any() for _ in range(4)]
        for held, slot in dict.fromkeys((each, self.rng.integers(each.model.size // self._slot)) for each in buffers):
            storage, start = Storage(4 * count, Role.STATE, home=device), int(slot) * self._slot
            regions[storage] = Region(held.buffer, start, 4 * count)
            models[storage] = held.model[start : start + 4 * count].view(np.int32)
        storages, steps = list(regions), []
        for _ in range(self.rng.integers(1, 4)):
            target = storages[self.rng.integers(1, len(storages))]
            others = [each for each in storages if each is not target]
            sources = [others[place] for place in self.rng.integers(len(others), size=self.rng.integers(1, 3))]
            steps.append((sources, target, int(self.rng.integers(2, 5))))
        nodes = [self._node(sources, target, factor, count) for sources, target, factor in steps]

        def mirror() -> None:
            for sources, target, factor in steps:
                first, *second = (models[each] for each in sources)
                models[target][:] = first * np.int32(factor) + second[0] if second else first

        del self.programs[: 1 - _MOST_PROGRAMS]
        self.programs.append(_Program(self._launcher(nodes, regions), mirror))

    def _node(self, sources: list[Storage], target: Storage, factor: int, count: int) -> Node:
        op = ops.Map(expr.arg(0, i32) * factor + expr.arg(1, i32)) if len(sources) == 2 else ops.Copy()
        inputs, outputs = (tuple(View.dense(each, (count,), i32) for each in side) for side in (sources, [target]))
        placed = Support(lambda device: self.rig.disabled).on(self.rig.device, Node(op, inputs, outputs))
        if isinstance(placed, Refusal):
            raise Declined(placed.reason)
        return placed

    def _launcher(self, nodes: list[Node], regions: dict[Storage, Region]) -> Callable[[], object]:
        device = self.rig.device

        def one_at_a_time() -> None:
            for node in nodes:
                executable = device.compile(partition_of([node], regions))
                executable.launch()
                device.synchronize()

        return one_at_a_time if self.rig.piecemeal else device.compile(partition_of(nodes, regions)).launch

    def launch(self) -> None:
        if not self.programs:
            self.compile()
        program = self.programs[self.rng.integers(len(self.programs))]
        program.launch()
        program.mirror()

    def play(self, steps: int, moves: list[Callable[[], None]]) -> None:
        for _ in range(steps):
            moves[self.rng.integers(len(moves))]()
        for held in self.held:
            found = self.rig.read(Region(held.buffer, 0, held.model.size))
            self.rig.expect_equal(found, held.model, f"at the end, a buffer of {held.model.size} bytes")


@promise("call sequences", grid(seed=[0, 1], steps=300), grid(seed=list(range(2, 8)), steps=1000))
def sequence_of_copies(rig: Rig, seed: int = 0, steps: int = 1) -> None:
    rig.blame(WHOLE_DEVICE)
    m = _Model(rig, np.random.default_rng(seed))
    m.play(steps, [m.allocate, m.allocate, m.free, m.upload, m.upload, m.download, m.copy, m.copy, m.synchronize])


@promise("call sequences", grid(seed=0, steps=200), grid(seed=[1, 2, 3, 4], steps=400), stage=Stage.PROGRAMS)
def sequence_with_launches(rig: Rig, seed: int = 0, steps: int = 1) -> None:
    m = _Model(rig, np.random.default_rng(seed))
    m.play(steps, [m.allocate, m.free, m.upload, m.download, m.download, m.copy, m.compile, *[m.launch] * 5])
