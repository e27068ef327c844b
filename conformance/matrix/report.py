"""Features by devices, as plain data. This is also the JSON form."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from crosstie.core.contract.certificates import FAILURES, Certificate, Feature, Finding, Result

VERSION = 1
Record = dict[str, Any]


class Status(NamedTuple):
    symbol: str
    meaning: str


STATUSES = {
    "native": Status("●", "Passed, in the device's own kernel."),
    "decomposed": Status("◇", "Passed on this device, as simpler ops or on rearranged operands."),
    "partial": Status("◐", "Native only within the limits that are listed."),
    "unsupported": Status("–", "The device declines it, and says why."),
    "disabled": Status("✕", "Declared, but it failed. The scheduler routes round it, where it has another route."),
    "untested": Status("?", "No case has run."),
}


def _limit(finding: Finding) -> Record:
    return finding._asdict() | {"tags": finding.tags.split(), "cases": list(finding.cases)}


def _cell(feature: Feature, results: Sequence[Result], certificate: Certificate) -> Record:
    # The failure that disables a class may belong to another row.
    cited = (certificate.results.get(case) for limit in feature.limits for case in limit.cases)
    failures = {each.case: each for each in (*results, *cited) if each and each.outcome in FAILURES}
    status, limits = feature.status, feature.limits
    if certificate.disqualified and status != "untested":
        whole = [finding for finding in certificate.disabled if finding.reason == certificate.disqualified]
        causes = (certificate.results.get(case) for finding in whole for case in finding.cases)
        status, limits, failures = "disabled", tuple(whole), failures | {each.case: each for each in causes if each}
    return {
        "status": status if status in STATUSES else "untested",
        "rate": feature.rate if feature.rate and status != "disabled" else None,
        "unit": feature.unit,
        "counts": dict(Counter(result.outcome for result in results)),
        "limits": [_limit(finding) for finding in limits],
        "failures": [
            {name: getattr(each, name) for name in ("case", "outcome", "message", "repeat", "stale")}
            for each in failures.values()
        ],
    }


def _device(certificate: Certificate, label: str) -> Record:
    facts = {name: getattr(certificate, name) for name in ("software", "date", "counts", "disqualified")}
    return {"label": label} | certificate.identity._asdict() | facts


def _labels(certificates: Sequence[Certificate]) -> list[str]:
    backends = [certificate.identity.backend for certificate in certificates]
    return [
        f"{backend} {backends[: place + 1].count(backend)}" if backends.count(backend) > 1 else backend
        for place, backend in enumerate(backends)
    ]


def build(certificates: Sequence[Certificate]) -> Record:
    groups: dict[str, dict[str, list[Record]]] = defaultdict(dict)
    for certificate in sorted(certificates, key=lambda each: -len(each.features)):
        for feature in certificate.features:
            groups[feature.group][feature.name] = []
    for certificate in certificates:
        features = {feature.name: feature for feature in certificate.features}
        results: dict[str, list[Result]] = defaultdict(list)
        for result in certificate.results.values():
            results[result.feature].append(result)
        for group, rows in groups.items():
            for name, cells in rows.items():
                cells.append(_cell(features.get(name, Feature(name, group, "untested")), results[name], certificate))
    return {
        "version": VERSION,
        "devices": list(map(_device, certificates, _labels(certificates))),
        "features": [
            {"name": name, "group": group, "cells": cells}
            for group, rows in groups.items()
            for name, cells in rows.items()
        ],
    }


def rate_of(cell: Record) -> str:
    """The measured speed, to three digits or the whole number."""
    rate = cell["rate"]
    return "" if not rate else f"{rate:,.0f} {cell['unit']}" if rate >= 100 else f"{rate:.3g} {cell['unit']}"


def failed(counts: dict[str, int]) -> int:
    return sum(counts.get(outcome, 0) for outcome in FAILURES)
