"""The tool that measures the suite. benchmarks/mutants gives the rate; this shows that it can tell good from bad."""

import random

import pytest

from benchmarks.mutants import generated, scaffold
from benchmarks.mutants.measure import Outcome, broken_by, measure, survey
from benchmarks.mutants.mutant import Condition, Mutant

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("module, subject", [(scaffold, scaffold.Scaffold), (generated, generated.Generated)])
def test_mutants_of_a_scan_break_programs_and_are_routed_round(module, subject, cache, monkeypatch):
    monkeypatch.delenv("CROSSTIE_CHECK", raising=False)
    rng, known = random.Random(0), survey(subject(), quick=True, ops=("cumsum",))
    mutants = [each for each in (module.draw(rng) for _ in range(120)) if each.op == "cumsum"]
    found = [(each, broken_by(each, subject, rng)) for each in mutants if each.when.hints.get("length", 0) < 2**16]
    outcomes = [measure(mutant, subject, known, *broken) for mutant, broken in found if broken]
    assert len(outcomes) >= 4 and all(each.right for each in outcomes)
    assert sum(each.caught for each in outcomes) > len(outcomes) / 2


def test_a_fault_that_no_check_can_meet_is_reported_as_a_survivor(cache, monkeypatch):
    def trips_on_one_value(run, node, arrays, memory):
        run(*arrays)
        arrays[1][arrays[0] == 2049] = 0

    monkeypatch.delenv("CROSSTIE_CHECK", raising=False)
    mutant = Mutant("scaffold", "cumsum", "trips", Condition("", hints={"values": "fine"}), trips_on_one_value)
    known = survey(scaffold.Scaffold(), quick=True, ops=("cumsum",))
    broken = broken_by(mutant, scaffold.Scaffold, random.Random(0))
    assert measure(mutant, scaffold.Scaffold, known, *broken) == Outcome(False, False, False)
