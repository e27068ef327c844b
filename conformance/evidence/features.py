"""Sums results up as the rows of the matrix."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from crosstie.conformance.evidence.diagnosis import explain
from crosstie.conformance.harness.catalogue import GROUPS, Case
from crosstie.core.contract.certificates import FAILURES, Feature, Finding, Result

_MOST_CASES = 5


def _state(result: Result, disabled: Sequence[Finding]) -> tuple[str, list[Finding]]:
    """A case that passed is still disabled when every kernel that could run it is."""
    against = [
        [each for each in disabled if set(each.tags.split()) <= set(check.tags.split())] for check in result.checks
    ]
    found = [each for findings in against for each in findings]
    if result.outcome in FAILURES and not found:
        return "disabled", [Finding("disabled", "", result.message, (result.case,))]
    if found:
        return "disabled" if all(against) or result.route == "decomposed" else result.route, found
    return result.route or result.outcome, []


def _boundary(status: str, inside: Sequence[Result], outside: Sequence[Result]) -> list[Finding]:
    limits = []
    for tags in explain(*([frozenset(result.tags.split()) for result in side] for side in (inside, outside))):
        cited = [result for result in inside if tags <= set(result.tags.split())]
        taken_in = sum(tags <= set(result.tags.split()) for result in outside)
        reason = cited[0].message or "it runs as simpler ops, or on rearranged copies of its operands"
        reason += f" ({len(cited)} of the {len(cited) + taken_in} such cases)" if taken_in else ""
        limits.append(Finding(status, " ".join(sorted(tags)), reason, tuple(r.case for r in cited[:_MOST_CASES])))
    return limits


def feature_of(name: str, group: str, results: Sequence[Result], disabled: Sequence[Finding]) -> Feature:
    by_state: dict[str, list[Result]] = defaultdict(list)
    limits: list[Finding] = []
    for result in results:
        if result.outcome != "not run":
            state, findings = _state(result, disabled)
            by_state[state].append(result)
            limits += findings
    rate, unit = next(((result.rate, result.unit) for result in results if result.rate), (0.0, ""))
    if len(by_state) <= 1 and (not limits or "disabled" in by_state):
        status = next(iter(by_state), "untested")
        if status == "unsupported":
            limits = [Finding(status, "", results[0].message, (results[0].case,))]
        return Feature(name, group, status, tuple(dict.fromkeys(limits)), rate, unit)
    for status in by_state.keys() & {"decomposed", "unsupported"}:
        outside = [result for other, found in by_state.items() if other != status for result in found]
        limits += _boundary(status, by_state[status], outside)
    return Feature(name, group, "partial", tuple(sorted(set(limits))), rate, unit)


def _op_of(case: Case) -> str:
    """The case's row without its type. Rows that differ only in type, such as `linear f16`, are siblings."""
    return case.family.feature.format(**{**case.parameters, "dtype": ""})


def _within_tested_limits(feature: Feature, results: Sequence[Result], siblings: Sequence[Feature]) -> Feature:
    """A row is not called native for a class of work that it never tried, and that a sibling does not run natively."""
    tried = [set(result.tags.split()) for result in results if result.outcome != "not run"]
    doubts: dict[str, Finding] = {}
    for sibling in siblings if feature.status == "native" else ():
        for limit in sibling.limits:
            tags = set(limit.tags.split())
            of_one_type = any(tag.startswith("dtype:") for tag in tags)
            if tags and not of_one_type and not any(tags <= each for each in tried):
                reason = f"no case tried this, and on {sibling.name} it is {limit.status}"
                doubts.setdefault(limit.tags, Finding("untested", limit.tags, reason, limit.cases[:1]))
    return feature._replace(status="partial", limits=tuple(doubts.values())) if doubts else feature


def features_of(
    cases: Sequence[Case], results: Mapping[str, Result], disabled: Sequence[Finding]
) -> tuple[Feature, ...]:
    groups = {each.feature: each.family.group for each in reversed(cases)}
    by_feature: dict[str, list[Result]] = {each.feature: [] for each in cases}
    for result in results.values():
        by_feature.get(result.feature, []).append(result)
    features = [feature_of(name, groups[name], found, disabled) for name, found in by_feature.items()]
    kinds = {each.feature: _op_of(each) for each in cases}
    siblings: dict[str, list[Feature]] = defaultdict(list)
    for feature in features:
        siblings[kinds[feature.name]].append(feature)
    features = [_within_tested_limits(each, by_feature[each.name], siblings[kinds[each.name]]) for each in features]
    return tuple(sorted(features, key=lambda feature: GROUPS.index(feature.group)))
