"""Runs seeded random cases beyond the fixed suite, and keeps those that fail."""

import random
import time
from collections.abc import Callable

from crosstie.conformance.cases.limits import random_case
from crosstie.conformance.first_use.checking import relatives
from crosstie.conformance.harness.catalogue import Case, families
from crosstie.conformance.running.session import Options, Run, Session, in_session, opener_of
from crosstie.core.contract import certificates
from crosstie.core.contract.certificates import FAILURES, Result
from crosstie.core.contract.device import Device


def draw(rng: random.Random) -> list[Case]:
    """A batch of single nodes, of whole programs, and of sequences of calls."""
    known = families()

    def seeded(family: str, **others: int) -> Case:
        return known[family].case({"seed": rng.randrange(10**9), **others})

    return [
        *(known["shaped"].case(random_case(rng, most=2 ** rng.choice([8, 12, 16, 16, 20]))) for _ in range(10)),
        *(seeded("random_program", steps=rng.randint(2, 16), most=2 ** rng.randint(6, 17)) for _ in range(4)),
        seeded("sequence_of_copies", steps=300),
        seeded("sequence_with_launches", steps=150),
    ]


def _keep_failures(session: Session, failures: list[Result]) -> None:
    """The simplest form of each becomes a case of the device's suite."""
    for failure in failures:
        smallest = session.shrunk.get(failure.case)
        if smallest or not session.shrunk:
            smallest = smallest or failure
            session.results.setdefault(smallest.case, smallest._replace(repeat=failure.repeat))
            certificates.add_found_case(session.device, smallest.case)


def explore(
    device: Device,
    seconds: float,
    seed: int,
    options: Options | None = None,
    seen: Callable[[Result], None] = lambda result: None,
) -> Run:
    """The same seed gives the same cases in the same order. No batch starts after `seconds`."""

    def work(session: Session) -> None:
        rng, deadline = random.Random(seed), time.monotonic() + seconds
        failures: list[Result] = []
        while time.monotonic() < deadline:
            cases = [each for each in draw(rng) if each.id not in session.results]
            session.drawn.update(each.id for each in cases)
            session.run(cases, seen, f"Exploring {device}")
            results = [session.results[each.id] for each in cases]
            failed = [result for result in results if result.outcome in FAILURES]
            _keep_failures(session, failed)
            failures += failed
            if all(result.outcome == "not run" for result in results):
                break
        if failures:
            session.run(relatives(device, failures), seen, f"Narrowing a fault of {device}")

    return in_session(device, opener_of(device), options or Options(), work)
