"""Adds fresh results to a certificate."""

import shlex
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from crosstie.conformance.evidence.diagnosis import diagnose
from crosstie.conformance.evidence.features import features_of
from crosstie.conformance.evidence.identity import identity_of
from crosstie.conformance.harness.catalogue import catalogue
from crosstie.conformance.harness.peers import twins_of
from crosstie.core.contract.certificates import FAILURES, Certificate, Check, Finding, Result
from crosstie.core.contract.device import Device
from crosstie.core.contract.limits import Limits

INVALID = "it is not a valid case"


def is_invalid(result: Result) -> bool:
    return result.outcome == "not run" and result.message.startswith(INVALID)


def failed_checks(result: Result) -> list[Check]:
    return [check for check in result.checks if check.outcome in FAILURES and check.tags]


def _failing(result: Result) -> list[set[str]]:
    return [set(check.tags.split()) for check in failed_checks(result)]


def _after_retest(old: Result | None, new: Result, device: Device) -> Result:
    """What a failure disabled stays so until the card that failed does better."""
    if old is None or (new.outcome != "not run" and old.outcome not in FAILURES):
        return new
    if new.outcome in FAILURES:
        return new if _failing(new) else new._replace(checks=(*new.checks, *old.checks))
    if new.outcome == "not run" or any(twin.name in shlex.split(old.repeat) for twin in twins_of(device)):
        return old
    return new


def _still_disabled(earlier: Sequence[Finding], stale: Sequence[Result]) -> list[Finding]:
    """The classes of failures from before a change. The passes that narrowed them are gone, so they are carried."""
    carried = []
    for finding in earlier:
        cases = [r.case for r in stale if any(set(finding.tags.split()) <= tags for tags in _failing(r))]
        if cases := cases or [each.case for each in stale if each.case in finding.cases]:
            carried.append(finding._replace(cases=tuple(cases[: len(finding.cases)])))
    # A disqualified device's certificate names no other class.
    covered = [set(finding.tags.split()) for finding in carried]
    hidden = (r for r in stale if any(not any(each <= tags for each in covered) for tags in _failing(r)))
    return [*carried, *diagnose(hidden)]


def merged(
    earlier: Certificate | None, device: Device, fresh: Iterable[Result], complete: bool = False, rows: bool = True
) -> Certificate:
    """Passes last while the identity does. A failure, and the class that it disabled, lasts until it is retested.

    After a `complete` run, a failure that was not retested belongs to a case that no longer exists.
    """
    identity, results = identity_of(device), dict(earlier.results) if earlier else {}
    if earlier and earlier.identity != identity:
        results = {case: r._replace(stale=True) for case, r in results.items() if r.outcome in FAILURES}
    fresh = list(fresh)
    if complete:
        retested = {each.case for each in fresh}
        results = {case: r for case, r in results.items() if case in retested or r.outcome not in FAILURES}
    for result in fresh:
        results[result.case] = _after_retest(results.get(result.case), result, device)
        if is_invalid(result):
            del results[result.case]
    stale = [result for result in results.values() if result.stale]
    disabled = {each.tags: each for each in diagnose(result for result in results.values() if not result.stale)}
    for finding in _still_disabled(earlier.disabled, stale) if earlier and stale else ():
        disabled.setdefault(finding.tags, finding)
    findings = tuple(sorted(disabled.values()))
    features = features_of(catalogue(device), results, findings) if rows else ()
    date = datetime.now(UTC).isoformat(timespec="seconds")
    return Certificate(
        identity, device.name, device.info.software, date, results, findings, features, Limits.of(device)
    )
