"""Finds a simpler case that still fails. Each attempt is also evidence of which tags matter."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from crosstie.conformance.catalogue import Case, UsageError, parse
from crosstie.conformance.execution import Job
from crosstie.conformance.supervisor import Worker
from crosstie.core.certificates import FAILURES, Result

MOST_ATTEMPTS = 40
SECONDS = 20


def _simpler(case: Case, name: str) -> Iterator[Any]:
    value, default = case.parameters[name], case.family.defaults[name]
    if isinstance(value, int):
        yield from dict.fromkeys(each for each in (min(default, 1), default, value // 2) if each < value)
    elif value != default and name not in ("rule", "digest", "op"):
        yield default


def shrink(worker: Worker, job: Job, failure: Result) -> tuple[Result, Result]:
    """The failure with the evidence added, and the result of its simplest form."""
    case, smallest, checks = parse(failure.case), failure, list(failure.checks)
    tried, deadline, changed = {case.id}, time.monotonic() + SECONDS, failure.outcome != "flaky"
    while changed:
        changed = False
        for name in sorted(case.parameters, key=lambda name: isinstance(case.parameters[name], int)):
            for value in _simpler(case, name):
                candidate = case.family.case({**case.parameters, name: value})
                if candidate.id in tried or len(tried) > MOST_ATTEMPTS or time.monotonic() > deadline:
                    continue
                tried.add(candidate.id)
                try:
                    (result,) = worker.run(replace(job, cases=(candidate.id,)), avoiding=False)
                except UsageError:
                    continue
                checks += result.checks if case.family.traced else ()
                if result.outcome in FAILURES and result.outcome == failure.outcome:
                    case, smallest, changed = candidate, result, True
                    break
    return failure._replace(checks=tuple(dict.fromkeys(checks))), smallest
