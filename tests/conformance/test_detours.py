"""After a run, nothing that failed would fail again. And every declaration has a case and an effect."""

from dataclasses import replace

import numpy as np
import pytest

import crosstie as ct
from crosstie.backends.reference.device import ReferenceDevice
from crosstie.conformance.certify import Options, run_suite
from crosstie.conformance.evidence import identity
from crosstie.conformance.harness.catalogue import catalogue
from crosstie.conformance.judging import tolerances
from crosstie.core.contract import certificates
from crosstie.core.contract.capabilities import DEVICE_FEATURES
from crosstie.core.contract.device import Executable
from tests.conformance.planted import Fault, Good


def disabled_after(device, *cases):
    run = run_suite(device, Options(cases=cases, supervised=False, shrink=False))
    return [finding.tags for finding in run.certificate.disabled]


def doubling(hits):
    def kernel(k):
        k.run()
        k.write(k.result() * 2)

    device = Good()
    device.fault = Fault("", None, "", hits, kernel)
    return device


def test_a_fault_on_the_way_round_another_is_found_too(cache):
    device = doubling(lambda node: node.op.name in ("softmax", "reduce"))
    assert disabled_after(device, "softmax") == ["kernel:plain op:reduce", "kernel:plain op:softmax"]


def test_a_program_that_fails_names_the_node_that_departs(cache):
    device = doubling(lambda node: node.op.name == "matmul" and node.kernel == "tiled")
    assert disabled_after(device, "temporaries_share_memory") == ["kernel:tiled op:matmul"]


def test_a_failure_that_no_class_explains_disqualifies(cache):
    class ClaimsAnyMemory(Good):
        def allocate(self, nbytes):
            return super().allocate(min(nbytes, 2**20))

    assert disabled_after(ClaimsAnyMemory(), "too_large_an_allocation_is_refused") == ["device:basics"]


def test_a_case_that_judges_few_elements_fails_the_run_but_not_the_device(planted, conform, monkeypatch):
    device = planted()
    monkeypatch.setitem(tolerances.BOUNDS, ct.backends.ops.Softmax, lambda node, y, x: np.where(x > -2, np.inf, 1e-3))
    status, out, _ = conform("--device", "planted", "--in-process", "--case", "softmax")
    assert status == 1 and "would pass whatever they held" in out and not certificates.disabled_on(device)


@pytest.mark.parametrize("file", ["graph/expr.py", "graph/primitives.py", "reference/oracles.py", "judging/oracle.py"])
def test_the_identity_covers_what_gives_a_pass_its_meaning(file):
    hashed = [each.as_posix() for path in identity._MEANINGS for each in (path, *path.rglob("*.py"))]
    assert any(each.endswith(file) for each in hashed)


def test_every_declaration_has_a_case():
    assert set(DEVICE_FEATURES) <= {each.feature for each in catalogue(Good())}


def test_a_launch_of_many_calls_is_no_replay_but_may_still_be_repeated(cache):
    def driver_calls():
        return ct.jit(lambda x: ct.cumulative_sum(ct.softmax(x)), device).plan(np.ones(4)).summary()["driver_calls"]

    device = ReferenceDevice("boasting")
    device.capabilities = replace(device.capabilities, replay=True)
    assert driver_calls() == 1
    assert disabled_after(device, "launch_is_one_call", "replay_equals_one_node_at_a_time") == ["device:one_call"]
    assert driver_calls() == 2


def test_attention_that_pays_for_the_whole_cache_loses_live_context(cache, monkeypatch):
    from crosstie.conformance.cases import declarations

    monkeypatch.setattr(declarations, "_TIMINGS", {256: 3})
    monkeypatch.setattr(declarations, "_seconds", lambda loaded: 1.0)
    assert disabled_after(Good(), "early_position_costs_less") == ["device:live_context"]


def test_without_batch_invariance_no_node_is_held_to_it_and_the_plan_says_so():
    def plan(*disable):
        return ct.jit(ct.softmax, Good(), batch_invariant=True, certified=False, disable=disable).plan(np.ones((2, 4)))

    assert plan().graph.nodes[0].invariant
    without = plan(ct.Disabled(frozenset({"device:batch_invariance"}), "by hand"))
    assert not without.graph.nodes[0].invariant and "batch invariance is disabled" in without.explain()


def test_an_executable_that_only_says_that_it_moved_is_not_moved_again(cache):
    class Unmoved(Executable):
        def __init__(self, inner):
            self.inner = inner

        def launch(self):
            self.inner.launch()

        def rebind(self, regions):
            return True

    class Boasting(ReferenceDevice):
        def compile(self, partition):
            return Unmoved(super().compile(partition))

    device = Boasting("boasting")
    assert disabled_after(device, "rebound_executable_follows_its_regions") == ["device:rebind"]
    step = ct.jit(lambda x: x + 1, device)
    results = [step(ct.full(2**18, value, device=device)) for value in (1.0, 2.0, 3.0)]
    assert [np.asarray(each)[-1] for each in results] == [2, 3, 4]
