"""Puts one mutant to the suite, and then to the programs that it breaks.

To be quick, it runs only cases of the mutant's own op that the mutation can touch, and the others count as the passes
that they are without it. It stops soon after the first catch, unless a program is then still wrong.
"""

import contextlib
import io
import shutil
from dataclasses import replace
from typing import NamedTuple

import crosstie as ct
from benchmarks.mutants.mutant import OPS
from benchmarks.mutants.witnesses import Witness
from crosstie.conformance.errors import Declined
from crosstie.conformance.evidence.merging import merged
from crosstie.conformance.harness.catalogue import Stage, catalogue
from crosstie.conformance.harness.traced import Bench
from crosstie.conformance.harness.variants import trials_of
from crosstie.conformance.running.execution import Job
from crosstie.conformance.running.supervisor import Worker
from crosstie.core.contract import certificates
from crosstie.core.contract.capabilities import SPECIAL_VALUES, tags_of
from crosstie.core.contract.certificates import FAILURES, Check, Result

_ATTEMPTS = 6
_FURTHER_CASES, _FURTHER_BYTES = 12, 2**21
_BATCH_CASES, _BATCH_BYTES = 16, 2**19


class Known(NamedTuple):
    """A case, as the device without a mutation runs it."""

    passed: Result
    nodes: list
    nbytes: int
    special: bool


class Outcome(NamedTuple):
    caught: bool
    """A case of the suite failed."""
    right_by_certificate: bool
    right: bool
    """With the certificate and the check on first use, as a user runs it. Refusing to run counts as right."""


def survey(device, quick=False, ops=OPS):
    """The cases of each primitive that the device runs natively, and under "" those of the contract."""
    known = {op: [] for op in ("", *ops)}
    for case in catalogue(device, quick):
        passed = Result(case.id, case.feature, "pass", "native")
        if case.family.stage is Stage.CONTRACT and "another_thread" not in case.id and "process_exits" not in case.id:
            known[""].append(Known(passed, [], case.parameters.get("size", 0), False))
        elif case.feature in ops and case.family.traced and case.family.stage is Stage.OPS:
            bench = Bench(device, case.rng())
            with contextlib.suppress(Declined):
                graph = bench.record(case.family.function, **case.parameters)
                hostile, bench.hostile = bench.hostile, False
                trials = trials_of(bench, graph)
                if not trials[0].original:
                    nodes, special = [node for trial in trials for node in trial.nodes], bench.special or hostile
                    tags = [tags_of(node, node.kernel) | ({SPECIAL_VALUES} if special else set()) for node in nodes]
                    passed = passed._replace(checks=tuple(Check(" ".join(sorted(each)), "pass") for each in tags))
                    known[case.feature].append(Known(passed, nodes, trials[0].nbytes * (8 if hostile else 1), special))
    return known


def broken_by(mutant, subject, rng):
    """A program that the mutant breaks, with its right results. None if no attempt finds one."""
    for attempt in range(_ATTEMPTS if mutant.op and mutant.when.hints.get("length", 0) <= 2**21 else 1):
        witness = Witness(mutant, rng, attempt)
        try:
            wanted = witness.run(subject(), certified=False)
        except ct.TraceError:
            return None
        if not witness.agree(witness.run(subject(mutant), certified=False), wanted):
            return witness, wanted
    return None


def _batches(cases):
    batch = []
    for each in cases:
        batch.append(each)
        if len(batch) == _BATCH_CASES or sum(known.nbytes for known in batch) > _BATCH_BYTES or not each.nodes:
            yield batch
            batch = []
    yield batch


def _results(device, batch):
    return Worker(device).run(Job(tuple(each.passed.case for each in batch))) if batch else []


def _is_right(device, results, witness, wanted, check):
    certificates.update(device, lambda earlier: merged(None, device, results, rows=False))
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            return witness.agree(witness.run(device, check=check), wanted)
    except ct.DeviceUnavailable:
        return True


def measure(mutant, subject, known, witness, wanted):
    device, cases = subject(mutant), known[mutant.op]
    device.info = replace(device.info, description=str(mutant))
    touched = [each for each in cases if not mutant.op or any(map(mutant.touches, each.nodes))]
    touched.sort(key=lambda each: ("values" in mutant.when.hints and not each.special, each.nbytes))
    results = {each.passed.case: each.passed for each in cases}
    for each in touched:
        del results[each.passed.case]

    def run(some):
        """Gives whether any failed."""
        found = _results(device, some)
        results.update((result.case, result) for result in found)
        return any(result.outcome in FAILURES for result in found)

    def left():
        return [each for each in touched if each.passed.case not in results]

    try:
        caught = any(map(run, _batches(touched)))
        cheap = [each for each in left() if each.nbytes < _FURTHER_BYTES]
        run(cheap[:: len(cheap) // _FURTHER_CASES + 1])
        if _is_right(device, results.values(), witness, wanted, check=False):
            return Outcome(caught, True, True)
        if left():
            for batch in _batches(left()):
                run(batch)
            if _is_right(device, results.values(), witness, wanted, check=False):
                return Outcome(caught, True, True)
        return Outcome(caught, False, _is_right(device, results.values(), witness, wanted, check=True))
    finally:
        shutil.rmtree(certificates.path_of(device).parent, ignore_errors=True)
