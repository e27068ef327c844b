"""A trial is some nodes, each with one kernel, on memory of their own in which guard bytes surround every storage."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from crosstie.backends.reference.oracles import numbers
from crosstie.conformance.errors import Declined
from crosstie.conformance.harness.traced import Bench
from crosstie.conformance.judging import hostile
from crosstie.conformance.judging.data import Array, poisoned
from crosstie.conformance.judging.oracle import Decoded, Oracle, difference
from crosstie.core.contract.capabilities import Disabled, Refusal, tags_of
from crosstie.core.contract.device import Buffer, Device, Executable, Partition, Region
from crosstie.core.contract.rules import Rule
from crosstie.core.errors import PlanError
from crosstie.core.fusion.shared import SHARED_RULES
from crosstie.core.graph import Bytes, Graph, Node, Storage, View
from crosstie.core.graph.primitives import Copy, Gather, Scatter
from crosstie.core.planning.plan import Plan, Settings, make_plan
from crosstie.core.planning.routing import pack_constants
from crosstie.core.registry import registry

GUARD_BYTES = 256
NO_REPLAY = frozenset({"device:replay"})
UNJUDGED = "it shows too little"
MOST_DECOY_BYTES = 2**23


class Verdict(NamedTuple):
    outcome: str
    message: str = ""
    special: bool = False
    """It failed on unusual values."""


def _only_moves(node: Node) -> bool:
    return isinstance(node.op, Copy | Gather | Scatter) and node.inputs[0].dtype is node.outputs[0].dtype


@dataclass(eq=False)
class Trial:
    device: Device
    nodes: tuple[Node, ...]
    contents: Mapping[Storage, Bytes]
    expected: Sequence[tuple[View, Array, float]] = ()
    original: Graph | None = None
    """What the nodes are a decomposition of."""
    detour: str = ""
    """Why the device did not take them as they were."""
    launches: int = 2
    decoded: Decoded = field(default_factory=dict)
    rounds: Sequence[hostile.Round] = ()
    special: bool = False
    by_nodes: bool = False
    partial: bool = False
    """It is one step or one round of a case, which need not show much by itself."""
    unjudged: float = 0.0
    """The share of its outputs that had no bound, when it was last judged."""

    def _part(self, **changes: Any) -> "Trial":
        return replace(self, expected=(), original=None, rounds=(), partial=True, **changes)

    @property
    def variations(self) -> list["Trial"]:
        """The same nodes on the contents of each round."""
        return [self._part(contents=each.contents, special=self.special or each.special) for each in self.rounds]

    @functools.cached_property
    def offsets(self) -> dict[Storage | None, int]:
        """Where each storage starts in the trial's one buffer. None gives the buffer's end."""
        alignment = self.device.capabilities.alignment
        offsets: dict[Storage | None, int] = {}
        end = 0
        views = (view for node in self.nodes for view in node.views)
        for storage in dict.fromkeys(view.storage for view in views if not view.storage.constant):
            offsets[storage] = start = -(-(end + GUARD_BYTES) // alignment) * alignment
            end = start + storage.nbytes
        return offsets | {None: end + GUARD_BYTES}

    @property
    def nbytes(self) -> int:
        constants = {view.storage for node in self.nodes for view in node.inputs if view.storage.constant}
        return self.offsets[None] * (1 + len(self.rounds)) + sum(storage.nbytes for storage in constants)

    def parts(self, image: Bytes) -> dict[Storage, Bytes]:
        return {each: image[start : start + each.nbytes] for each, start in self.offsets.items() if each}

    def image(self, decoy: bool = False) -> Bytes:
        """The buffer before a launch. A decoy has its inputs back to front, which keeps indices valid."""
        image = poisoned(self.offsets[None])
        parts = self.parts(image)
        for storage in parts.keys() & self.contents.keys():
            parts[storage][:] = self.contents[storage]
        inputs = {view.storage: view for node in self.nodes for view in node.inputs if view.storage in self.contents}
        for view in inputs.values() if decoy else ():
            if not view.dtype.quantised:
                view.numpy(parts[view.storage])[...] = np.flip(view.numpy(self.contents[view.storage]))
        return image

    def judge(self, found: Bytes, decoy: bool = False) -> str:
        """What is wrong with the buffer after a launch. Empty when nothing is."""
        wanted, theirs = self.image(decoy), self.parts(found)
        oracle = Oracle(self.parts(wanted), self.decoded)
        last_writer = {view.storage: node for node in self.nodes for view in node.outputs}
        waiting: list[tuple[Node, View]] = []
        outputs = unjudged = 0
        for node in self.nodes:
            oracle.run([node])
            waiting = [(node, view) for view in node.outputs] + waiting
            for writer, view in waiting:
                if last_writer[view.storage] is node:
                    moved = len(self.nodes) == 1 and _only_moves(writer)
                    if fault := oracle.departure(view, view.numpy(theirs[view.storage]), signed_zeros=moved):
                        return f"{writer.op.name}, output {writer.outputs.index(view)} {list(view.shape)}: {fault}"
                    outputs, unjudged = outputs + view.size, unjudged + oracle.unjudged(view)
                    oracle.adopt(view, view.numpy(theirs[view.storage]))
            waiting = [(writer, view) for writer, view in waiting if last_writer[view.storage] is not node]
        self.unjudged = 0.0 if self.expected else unjudged / max(outputs, 1)
        return self._stray(found, wanted) or ("" if decoy else self._unexpected(theirs))

    def _stray(self, found: Bytes, wanted: Bytes) -> str:
        changed = np.flatnonzero(found != wanted)
        if not changed.size:
            return ""
        storage = min(self.parts(found), key=lambda s: abs(2 * (changed[0] - self.offsets[s]) - s.nbytes) - s.nbytes)
        role = "an output" if any(v.storage is storage for node in self.nodes for v in node.outputs) else "an input"
        return (
            f"it changed {changed.size} bytes outside its outputs, the first at byte "
            f"{changed[0] - self.offsets[storage]} of the {storage.nbytes} that hold {role}"
        )

    def _unexpected(self, theirs: Mapping[Storage, Bytes]) -> str:
        for view, values, within in self.expected:
            if fault := difference(numbers(view.numpy(theirs[view.storage]), view.dtype), values, within):
                return f"against the known result, {fault}"
        if self.original and not self.by_nodes:
            oracle = Oracle({storage: memory.copy() for storage, memory in self.contents.items()}, self.decoded)
            oracle.run(self.original.nodes)
            kept = {view.storage for view in self.original.outputs} | self.contents.keys()
            results = [view for node in self.original.nodes for view in node.outputs if view.storage in kept]
            for view in results:
                if fault := oracle.departure(view, view.numpy(theirs[view.storage])):
                    return f"its decomposition: {fault}"
            share = sum(map(oracle.unjudged, results)) / max(sum(view.size for view in results), 1)
            self.unjudged = min(self.unjudged, share)
        return ""

    def steps(self) -> Iterator["Trial"]:
        """Each distinct node as a trial of its own, on the inputs that it should get."""
        oracle, seen = Oracle(self.parts(self.image()), self.decoded), set()
        for node in self.nodes:
            kind = (node.op, node.kernel, *(view[1:] for view in node.views))
            if kind not in seen:
                seen.add(kind)
                storages = {view.storage for view in node.views if not view.storage.constant}
                contents = {storage: oracle.memory[storage].copy() for storage in storages}
                yield self._part(nodes=(node,), contents=contents)
            oracle.run([node])
        for variation in self.variations:
            yield from variation.steps()


def partition_of(nodes: Sequence[Node], regions: Mapping[Storage, Region]) -> Partition:
    """All that the nodes write is live afterwards."""
    live_in: set[Storage] = set()
    written: set[Storage] = set()
    for node in nodes:
        live_in.update(storage for storage in node.needs() if storage not in written)
        written.update(view.storage for view in node.outputs)
    used = {view.storage: regions[view.storage] for node in nodes for view in node.views}
    return Partition(tuple(nodes), used, frozenset(live_in), frozenset(written))


class Loaded:
    """Trials compiled as one partition. `piecemeal` compiles each node by itself, afresh for every launch.

    With `internal`, only what the last node writes is live afterwards.
    """

    def __init__(
        self, device: Device, trials: Sequence[Trial], piecemeal: bool = False, internal: bool = False
    ) -> None:
        self.device, self._internal = device, internal
        self.buffers = [Region(device.allocate(trial.offsets[None]), 0, trial.offsets[None]) for trial in trials]
        self._nodes: list[Node] = []
        self._regions: dict[Storage, Region] = {}
        for trial, region in zip(trials, self.buffers, strict=True):
            self._add(trial, region.buffer)
        self._whole = None if piecemeal else self._compile(self._nodes)

    def _add(self, trial: Trial, buffer: Buffer) -> None:
        # The variants of one case share storages, and one partition needs each of them to have its own.
        twins = {storage: replace(storage) for storage in trial.offsets if storage}
        self._regions |= {twin: Region(buffer, trial.offsets[old], old.nbytes) for old, twin in twins.items()}
        for storage in (view.storage for node in trial.nodes for view in node.inputs):
            if storage.constant and storage not in self._regions:
                prepared = self.device.prepare(storage.constant, storage.layout)
                self._regions[storage] = Region(prepared, 0, prepared.nbytes)
        self._nodes += [moved(node, twins) for node in trial.nodes]

    def _compile(self, nodes: Sequence[Node]) -> Executable:
        partition = partition_of(nodes, self._regions)
        if self._internal:
            partition = replace(partition, live_out=frozenset(view.storage for view in nodes[-1].outputs))
            if self.device.compiles_graphs:
                live = partition.live_in | partition.live_out
                partition = replace(partition, regions={storage: self._regions[storage] for storage in live})
        return self.device.compile(partition)

    def rebind(self, buffer: Buffer) -> bool:
        """Move a single trial to another buffer of the same size."""
        regions = {each: region._replace(buffer=buffer) for each, region in self._regions.items() if not each.constant}
        return self._whole is not None and self._whole.rebind(regions)

    def launch(self) -> None:
        if self._whole:
            self._whole.launch()
            return
        for node in self._nodes:
            executable = self._compile([node])
            executable.launch()
            self.device.synchronize()

    def upload(self, images: Sequence[Bytes]) -> None:
        for image, region in zip(images, self.buffers, strict=True):
            self.device.upload(image, region)

    def download(self) -> list[Bytes]:
        images = [np.empty(region.nbytes, np.uint8) for region in self.buffers]
        for image, region in zip(images, self.buffers, strict=True):
            self.device.download(region, image)
        return images

    def run(self, images: Sequence[Bytes]) -> list[Bytes]:
        self.upload(images)
        self.launch()
        return self.download()

    def run_some(self, images: Mapping[int, Bytes]) -> dict[int, Bytes]:
        """New contents for the trials at these places. The others run on what they hold."""
        for index, image in images.items():
            self.device.upload(image, self.buffers[index])
        self.launch()
        found = {index: np.empty_like(image) for index, image in images.items()}
        for index, image in found.items():
            self.device.download(self.buffers[index], image)
        return found


def moved(node: Node, storages: Mapping[Storage, Storage]) -> Node:
    """The node on other storages."""
    inputs, outputs = (
        tuple(view._replace(storage=storages.get(view.storage, view.storage)) for view in views)
        for views in (node.inputs, node.outputs)
    )
    return replace(node, inputs=inputs, outputs=outputs, body=tuple(moved(part, storages) for part in node.body))


def _first_verdict(trial: Trial, found: Bytes) -> Verdict:
    if fault := trial.judge(found):
        return Verdict("wrong", fault, trial.special)
    if trial.unjudged > 0.5 and not trial.partial:
        return Verdict("not run", f"{UNJUDGED}: {trial.unjudged:.0%} of its outputs would pass whatever they held")
    return Verdict("pass")


def _try_rounds(loaded: Loaded, trials: Sequence[Trial], verdicts: list[Verdict]) -> None:
    for variations in itertools.zip_longest(*(trial.variations for trial in trials)):
        live = {index: each for index, each in enumerate(variations) if each and verdicts[index].outcome == "pass"}
        found = loaded.run_some({index: each.image() for index, each in live.items()}) if live else {}
        for index, each in live.items():
            if fault := each.judge(found[index]):
                values = "unusual values" if each.special else "values whose sums are exact"
                verdicts[index] = Verdict("wrong", f"on {values}, {fault}", each.special)


def attempt(device: Device, trials: Sequence[Trial], piecemeal: bool) -> list[Verdict]:
    """The verdict on each trial.

    Decoy inputs come first, to expose stale values. They come again last, to expose a first launch that differs.
    A large trial alone only runs twice, since small ones show those faults as well.
    """
    loaded = Loaded(device, trials, piecemeal)
    decoys = len(trials) > 1 or trials[0].offsets[None] <= MOST_DECOY_BYTES
    images = {decoy: [trial.image(decoy) for trial in trials] for decoy in dict.fromkeys((decoys, False))}
    first = {decoy: loaded.run(each) for decoy, each in images.items()}
    verdicts = list(map(_first_verdict, trials, first[False]))
    faults = [each.message if each.outcome == "wrong" else "" for each in verdicts]
    _try_rounds(loaded, trials, verdicts)
    for decoy in [False] * (max(trial.launches for trial in trials) - 2) + [decoys]:
        for index, (before, again) in enumerate(zip(first[decoy], loaded.run(images[decoy]), strict=True)):
            if verdicts[index].outcome != "flaky" and not np.array_equal(again, before):
                fault = trials[index].judge(again, decoy)
                if not (fault and faults[index]):
                    detail = fault or faults[index] or trials[index].judge(before, decoy) or "both within tolerance"
                    verdicts[index] = Verdict("flaky", f"two launches on the same inputs gave different bits: {detail}")
    return verdicts


def shared_rules() -> tuple[Rule, ...]:
    return (*SHARED_RULES, *registry().collect("crosstie_rules"))


def _plan(bench: Bench, graph: Graph, disabled: tuple[Disabled, ...]) -> Plan:
    """A rule that another of the device's gets ahead of is tried with those others off."""
    for off in (frozenset[str](), frozenset(rule.name for rule in bench.device.rules) - {bench.rule}):
        try:
            plan = make_plan(graph, Settings((bench.device,), None, shared_rules(), off, lambda _: disabled))
        except PlanError as error:
            raise Declined(str(error).rpartition("]: ")[2].partition(". Without strict")[0]) from None
        if not bench.rule or any(bench.rule in node.rules for node in plan.graph.nodes):
            return plan
    reasons = [each.reason for each in plan.declined if each.rule == bench.rule]
    raise Declined(reasons[0] if reasons else "the rule does not apply to its example on this device")


def trials_of(bench: Bench, graph: Graph, disabled: tuple[Disabled, ...] = ()) -> list[Trial]:
    """The graph on the bench's device alone: as routing would run it, then once more for each further variant."""
    device = bench.device
    nodes, original, detour = tuple(bench.routed), None, ""
    for entry in disabled if nodes else ():
        if any(entry.tags <= tags_of(node, node.kernel) for node in nodes):
            raise Declined(entry.reason)
    if not nodes:
        plan = _plan(bench, graph, disabled)
        nodes, original = plan.graph.nodes, graph if plan.fallbacks else None
        detour = plan.fallbacks[0].reason if plan.fallbacks else ""
    choices = [
        [node.kernel] if original or bench.routed or bench.work else _kernels(device, node, disabled) for node in nodes
    ]
    rounds = hostile.rounds(bench.routed or graph.nodes, bench.contents, bench.rng) if bench.hostile else []
    common = Trial(device, (), bench.contents, bench.expected, original, detour, bench.launches)
    common = replace(common, rounds=rounds, special=bench.special, by_nodes=bench.by_nodes)
    trials = []
    for place in range(max(map(len, choices), default=0)):
        chosen = (
            replace(node, kernel=names[min(place, len(names) - 1)]) for node, names in zip(nodes, choices, strict=True)
        )
        packed = pack_constants(Graph(tuple(chosen), (), ())).nodes
        trials.append(replace(common, nodes=packed))
        if trials[-1].offsets[None] > device.capabilities.max_allocation:
            raise Declined("its operands are larger than the device's largest allocation")
    return trials


def _kernels(device: Device, node: Node, disabled: tuple[Disabled, ...]) -> list[str]:
    plain = {view.storage: replace(view.storage, layout="plain") for view in node.inputs if view.storage.constant}
    offered = device.kernels(moved(node, plain))
    others = [] if isinstance(offered, Refusal) else [name for name in offered if name != node.kernel]
    return [node.kernel, *(name for name in others if not any(each.tags <= tags_of(node, name) for each in disabled))]
