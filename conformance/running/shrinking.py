"""Varies a case that failed: to learn which of its tags matter, and to find a simpler one that still fails."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from crosstie.conformance.errors import UsageError
from crosstie.conformance.harness.catalogue import Case, parse
from crosstie.conformance.harness.shapes import simpler_shapes
from crosstie.conformance.running.execution import Job
from crosstie.conformance.running.supervisor import Worker
from crosstie.core.contract.certificates import Result

SECONDS = 20
"""For each of the two searches."""
_MOST_ATTEMPTS = 40
_CHOICES_TRIED = 6
_SUBJECTS = ("rule", "digest", "op", "architecture", "seed")
"""Parameters that choose what is tested, and so are never varied."""


def _with(case: Case, name: str, value: Any) -> Case:
    return case.family.case({**case.parameters, name: value})


def _neighbours(case: Case) -> Iterator[Case]:
    """The case with one parameter changed: a number to its default, anything else to what other cases have."""
    family = case.family
    listed = [*family.quick, *(() if callable(family.rest) else family.rest)]
    for name, value in case.parameters.items():
        choices = [family.defaults[name]]
        choices += [] if isinstance(value, int) or name == "shape" else [each[name] for each in listed if name in each]
        others = [each for each in dict.fromkeys(choices) if each != value and name not in _SUBJECTS]
        yield from (_with(case, name, each) for each in others[:_CHOICES_TRIED])


def _simpler(case: Case) -> Iterator[Case]:
    for name, value in sorted(case.parameters.items(), key=lambda item: isinstance(item[1], int)):
        default = case.family.defaults[name]
        if name in _SUBJECTS:
            continue
        if isinstance(value, int):
            yield from (_with(case, name, each) for each in (min(default, 1), default, value // 2) if each < value)
        elif name == "shape":
            yield from (_with(case, name, each) for each in simpler_shapes(value))
        elif value != default:
            yield _with(case, name, default)


def shrink(worker: Worker, job: Job, failure: Result) -> tuple[Result, Result]:
    """The failure with the evidence added, and the result of its simplest form."""
    case, smallest = parse(failure.case), failure
    if failure.outcome == "flaky":
        return failure, smallest
    seen: dict[str, Result | None] = {case.id: failure}

    def attempt(candidate: Case, deadline: float) -> Result | None:
        if candidate.id not in seen and time.monotonic() < deadline:
            try:
                (seen[candidate.id],) = worker.run(replace(job, cases=(candidate.id,)), avoiding=False)
            except UsageError:
                seen[candidate.id] = None
        return seen.get(candidate.id)

    deadline = time.monotonic() + SECONDS
    for neighbour in itertools.islice(_neighbours(case), _MOST_ATTEMPTS) if case.family.traced else ():
        attempt(neighbour, deadline)
    deadline = time.monotonic() + SECONDS
    for _ in range(_MOST_ATTEMPTS):
        results = ((each, attempt(each, deadline)) for each in _simpler(case))
        found = next(((each, result) for each, result in results if result and result.outcome == failure.outcome), None)
        if found is None:
            break
        case, smallest = found
    evidence = [result for result in seen.values() if result] if case.family.traced else [failure]
    return failure._replace(checks=tuple(dict.fromkeys(c for result in evidence for c in result.checks))), smallest
