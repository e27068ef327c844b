import weakref
from dataclasses import replace

import numpy as np
import pytest

import crosstie as ct
from crosstie.backends.reference.device import ReferenceDevice
from crosstie.backends.simulated import SimulatedDevice, Simulation
from crosstie.backends.simulated.device import ASYNCHRONOUS
from crosstie.core.contract.capabilities import Capabilities
from crosstie.core.jit import jitted
from crosstie.core.planning.memory import Slot
from crosstie.core.planning.races import find_lost_values, find_races
from crosstie.core.planning.steps import PeerCopy, Upload, Wait
from tests.core.random_programs import arguments, random_devices, random_function, run_steps

SEEDS = [pytest.param(range(100), id="100"), pytest.param(range(100, 1000), id="900", marks=pytest.mark.slow)]


def without(schedule, step):
    parts = {
        name: tuple(s for s in getattr(schedule, name) if s is not step) for name in ("issue", "finish", "recycle")
    }
    return replace(schedule, **parts)


def plan_of(seed):
    devices = random_devices(seed)
    return ct.jit(random_function(seed, devices), devices, certified=False).plan(*arguments(seed, devices))


def chain(devices, width=3):
    def function(*values):
        for device in devices:
            with ct.on(device):
                values = [value + sum(values) for value in values]
        return values

    return ct.jit(function, list(dict.fromkeys(devices)), certified=False), [np.ones(8, np.float32)] * width


@pytest.mark.parametrize("seeds", SEEDS)
def test_async_blocking_and_one_device_give_the_same_bits(seeds):
    for seed in seeds:
        alone = run_steps(seed, [ReferenceDevice()])
        assert run_steps(seed, random_devices(seed)) == alone, seed
        assert run_steps(seed, random_devices(seed), sync="blocking") == alone, seed


@pytest.mark.parametrize("seeds", SEEDS)
def test_the_checker_objects_when_any_one_wait_is_deleted(seeds):
    deleted = 0
    for seed in seeds:
        plan = plan_of(seed)
        for schedule in (plan.to_host, plan.on_devices):
            for wait in (step for step in schedule.steps if isinstance(step, Wait)):
                deleted += 1
                assert find_races(without(schedule, wait), plan.memory), (seed, wait)
    assert deleted > 2 * len(seeds)


def test_the_simulation_exposes_a_plan_without_its_waits(monkeypatch):
    make_plan = jitted.make_plan

    def careless(graph, settings):
        plan = make_plan(graph, settings)
        issue = tuple(step for step in plan.to_host.issue if not isinstance(step, Wait))
        return replace(plan, to_host=replace(plan.to_host, issue=issue))

    seeds = range(1, 40, 2)
    right = [run_steps(seed, random_devices(seed)) for seed in seeds]
    monkeypatch.setattr(jitted, "make_plan", careless)
    assert sum(run_steps(seed, random_devices(seed)) != bits for seed, bits in zip(seeds, right, strict=True)) >= 5


def test_the_checker_objects_to_a_missing_copy_and_to_shared_bytes():
    simulation = Simulation()
    step, inputs = chain([SimulatedDevice(simulation), SimulatedDevice(simulation)])
    plan = step.plan(*inputs)
    copies = [step for step in plan.to_host.issue if isinstance(step, Upload | PeerCopy)]
    assert len(copies) == 6
    assert all(find_lost_values(without(plan.to_host, copy), plan.memory) for copy in copies)
    piled = {d: replace(layout, slots=dict.fromkeys(layout.slots, Slot(0, 0))) for d, layout in plan.memory.items()}
    assert find_lost_values(plan.to_host, piled)


@pytest.mark.parametrize("width", [1, 5])
@pytest.mark.parametrize("peer_copy", [True, False])
@pytest.mark.parametrize(("apis", "waits"), [("a", 1), ("aa", 1), ("ab", 2), ("aab", 2), ("abc", 3), ("abba", 3)])
def test_one_host_wait_and_one_more_for_each_change_of_api(apis, waits, peer_copy, width):
    simulation = Simulation(3)
    devices = [SimulatedDevice(simulation, api, replace(ASYNCHRONOUS, peer_copy=peer_copy)) for api in apis]
    step, inputs = chain(devices, width)
    for _ in range(10):
        results = step.submit(*inputs).result()
    assert results[0][0] == (width + 1) ** len(apis)
    assert sum(device.host_waits for device in devices) == 10 * waits
    assert step.plan(*inputs).summary()["host_waits"] == waits
    assert ("peer copy" in devices[-1].calls) == (peer_copy and apis == "aa")


def test_submitting_ahead_costs_no_further_wait():
    device = SimulatedDevice(Simulation())
    step, inputs = chain([device])
    pending = step.submit(*inputs)
    for _ in range(20):
        pending, earlier = step.submit(*inputs), pending
        earlier.result()
    assert device.host_waits == 20


def test_chunks_pipeline_over_peers_without_holding_the_host():
    simulation = Simulation()
    devices = [SimulatedDevice(simulation), SimulatedDevice(simulation)]
    for line in simulation.lines:
        line.eagerness = 0
    step, inputs = chain(devices)
    for _ in range(2):
        step.submit(*inputs)
    assert [device.host_waits for device in devices] == [0, 0]
    first, second = simulation.lines
    # The first device can compute its second chunk before the second has computed its first.
    kernels = len(step.plan(*inputs).splits[1].nodes)
    simulation.run_to((first, first.end()[1] - 1))
    assert len(second.tasks) > 2 * kernels


@pytest.mark.parametrize("feature", ["async_host_copy", "events", "pinned_memory"])
def test_a_disabled_feature_gives_blocking_copies(feature):
    device = SimulatedDevice(Simulation())
    off = ct.Disabled(frozenset({f"device:{feature}"}), "by hand")
    assert ct.jit(lambda x: x + 1, device, disable=[off], certified=False).submit(np.ones(2)).result()[0] == 2
    assert device.calls == ["blocking upload", "launch", "blocking download"]


def test_a_device_that_declares_nothing_gets_blocking_copies():
    device = SimulatedDevice(Simulation(), capabilities=Capabilities())
    state = ct.zeros(2, device=device)
    ct.jit(lambda x: state.__iadd__(x) is None or None, device, certified=False).submit(np.ones(2)).result()
    assert device.calls[1:] == ["blocking upload", "launch", "blocking wait"]


def test_without_replay_each_node_is_launched_and_waited_for():
    device = SimulatedDevice(Simulation())
    off = ct.Disabled(frozenset({"device:replay"}), "by hand")
    step = ct.jit(lambda x: ct.sum(x + 1), device, disable=[off], certified=False)
    assert step.submit(np.ones(4)).result() == 8
    assert device.calls[1:5] == ["launch", "blocking wait"] * 2


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("apis", ["aa", "ab"])
def test_a_device_lost_mid_step_leaves_no_half_written_state(apis, seed):
    simulation = Simulation(seed)
    first, second = (SimulatedDevice(simulation, api) for api in apis)
    early, late, untouched = ct.zeros(2, device=first), ct.zeros(2, device=second), ct.ones(2, device=first)

    def function(x):
        early[...] += x * untouched
        with ct.on(second):
            late[...] += early
            return late * 2

    step = ct.jit(function, [first, second], certified=False)
    assert step.submit(np.ones(2)).result()[0] == 2
    second.fail("the cable came out")
    with pytest.raises(ct.DeviceLost, match="the cable came out"):
        step.submit(np.ones(2)).result()
    with pytest.raises(ct.DeviceError, match="can no longer be used.*cable"):
        np.asarray(early)
    with pytest.raises(ct.DeviceError, match="can no longer be used"):
        step.submit(np.ones(2))
    assert apis == "aa" or np.asarray(untouched)[0] == 1


def test_a_fault_that_another_call_was_told_of_still_fails_the_queued_step(monkeypatch):
    device = SimulatedDevice(Simulation())
    step, other = ct.jit(lambda x: x + 1, device, certified=False), ct.ones(2, device=device)
    pending = step.submit(np.ones(2))

    def report_a_late_fault(*arguments):
        raise ct.DeviceError("a kernel trapped")

    with monkeypatch.context() as patch, pytest.raises(ct.DeviceError):
        patch.setattr(device, "download", report_a_late_fault)
        np.asarray(other)
    later = step.submit(np.ones(2))
    with pytest.raises(ct.DeviceError, match="a kernel trapped"):
        pending.result()
    assert later.result()[0] == 2


def test_a_lasting_argument_keeps_nothing_of_calls_with_passing_ones():
    lasting, step = ct.ones(2, device="reference"), ct.jit(ct.add, "reference")
    value, counts = step(lasting, ct.zeros(2, device="reference")), []
    for _ in range(20):
        value = step(lasting, value)
        counts.append(weakref.getweakrefcount(lasting.view.storage))
    assert (value.tolist(), counts[-1]) == ([21, 21], counts[0])
