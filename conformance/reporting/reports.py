"""One device's run: whether it failed, and that as text and JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from crosstie.conformance.cases.models import OWN_MODELS
from crosstie.conformance.harness.launching import UNJUDGED
from crosstie.conformance.reporting.baselines import Baseline, rates_of, state_of
from crosstie.conformance.reporting.text import printable
from crosstie.conformance.reporting.waivers import Waiver, unexpected_pass, waiver_for
from crosstie.conformance.running.session import Run
from crosstie.core.contract import certificates
from crosstie.core.contract.certificates import FAILURES, Result

VERSION = 1


def line(result: Result) -> str:
    return printable(f"{result.outcome.upper():7} {result.case}" + (f": {result.message}" if result.message else ""))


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
        return certificates.count_outcomes(self.run.results)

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
        pairs = [(r.case, before.get(r.case, ""), state_of(r)) for r in self.run.results]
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
            "cases": {result.case: state_of(result) for result in self.run.results},
            "rates": rates_of(self.run.results),
        }

    def lines(self) -> Iterator[str]:
        certificate, results = self.run.certificate, self.run.certificate.results
        counts = ", ".join(f"{count} {outcome}" for outcome, count in self.counts.items() if count)
        decomposed = sum(state_of(result) == "decomposed" for result in self.run.results)
        note = f" ({decomposed} of the passes decomposed)" if decomposed else ""
        yield f"{self.device} ({certificate.identity.description}): {counts}{note} in {self.seconds:.0f} s"
        for result in (result for result in self.run.results if result.feature == OWN_MODELS):
            yield f"  the model: {result.message}"
        for finding in certificate.disabled:
            first = results[finding.cases[0]]
            smallest = self.run.shrunk.get(first.case, first)
            waiver = self.waiver(first)
            yield f"  {'DISQUALIFIED by' if finding.tags == certificates.WHOLE_DEVICE else 'disabled:'} {finding.tags}"
            yield f"    {line(smallest)}" + (" (from before a change; not retested)" if first.stale else "")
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
