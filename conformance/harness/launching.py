"""Puts trials on a device, launches them, and gives the verdict on each."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from crosstie.conformance.harness.trials import Trial
from crosstie.core.contract.capabilities import SPECIAL_VALUES, tags_of
from crosstie.core.contract.device import Buffer, Device, Executable, Partition, Region
from crosstie.core.graph import Bytes, Node, Storage

NO_REPLAY = frozenset({"device:replay"})
UNJUDGED = "it shows too little"
MOST_DECOY_BYTES = 2**23


class Verdict(NamedTuple):
    outcome: str
    message: str = ""
    special: bool = False
    """It failed on unusual values."""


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


def blamed_tags(node: Node, special: bool = False) -> str:
    """What a failure of the node counts against. With `special`, its values may have been unusual."""
    return " ".join(sorted(tags_of(node, node.kernel) | ({SPECIAL_VALUES} if special else set())))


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
