"""Features by devices, as plain data. This is also the JSON form."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from crosstie.conformance.matrix import rows, speeds
from crosstie.conformance.matrix.speeds import Record as Record
from crosstie.core.contract.certificates import FAILURES, Certificate, Feature, Finding, Result
from crosstie.core.fusion.shared import SHARED_RULES

VERSION = 1
_MOST_REASONS = 3


class Status(NamedTuple):
    symbol: str
    meaning: str


STATUSES = {
    "native": Status("●", "Passed, in the device's own kernel."),
    "decomposed": Status("◇", "Passed on this device, as simpler ops or on rearranged operands."),
    "partial": Status("◐", "Native only within the limits that are listed."),
    "unsupported": Status("–", "The device declines it, and says why."),
    "disabled": Status("✕", "Declared, but it failed. The planner avoids it, where it has another route."),
    "untested": Status("?", "No case has run."),
    "inapplicable": Status("·", "A rule that this backend does not have."),
}


def _limit(finding: Finding) -> Record:
    return finding._asdict() | {"tags": finding.tags.split(), "cases": list(finding.cases)}


def _reasons(status: str, results: Sequence[Result]) -> list[Finding]:
    """For a row that is decomposed throughout, what the device said of its cases."""
    cases: dict[str, list[str]] = defaultdict(list)
    for result in results if status == "decomposed" else ():
        if result.route == status:
            cases[result.message or "it runs as simpler ops, or on rearranged operands"].append(result.case)
    commonest = sorted(cases, key=lambda reason: -len(cases[reason]))[:_MOST_REASONS]
    return [Finding(status, "", reason, tuple(cases[reason][:1])) for reason in commonest]


def _cell(feature: Feature, results: Sequence[Result], certificate: Certificate) -> Record:
    # The failure that disables a class may belong to another row.
    cited = (certificate.results.get(case) for limit in feature.limits for case in limit.cases)
    failures = {each.case: each for each in (*results, *cited) if each and each.outcome in FAILURES}
    status, limits = feature.status, feature.limits
    if certificate.disqualified and status not in ("untested", "inapplicable"):
        whole = [finding for finding in certificate.disabled if finding.reason == certificate.disqualified]
        causes = (certificate.results.get(case) for finding in whole for case in finding.cases)
        status, limits, failures = "disabled", tuple(whole), failures | {each.case: each for each in causes if each}
    return {
        "status": status if status in STATUSES else "untested",
        "rate": feature.rate if feature.rate and status != "disabled" else None,
        "unit": feature.unit,
        "counts": dict(Counter(result.outcome for result in results)),
        "limits": [_limit(finding) for finding in limits or _reasons(status, results)],
        "failures": [
            {name: getattr(each, name) for name in ("case", "outcome", "message", "repeat", "stale")}
            for each in failures.values()
        ],
    }


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _verdict(certificate: Certificate, cells: Sequence[Record]) -> str:
    if certificate.disqualified:
        return f"Must not be used: {certificate.disqualified}"
    passes, failures = certificate.counts["pass"], failed(certificate.counts)
    found = Counter(cell["status"] for cell in cells)
    rest = ", ".join(f"{found[name]} {name}" for name in STATUSES if found[name] and name != "inapplicable")
    outcome = f"Failed {_counted(failures, 'case')} and passed {passes:,}" if failures else None
    return f"{outcome or 'Passed ' + _counted(passes, 'case') + ' and failed none'}. Features: {rest or 'none'}."


def _device(certificate: Certificate, label: str, cells: Sequence[Record]) -> Record:
    facts = {name: getattr(certificate, name) for name in ("software", "date", "counts", "disqualified")}
    found = {"verdict": _verdict(certificate, cells), "speed_limits": speeds.limits_of(certificate, cells)}
    return {"label": label} | certificate.identity._asdict() | facts | found


def _labels(certificates: Sequence[Certificate]) -> list[str]:
    backends = [certificate.identity.backend for certificate in certificates]
    return [
        f"{backend} {backends[: place + 1].count(backend)}" if backends.count(backend) > 1 else backend
        for place, backend in enumerate(backends)
    ]


def _column(certificate: Certificate, groups: Mapping[str, str]) -> list[Record]:
    features, results = {each.name: each for each in certificate.features}, rows.results_by_row(certificate)
    lists_rules = any(each.group == "Rules" for each in certificate.features)

    def absent(name: str, group: str) -> Feature:
        # An older certificate lacks the shared rules that came after it, though every backend has them.
        of_another = group == "Rules" and lists_rules and all(rule.name != name for rule in SHARED_RULES)
        return Feature(name, group, "inapplicable" if of_another else "untested")

    cells = [_cell(features.get(name) or absent(name, groups[name]), results[name], certificate) for name in groups]
    limits = speeds.limits_of(certificate, cells)
    return [cell | {"share": speeds.share_of(cell, limits)} for cell in cells]


def build(certificates: Sequence[Certificate]) -> Record:
    certificates = list(map(rows.with_every_row, certificates))
    groups: dict[str, str] = {}
    for certificate in sorted(certificates, key=lambda each: -len(each.features)):
        for feature in certificate.features:
            # A model's row shows its group only in a certificate that ran it.
            if feature.name not in groups or feature.group == rows.MODELS:
                groups[feature.name] = feature.group
    order = list(dict.fromkeys((*rows.ORDER, *groups.values())))
    groups = dict(sorted(groups.items(), key=lambda row: order.index(row[1])))
    columns = [_column(certificate, groups) for certificate in certificates]
    return {
        "version": VERSION,
        "devices": list(map(_device, certificates, _labels(certificates), columns)),
        "features": [
            {"name": name, "group": group, "description": rows.description(name, group), "cells": cells}
            for (name, group), *cells in zip(groups.items(), *columns, strict=True)
        ],
    }


def figure_of(feature: Record, cell: Record) -> str:
    """What stands beside a status: an ONNX op's share of passes, or a speed."""
    if feature["group"] == rows.ONNX_OPS and cell["counts"]:
        return f"{cell['counts'].get('pass', 0)} of {sum(cell['counts'].values())}"
    return speeds.rate_of(cell)


def failed(counts: dict[str, int]) -> int:
    return sum(counts.get(outcome, 0) for outcome in FAILURES)
