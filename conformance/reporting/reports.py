"""A run as text, JSON and JUnit, and against a baseline."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from crosstie.conformance.cases.models import OWN_MODELS
from crosstie.conformance.errors import UsageError
from crosstie.conformance.harness.trials import UNJUDGED
from crosstie.conformance.reporting import sources
from crosstie.conformance.reporting.text import printable
from crosstie.conformance.reporting.waivers import Waiver, unexpected_pass, waiver_for
from crosstie.conformance.running.session import Run
from crosstie.core.contract import certificates
from crosstie.core.contract.certificates import FAILURES, OUTCOMES, Identity, Result

VERSION = 1


class Baseline(NamedTuple):
    """An earlier run of one device."""

    backend: str
    description: str
    cases: Mapping[str, str]
    """Each case's outcome, or its route when it passed."""
    rates: Mapping[str, float]


def line(result: Result) -> str:
    return printable(f"{result.outcome.upper():7} {result.case}" + (f": {result.message}" if result.message else ""))


def _state(result: Result) -> str:
    return result.route if result.outcome == "pass" else result.outcome


def _rates(results: Iterable[Result]) -> dict[str, float]:
    return {result.case: result.rate for result in results if result.rate}


def _recorded(record: Any) -> Baseline:
    backend, description, cases = record["backend"], record.get("description", ""), dict(record["cases"])
    if not all(isinstance(each, str) for each in (backend, description, *cases.values())):
        raise TypeError
    rates = {case: float(rate) for case, rate in dict(record.get("rates", {})).items()}
    return Baseline(backend, description, cases, rates)


def read_baseline(path: Path) -> list[Baseline]:
    """From a certificate, or from what `conform --json` printed."""
    try:
        if path.suffix != ".gz" and isinstance(records := json.loads(path.read_bytes()), list):
            return list(map(_recorded, records))
    except OSError as error:
        raise UsageError(f"cannot read the baseline {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"the baseline {path} is neither a certificate nor the output of `conform --json`") from None
    certificate = sources.read(path)
    cases = {case: _state(result) for case, result in certificate.results.items()}
    # Version 1 has no limits, and timed its cases in another way.
    rates = _rates(certificate.results.values()) if certificate.limits else {}
    return [Baseline(*certificate.identity[:2], cases, rates)]


def baseline_for(identity: Identity, baselines: Sequence[Baseline]) -> Baseline | None:
    """That of the same hardware or, failing that, of any under the same backend."""
    alike = [each for each in baselines if each.backend == identity.backend]
    return max(alike, key=lambda each: each.description == identity.description, default=None)


@dataclass
class Report:
    device: str
    run: Run
    seconds: float
    waivers: Sequence[Waiver]
    baseline: Baseline | None = None
    slowdown: float | None = None
    """The percentage of a baseline's rate that a case may lose."""

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(result.outcome for result in self.run.results)
        return {outcome: found[outcome] for outcome in OUTCOMES}

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.run.results if result.outcome in FAILURES]

    def waiver(self, result: Result) -> Waiver | None:
        return waiver_for(result, self.run.certificate.identity, self.waivers)

    def objection(self, result: Result) -> str:
        """Why a case fails the run although the device did nothing wrong in it. Empty for most."""
        if unexpected_pass(result, self.run.certificate.identity, self.waivers):
            return "it passes, but is listed as an expected failure"
        unjudged = result.message.startswith(UNJUDGED) and result.case not in self.run.drawn
        return result.message if unjudged else ""

    @property
    def objections(self) -> dict[str, str]:
        return {result.case: objection for result in self.run.results if (objection := self.objection(result))}

    def changes(self, better: bool) -> list[str]:
        """Cases that do better, or worse, than in the baseline. Losing a native kernel, or a pass, is worse."""
        ranks = {"native": 3, "decomposed": 2, "unsupported": 1} | dict.fromkeys(FAILURES, 0)
        before = self.baseline.cases if self.baseline else {}
        pairs = [(r.case, before.get(r.case, ""), _state(r)) for r in self.run.results]
        pairs = [pair for pair in pairs if not (self.run.interrupted and pair[2] == "not run")]

        def gain(old: str, new: str) -> int:
            if new == "not run":
                return -(old in ("native", "decomposed"))
            return ranks[new] - ranks[old] if old in ranks and new in ranks else 0

        moved = [f"{case}: {old} -> {new}" for case, old, new in pairs if gain(old, new) * (1 if better else -1) > 0]
        return moved if better else moved + self._slowdowns()

    def _slowdowns(self) -> list[str]:
        if self.slowdown is None:
            return []
        before = self.baseline.rates if self.baseline else {}
        timed = [(result, before[result.case]) for result in self.run.results if result.rate and result.case in before]
        if not timed:
            return ["no case has a rate in both runs, so --slowdown has nothing to compare"]
        slower = [(result, old) for result, old in timed if result.rate < old * (1 - self.slowdown / 100)]
        return [f"{result.case}: {old:.3g} -> {result.rate:.3g} {result.unit}" for result, old in slower]

    @property
    def failed(self) -> bool:
        disqualified = self.run.certificate.disqualified
        excused = all(map(self.waiver, self.failures))
        return bool(disqualified or self.changes(better=False) or self.objections or not excused)

    def as_json(self) -> dict[str, Any]:
        certificate = self.run.certificate
        failures = [
            {name: getattr(result, name) for name in ("case", "outcome", "message", "repeat")}
            | {"waived": bool(self.waiver(result))}
            for result in self.failures
        ]
        by_hand = [{"tags": tags.split(), "reason": "disabled by hand", "cases": []} for tags in self.run.by_hand]
        found = [
            {"tags": each.tags.split(), "reason": each.reason, "cases": each.cases} for each in certificate.disabled
        ]
        return {
            "version": VERSION,
            "device": self.device,
            "backend": certificate.identity.backend,
            "description": certificate.identity.description,
            "seconds": round(self.seconds, 1),
            "counts": self.counts,
            "disabled": found + by_hand,
            "disqualified": bool(certificate.disqualified),
            "failures": failures,
            "objections": self.objections,
            "interrupted": self.run.interrupted,
            "regressions": self.changes(better=False),
            "improvements": self.changes(better=True),
            "cases": {result.case: _state(result) for result in self.run.results},
            "rates": _rates(self.run.results),
        }

    def lines(self) -> Iterator[str]:
        certificate, results = self.run.certificate, self.run.certificate.results
        counts = ", ".join(f"{count} {outcome}" for outcome, count in self.counts.items() if count)
        decomposed = sum(_state(result) == "decomposed" for result in self.run.results)
        note = f" ({decomposed} of the passes decomposed)" if decomposed else ""
        yield f"{self.device} ({certificate.identity.description}): {counts}{note} in {self.seconds:.0f} s"
        for result in (result for result in self.run.results if result.feature == OWN_MODELS):
            yield f"  the model: {result.message}"
        for finding in certificate.disabled:
            first = results[finding.cases[0]]
            smallest = self.run.shrunk.get(first.case, first)
            waiver = self.waiver(first)
            yield f"  {'DISQUALIFIED by' if finding.tags == certificates.WHOLE_DEVICE else 'disabled:'} {finding.tags}"
            yield f"    {line(smallest)}" + " (from before a change; not retested)" * first.stale
            yield f"    waived: {waiver.fault}" if waiver else f"    repeat: {first.repeat}"
        for result in self.failures:
            if not any(check.outcome in FAILURES for check in result.checks):
                yield f"  failed, and no route avoids it: {line(result)}"
                yield f"    repeat: {result.repeat}"
        yield from (f"  {case}: {objection}" for case, objection in self.objections.items())
        if self.run.interrupted:
            yield "  the run was stopped; with --resume, it goes on from here"
        yield from (f"  disabled by hand: {tags}" for tags in self.run.by_hand)
        yield from (f"  worse than the baseline: {change}" for change in self.changes(better=False))
        yield from (f"  better than the baseline: {change}" for change in self.changes(better=True))
        needed = {self.waiver(result) for result in results.values()}
        for waiver in self.waivers if self.run.complete else ():
            if waiver.concerns(certificate.identity) and waiver not in needed and not waiver.case:
                yield f"  the waiver for {waiver.tags} is no longer needed"


def never_run(reports: Sequence[Report]) -> list[str]:
    """Cases that every device skipped, and that therefore showed nothing."""
    results = [result for report in reports for result in report.run.results]
    ran = {result.case for result in results if result.outcome not in ("unsupported", "not run")}
    return sorted({result.case for result in results} - ran)


def junit(reports: Sequence[Report]) -> bytes:
    root = ElementTree.Element("testsuites", name="crosstie conform")
    for report in reports:
        name = printable(report.device)
        suite = ElementTree.SubElement(root, "testsuite", name=name, time=f"{report.seconds:.1f}")
        totals = Counter({"tests": len(report.run.results), "failures": 0, "errors": 0, "skipped": 0})
        for result in report.run.results:
            test = ElementTree.SubElement(suite, "testcase", classname=f"{name}.{result.feature}", name=result.case)
            if objection := report.objection(result):
                ElementTree.SubElement(test, "failure", type=result.outcome, message=printable(objection))
                totals["failures"] += 1
            if objection or result.outcome == "pass":
                continue
            waiver = report.waiver(result)
            skipped = waiver or result.outcome not in FAILURES
            kind = "skipped" if skipped else "error" if result.outcome in ("crash", "timeout") else "failure"
            message = printable(f"waived: {waiver.fault}" if waiver else result.message)
            ElementTree.SubElement(test, kind, type=result.outcome, message=message).text = printable(result.repeat)
            totals[kind if skipped else kind + "s"] += 1
        suite.attrib |= {key: str(count) for key, count in totals.items()}
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))
