"""Turns failures into the classes of work to disable.

Failures are grouped by op and kernel. Within a group the answer is the shortest description of which checks failed:
naming a tag has a price, and so has every pass that a class takes in. A tag therefore narrows a class only when it
spares enough passes to be more than coincidence.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from crosstie.core.contract.capabilities import LENGTHS, SPECIAL_VALUES, Disabled
from crosstie.core.contract.certificates import FAILURES, WHOLE_DEVICE, Check, Finding, Result

Tags = frozenset[str]
_CLASS_BITS, _TAG_BITS = 2.0, 4.0
_KINDS = ("rule", "function", "dtype", "precision", "mode", "weights", "layout", "alignment", "depth", "extent")
_ABOUT_VALUES = ("op:", "kernel:", "rule:", "function:", "dtype:", "precision:")
_MOST_CASES = 20


def _rank(tag: str) -> tuple[int, int, str]:
    """Of tags that explain equally well, the first is taken: the likelier kind, and then the lower limit."""
    kind, _, value = tag.partition(":")
    return _KINDS.index(kind) if kind in _KINDS else len(_KINDS), LENGTHS.get(value.removeprefix("over_"), 0), tag


def explain(chosen: Sequence[Tags], others: Sequence[Tags]) -> list[Tags]:
    """Classes that hold all of `chosen`, and few of `others`."""
    members: dict[str, int] = defaultdict(int)
    for place, tags in enumerate((*chosen, *others)):
        for tag in tags:
            members[tag] |= 1 << place
    wanted, everything = (1 << len(chosen)) - 1, (1 << len(chosen) + len(others)) - 1

    def holds(tags: Iterable[str]) -> int:
        found = everything
        for tag in tags:
            found &= members[tag]
        return found

    def bits(tags: tuple[str, ...], left: int) -> float:
        hits, misses = (holds(tags) & left).bit_count(), (holds(tags) & ~wanted).bit_count()
        return _CLASS_BITS + _TAG_BITS * len(tags) + math.log2((hits + misses + 1) * math.comb(hits + misses, hits))

    useful = sorted((tag for tag in members if members[tag] & wanted and members[tag] != everything), key=_rank)
    candidates = [c for size in range(3) for c in itertools.combinations(useful, size) if holds(c) & wanted]
    best: tuple[float, list[tuple[str, ...]]] = (math.inf, [])
    taken: list[tuple[str, ...]] = []
    left, spent = wanted, 0.0
    # Take the class that explains most cheaply, again and again, and at each point try one class for all the rest.
    while left and spent < best[0]:
        closing = min((c for c in candidates if not left & ~holds(c)), key=lambda c: bits(c, left))
        if spent + bits(closing, left) < best[0]:
            best = spent + bits(closing, left), [*taken, closing]
        open_ones = (c for c in candidates if holds(c) & left)
        step = min(open_ones, key=lambda c: bits(c, left) / (holds(c) & left).bit_count())
        taken, spent, left = [*taken, step], spent + bits(step, left), left & ~holds(step)
    return _widest(map(frozenset, best[1]))


def _widest(classes: Iterable[Tags]) -> list[Tags]:
    found = list(dict.fromkeys(classes))
    return [tags for tags in found if not any(other < tags for other in found)]


def _anchor(tags: Tags) -> Tags:
    if any(tag.startswith("op:") for tag in tags):
        kernel = any(tag.startswith("kernel:") for tag in tags)
        return frozenset(
            tag for tag in tags if tag.startswith(("op:", "kernel:")) or (tag[:5] == "mode:" and not kernel)
        )
    return tags


def _about_values(failed: Sequence[Tags], passed: Sequence[Tags]) -> list[Tags]:
    """Classes for failures on unusual values. Passes on ordinary ones are weak evidence, so alike ones count once."""

    def coarse(checks: Iterable[Tags]) -> list[Tags]:
        return [frozenset(tag for tag in tags if tag.startswith(_ABOUT_VALUES)) for tags in checks]

    chosen, tried = coarse(failed), [tags for tags in passed if SPECIAL_VALUES in tags]
    classes = []
    for tags in explain(chosen, [tags for tags in dict.fromkeys(coarse(passed)) if tags not in chosen]):
        functions = {tag for each in chosen if tags <= each for tag in each if tag.startswith("function:")}
        # One function is to blame when it is the only one that failed, and another was tried on such values too.
        alone = len(functions) == 1 and all(functions <= each for each in chosen if tags <= each)
        classes.append(tags | functions if alone and any(not functions <= each for each in tried) else tags)
    return classes


def _classes(failed: Sequence[tuple[Tags, str]], passed: Sequence[Tags]) -> list[Tags]:
    if any(outcome == "flaky" for _, outcome in failed):
        # A pass proves nothing about a kernel that fails only sometimes.
        return [frozenset()]
    plain = [tags for tags, _ in failed if SPECIAL_VALUES not in tags]
    classes = explain(plain, passed) if plain else []
    odd = [tags for tags, _ in failed if not any(found <= tags for found in classes)]
    classes += _about_values(odd, passed) if odd else []
    classes = _widest(classes)
    for tags in list(classes):
        # A class that was chosen for a few failures may hold none that the others do not.
        if all(any(other <= each for other in classes if other != tags) for each, _ in failed):
            classes.remove(tags)
    for tags in list(classes):
        larger = tags - {"size:large"} | {"size:huge"}
        if "size:large" in tags and not any(larger <= each for each in passed):
            classes.append(larger)
    return _widest(classes)


def _without_bystanders(results: Sequence[Result]) -> Iterator[Result]:
    """A program that fails only as a whole blames all its kernels, unless one of them is known to be flaky."""

    def of_whole_program(check: Check) -> bool:
        return check.outcome in FAILURES and [tag.partition(":")[0] for tag in check.tags.split()] == ["kernel", "op"]

    checks = (check for result in results for check in result.checks if check.outcome == "flaky")
    flaky = {" ".join(sorted(_anchor(frozenset(each.tags.split())))) for each in checks if not of_whole_program(each)}
    for result in results:
        blamed = set(filter(of_whole_program, result.checks)) if flaky else set()
        bystanders = {check for check in blamed if check.tags not in flaky}
        kept = tuple(check for check in result.checks if check not in bystanders) if bystanders < blamed else None
        yield result if kept is None else result._replace(checks=kept)


def diagnose(results: Iterable[Result]) -> tuple[Finding, ...]:
    failed: dict[Tags, list[tuple[Tags, str, Result]]] = defaultdict(list)
    passed: list[str] = []
    for result in _without_bystanders(list(results)):
        for check in result.checks:
            if check.outcome not in FAILURES:
                passed.append(check.tags)
            elif tags := frozenset(check.tags.split()):
                failed[_anchor(tags)].append((tags, check.outcome, result))
    passes: dict[Tags, list[Tags]] = defaultdict(list)
    for tags in (frozenset(each.split()) for each in passed) if failed else ():
        passes[_anchor(tags)].append(tags)
    findings = []
    for anchor, failures in failed.items():
        classes = _classes([(tags, outcome) for tags, outcome, _ in failures], passes[anchor])
        for tags in (anchor | narrower for narrower in classes):
            cited = [result for seen, _, result in failures if tags <= seen] or [result for _, _, result in failures]
            cases = sorted({result.case for result in cited}, key=lambda case: (len(case), case))
            outcome = next(result.outcome for result in cited if result.case == cases[0])
            words = " ".join(sorted(tags))
            reason = f"{words} is disabled, because the case {cases[0]} failed ({outcome})"
            findings.append(Finding("disabled", words, reason, tuple(cases[:_MOST_CASES])))
    # Every other failure may follow from a broken copy.
    return tuple(sorted([each for each in findings if each.tags == WHOLE_DEVICE] or findings))


def as_disabled(findings: Iterable[Finding]) -> tuple[Disabled, ...]:
    return tuple(Disabled(frozenset(each.tags.split()), each.reason) for each in findings)
