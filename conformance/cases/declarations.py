"""The declarations that no other case tests."""

import sys
import time
from collections.abc import Callable

import numpy as np

import crosstie as ct
from crosstie.conformance.errors import Declined, Wrong
from crosstie.conformance.harness.catalogue import Stage, case, grid, promise
from crosstie.conformance.harness.driven import Rig
from crosstie.conformance.harness.launching import Loaded
from crosstie.conformance.harness.traced import Bench
from crosstie.core.contract.capabilities import ONE_CALL, REBIND, ZEROED
from crosstie.core.contract.device import Region
from crosstie.core.graph.dtypes import f16, f32, i32
from crosstie.core.tracing.tensor import Tensor

_CHEAPER = 0.7
_TIMINGS = {2**13: 30, 2**15: 10, 2**17: 5}
"""For each length of cache, how many pairs of timings to try."""


@case("strided_copy", "Device")
def strided_copy(bench: Bench) -> Tensor:
    if not bench.device.capabilities.strided_copy:
        raise Declined("it does not offer strided_copy")
    return bench.into(bench.random((3, 5, 8), f32, "transposed").copy(), "padded")


@promise("zeroed buffers", grid(size=[4096, 2**20]), grid(size=[1, 100, 2**16, 2**24]))
def buffer_that_claims_zeros_holds_them(rig: Rig, size: int = 256) -> None:
    """Buffers of the same and of nearby sizes are written and dropped first, for the allocator to reuse."""
    rig.suspects(ZEROED)
    claims = 0
    for nbytes in (size, size, max(size - 1, 1), size // 2 + 1):
        dirty = [rig.filled(np.full(size, 0xA5, np.uint8)) for _ in range(3)]
        rig.device.synchronize()
        del dirty
        fresh = [Region(rig.device.allocate(nbytes), 0, nbytes) for _ in range(3)]
        holds_data = [rig.read(region).any() for region in fresh if region.buffer.zeroed]
        rig.expect(not any(holds_data), "a buffer that claims to hold zeros holds old data")
        claims += len(holds_data)
        del fresh
    if not claims:
        raise Declined("it never claims that a buffer holds zeros")


def _scans(bench: Bench, count: int) -> Tensor:
    x = bench.random((4, 8))
    for _ in range(count):
        x = ct.cumulative_sum(x, -1)
    return x


def _views_of_both(bench: Bench, size: int) -> None:
    x, y = (bench.random((4, size), i32) for _ in range(2))
    y[1:] = ct.cumulative_sum(x[:3] + y[:3], -1)[::-1]


@promise("rebinding", grid(size=24), grid(size=[1, 2**16]), stage=Stage.PROGRAMS)
def rebound_executable_follows_its_regions(rig: Rig, size: int = 8) -> None:
    """Several launches are queued, each on other buffers. Both sides use the same kernels, so only moving is judged."""
    trial = rig.trial(_views_of_both, size)
    images = [trial.image(decoy) for decoy in (False, True, False)]
    for storage, memory in trial.parts(images[-1]).items():
        if storage in trial.contents:
            memory.view(np.int32)[:] += 1
    wanted = [Loaded(rig.device, [trial], rig.piecemeal).run([image])[0] for image in images]
    moved = Loaded(rig.device, [trial], rig.piecemeal)
    rig.suspects(REBIND)
    homes = [rig.filled(image) for image in images]
    for home in homes:
        if not moved.rebind(home.buffer):
            raise Declined("its executables cannot be moved")
        moved.launch()
    for step, (home, theirs) in enumerate(zip(homes, wanted, strict=True), 1):
        rig.expect_equal(rig.read(home), theirs, f"the bytes of buffer {step}")


def _python_calls(function: Callable[[], object]) -> int:
    events: list[str] = []
    earlier = sys.getprofile()
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(earlier)
    return events.count("call") + events.count("c_call")


@promise("replay", stage=Stage.PROGRAMS)
def launch_is_one_call(rig: Rig) -> None:
    """The host does no more for a long chain of nodes than for a short one."""
    rig.needs("replay", blame=ONE_CALL)
    calls = []
    for count in (4, 68):
        trial = rig.trial(_scans, count)
        loaded = Loaded(rig.device, [trial], internal=True)
        loaded.run([trial.image()])
        tries = []
        for _ in range(4):
            tries.append(_python_calls(loaded.launch))
            rig.device.synchronize()
        calls.append(min(tries))
    rig.expect(calls[1] < calls[0] + 32, f"a launch makes {calls[0]} calls for 4 nodes, and {calls[1]} for 68")


def _attend(bench: Bench, context: int, last: int) -> Tensor:
    keys, values = (bench.array(np.ones((1, context, 1, 64), np.float16), f16) for _ in range(2))
    q, positions = bench.random((1, 4, 8, 64)), bench.indices([[last] * 4])
    return ct.cached_attention(q, keys, values, bench.indices([0]), positions)


def _seconds(loaded: Loaded) -> float:
    start = time.perf_counter()
    for _ in range(2):
        loaded.launch()
    loaded.device.synchronize()
    return time.perf_counter() - start


@promise("live_context", stage=Stage.SPEED)
def early_position_costs_less(rig: Rig) -> None:
    """It passes once that is seen, at any length of cache, so a busy machine or a dear launch does not fail it."""
    rig.needs("live_context")
    for context, timings in _TIMINGS.items():
        trials = [rig.trial(_attend, context, last) for last in (3, context - 1)]
        if trials[0].original:
            raise Declined(trials[0].detour)
        early, late = (Loaded(rig.device, [trial], rig.piecemeal) for trial in trials)
        for loaded, trial in zip((early, late), trials, strict=True):
            loaded.run([trial.image()])
        ratios = []
        for _ in range(timings):
            ratios.append(_seconds(early) / _seconds(late))
            if len(ratios) >= 3 and max(ratios[-3:]) < _CHEAPER:
                return
    raise Wrong(f"attention at position 3 takes {np.median(ratios):.0%} of the time that it does at {context - 1}")
