"""What the check on first use takes as evidence, and what it tries."""

from dataclasses import dataclass

import numpy as np
import pytest

import crosstie as ct
from crosstie.backends import fuse, ops, rule
from crosstie.conformance.certify import Options, run_suite
from crosstie.conformance.first_use import checking
from crosstie.conformance.first_use.ledger import Ledger
from crosstie.conformance.first_use.resemblance import likeness
from crosstie.core.contract import certificates
from crosstie.core.contract.certificates import Identity
from crosstie.core.graph import Op
from crosstie.core.tracing.emit import emit
from tests.backends.test_public_surface import map_into_sum
from tests.conformance.faults import FAULTS
from tests.conformance.planted import Fault, Good
from tests.conformance.test_planted_faults import is_right


@pytest.fixture(autouse=True)
def checks(monkeypatch, cache):
    """The likenesses that each check is given."""
    monkeypatch.delenv("CROSSTIE_CHECK", raising=False)
    given, check_nodes = [], checking.check_nodes

    def noting(device, contract, nodes):
        given.append(set(nodes))
        return check_nodes(device, contract, nodes)

    monkeypatch.setattr(checking, "check_nodes", noting)
    return given


def like(function, *shapes):
    plan = ct.jit(function, Good(), check=False).plan(*(np.zeros(shape, np.float32) for shape in shapes))
    return [likeness(node) for node in plan.graph.nodes]


def scan(x):
    return ct.cumulative_sum(x, -1)


@pytest.mark.parametrize("other", [(1, 5, 33), (9, 33), (5, 65), (5, 34), (5, 40), (33, 5)])
def test_rank_magnitude_and_remainder_each_tell_nodes_apart(other):
    assert like(scan, (5, 33)) == like(scan, (7, 35)) != like(scan, other)


def test_long_axes_are_told_apart_within_a_power_of_two():
    assert like(scan, 33001) == like(scan, 40001) != like(scan, 60001)


def test_formulas_are_told_apart_by_their_steps_and_their_special_constants():
    plain = like(lambda x: x * 3 + x, 5)
    assert plain == like(lambda x: x * 5 + x, 5)
    assert like(lambda x: x * 0 + x, 5) != plain != like(lambda x: (x + 3) * x, 5)


def test_a_program_at_every_length_is_checked_a_few_times_and_then_never(checks):
    device = Good()
    for _ in range(2):
        for length in range(1, 129):
            ct.jit(scan, device).plan(np.zeros((2, length), np.float32))
        assert len(checks) == 29


@pytest.mark.parametrize(
    "name",
    [
        "times_zero_is_folded",
        "index_has_16_bits",
        pytest.param("loop_stops_after_65535_turns", marks=pytest.mark.slow),
        pytest.param("long_sums_are_serial", marks=pytest.mark.slow),
        pytest.param("product_skips_zeros_of_its_first_operand", marks=pytest.mark.slow),
        pytest.param("sixth_axis_is_not_walked", marks=pytest.mark.slow),
        pytest.param("copy_flushes_subnormals", marks=pytest.mark.slow),
    ],
)
def test_first_use_stops_a_fault_that_passes_on_other_nodes_did_not_show(name):
    fault = FAULTS[name]
    device, op = fault.devices()[0], fault.within.split()[0].removeprefix("op:")
    family = "map_layout" if op == "map" else op
    passing = run_suite(device, Options(cases=(family, f"{family}/n=1000", f"{family}/n=37"), supervised=False))
    assert {result.outcome for result in passing.results} == {"pass"}
    assert is_right(fault, device)
    assert certificates.disabled_on(device)


@pytest.mark.parametrize("error, stated, kept", [(0, None, True), (1e-3, None, False), (1e-3, 1e-2, True)])
def test_an_op_of_the_users_own_is_judged_by_its_oracle_and_its_tolerance(error, stated, kept):
    @dataclass(frozen=True)
    class Cube(Op):
        name = "cube"

        def decompose(self, x):
            return x * x * x

        def oracle(self, x):
            return x**3

        def tolerance(self, result, x):
            return stated and stated * abs(result)

    device = Good()
    device.fault = Fault(
        "", None, "", lambda node: node.op.name == "cube", lambda k: k.write(k.read(0) ** 3 * (1 + error))
    )
    plan = ct.jit(lambda x: emit(Cube(), [x], x.shape, x.dtype), device).plan(np.ones(40, np.float32))
    assert (plan.graph.nodes[0].op.name == "cube") == kept


def test_fused_nodes_that_differ_only_in_their_bodies_are_each_checked():
    def function(x):
        return ct.sum(ct.sin(x), -1), ct.sum(ct.cos(x), -1)

    def has_a_sine(node):
        return isinstance(node.op, ops.Fused) and "sin" in node.body[0].op.expr.functions

    x, device = np.ones((3, 8), np.float32), Good()
    device.rules, device.fault = [map_into_sum], Fault("", None, "", has_a_sine, lambda kernel: kernel.write(0))
    np.testing.assert_allclose(ct.jit(function, device)(x)[0], np.sin(x).sum(-1), rtol=1e-6)
    assert certificates.disabled_on(device)


def test_fused_nodes_that_differ_only_in_a_layout_inside_them_are_each_checked(checks):
    @rule(ops.Reduce, example=map_into_sum.example)
    def any_map_into_sum(node, graph):
        return fuse("map_sum", [*graph.writers(node.inputs[0]), node], graph)

    def function(x, y):
        return ct.sum(ct.sin(x), -1), ct.sum(ct.sin(y).T, -1)

    device = Good()
    device.rules = [any_map_into_sum]
    plan = ct.jit(function, device, rules_off=["maps_into_reduction"]).plan(*np.ones((2, 8, 8), np.float32))
    assert [node.op.name for node in plan.graph.nodes] == ["fused", "fused"]
    assert checks == [set(map(likeness, plan.graph.nodes))] and len(checks[0]) == 2


def test_a_node_whose_operands_share_memory_is_checked_beside_one_whose_do_not(checks):
    x = np.ones((3, 8), np.float32)
    plan = ct.jit(lambda x, y: (x @ x.T, x @ y.T), Good()).plan(x, x + 1)
    assert checks == [set(map(likeness, plan.graph.nodes))] and len(checks[0]) == 2


def test_the_ledger_is_shared_between_processes_and_holds_only_for_its_identity(tmp_path):
    path, identity = tmp_path / "new" / "passed", Identity("a", "ünusual\ncard")
    first, second = Ledger(path, identity), Ledger(path, identity)
    first.add({"x"})
    second.add({"y"})
    assert first.lacks({"x", "y", "z"}) == {"z"}
    assert Ledger(path, identity._replace(driver="2")).lacks({"x"}) == {"x"}
    path.write_bytes(b"\xff" + path.read_bytes())
    assert Ledger(path, identity).lacks({"x"}) == {"x"}


def test_a_run_of_small_programs_shares_one_worker(planted, monkeypatch):
    from crosstie.conformance.running.supervisor import ProcessWorker

    starts, start = [], ProcessWorker._start
    monkeypatch.setattr(ProcessWorker, "_start", lambda worker: starts.append(worker) or start(worker))
    monkeypatch.setattr(checking, "_LINGER_SECONDS", 600)
    device = planted()
    try:
        for length in (3, 30, 300):
            ct.jit(scan, device).plan(np.zeros(length, np.float32))
    finally:
        checking._end_workers()
    assert len(starts) == 1
