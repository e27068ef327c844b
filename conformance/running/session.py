"""One run on one device: its cases stage by stage, and then the update of the certificate."""

import contextlib
import itertools
import os
import shlex
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from crosstie.conformance.errors import UsageError
from crosstie.conformance.evidence.diagnosis import as_disabled, diagnose
from crosstie.conformance.evidence.merging import failed_checks, merged
from crosstie.conformance.harness import attachments
from crosstie.conformance.harness.catalogue import Case, Stage, parse
from crosstie.conformance.running.execution import WHILE_TRACING, Job
from crosstie.conformance.running.shrinking import shrink
from crosstie.conformance.running.supervisor import CannotReopen, Opener, Pool, Worker
from crosstie.core.contract import certificates
from crosstie.core.contract.capabilities import Disabled
from crosstie.core.contract.certificates import (
    FAILURES,
    WHOLE_DEVICE,
    Certificate,
    CertificateError,
    Check,
    Finding,
    Result,
)
from crosstie.core.contract.device import Device
from crosstie.core.errors import DeviceUnavailable
from crosstie.core.progress import progress
from crosstie.core.registry import find_device

_BATCH_CASES = 32
_MOST_SHRUNK = 12
_SECONDS_BETWEEN_STORES = 60


@dataclass(frozen=True)
class Options:
    quick: bool = False
    match: tuple[str, ...] = ()
    cases: tuple[str, ...] = ()
    """Ids to run. With these and no `match`, nothing else runs."""
    jobs: int = 0
    """Worker processes. By default, one for each core, up to 8."""
    timeout: float = 60.0
    shrink: bool = True
    supervised: bool = True
    """Without it, cases run in this process, where a debugger can reach them and a crash ends the run."""
    shard: tuple[int, int] = (1, 1)
    """This part, counted from 1, of so many."""
    resume: bool = False
    """Cases whose results the certificate holds are reported, and not run again."""
    onnx: bool = False
    """Choose among ONNX's node tests, in place of the catalogue."""


@dataclass
class Run:
    """`results` are this run's own. The certificate also holds what earlier runs found."""

    certificate: Certificate
    results: list[Result]
    shrunk: dict[str, Result] = field(default_factory=dict)
    """For some failures, the result of the simplest case that fails in the same way."""
    not_stored: str = ""
    by_hand: Sequence[str] = ()
    complete: bool = False
    interrupted: bool = False
    drawn: Collection[str] = ()
    """The cases that were drawn at random."""


class Interruption(KeyboardInterrupt):
    """A run was stopped by a signal. What it had finished is stored."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.run = run


def opener_of(device: Device) -> Opener | None:
    """The device's name, if that name gives this very device."""
    with contextlib.suppress(DeviceUnavailable):
        if find_device(device.name) is device:
            return device.name
    return None


def _batches(cases: Sequence[Case], workers: int) -> Iterator[tuple[str, ...]]:
    for traced, group in itertools.groupby(cases, lambda each: each.family.traced):
        ids = [each.id for each in group]
        size = _BATCH_CASES if traced else 1
        if len(ids) <= size * workers:
            # Neighbours cost about the same, so the few are dealt out in turn. The more workers there are, the more
            # an uneven deal leaves idle, and so the more hands each gets.
            hands = min(workers**2, len(ids))
            yield from (tuple(ids[first::hands]) for first in range(hands))
        else:
            yield from (tuple(ids[start : start + size]) for start in range(0, len(ids), size))


def repeating(device: Device, case: str) -> str:
    return shlex.join(["crosstie", "conform", "--device", device.name, "--case", case])


class Session:
    """Runs cases stage by stage. Use it as a context manager, so that its workers end."""

    def __init__(self, device: Device, pool: Pool, shrinks: bool = True) -> None:
        self.device, self._pool, self._shrinks = device, pool, shrinks
        self.results: dict[str, Result] = {}
        self.shrunk: dict[str, Result] = {}
        self.waiting: dict[str, Case] = {}
        """Cases that were asked for and have no result yet."""
        self.resumed: dict[str, Result] = {}
        """Results of an earlier run that count as this one's."""
        self.drawn: set[str] = set()
        """Cases drawn at random, which the certificate takes only if they fail."""
        self._shrunk_classes: set[str] = set()
        self._stored_at = time.monotonic()

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.close()

    def _disabled(self) -> Sequence[Finding]:
        """What is known to fail, from this run or from ones that it does not repeat."""
        earlier = certificates.load(self.device)
        known = earlier.disabled if earlier else ()
        retested = any(case in self.results for finding in known for case in finding.cases)
        if retested or any(result.outcome in FAILURES for result in self.results.values()):
            return merged(earlier, self.device, self.results.values(), rows=False).disabled
        return known

    def _findings(self, before: Stage) -> list[Finding]:
        found = [each for each in self._disabled() if _stage(each.cases[0]) < before]
        return [each for each in found if before > Stage.OPS or each.tags.startswith("device:")]

    def run(self, cases: Sequence[Case], seen: Callable[[Result], None] = lambda result: None, title: str = "") -> None:
        self.waiting |= {each.id: each for each in cases}
        with progress(title or f"Testing {self.device}", len(cases)) as advance:
            for stage in Stage:
                chosen = list({each.id: each for each in cases if each.family.stage is stage}.values())
                for result in self._run_stage(stage, chosen) if chosen else ():
                    self.results[result.case] = result
                    self.waiting.pop(result.case, None)
                    advance(1)
                    seen(result)
                    if time.monotonic() - self._stored_at > _SECONDS_BETWEEN_STORES:
                        self.store()

    def _results(self, cases: Sequence[Case], disabled: tuple[Disabled, ...], alone: bool = False) -> Iterator[Result]:
        """`alone` keeps the other workers idle, as timings need."""
        batches = _batches(cases, 1 if alone else len(self._pool))
        jobs = [Job(batch, disabled, attachments=attachments.for_cases(batch)) for batch in batches]
        for some in [[job] for job in jobs] if alone else [jobs]:
            yield from itertools.chain.from_iterable(self._pool.map(Worker.run, some))

    def _blame(self, case: str, checks: Iterable[Check]) -> None:
        result = self.results[case]
        self.results[case] = result._replace(checks=tuple(dict.fromkeys((*result.checks, *checks))))

    def retest_failures(self) -> None:
        """Run what failed again, avoiding what is disabled, until nothing fails.

        The detour for a fault may have faults of its own. A failure that no class explains disqualifies the device.
        """
        self.results = self.resumed | self.results
        failing = [result for result in self.results.values() if result.outcome in FAILURES]
        failing = [result for result in failing if not result.message.startswith(WHILE_TRACING)]
        unexplained = [result for result in failing if not failed_checks(result)]
        before = None
        while failing and not unexplained:
            disabled = as_disabled(self._disabled())
            if any(each.tags == {WHOLE_DEVICE} for each in disabled):
                return
            classes = {each.tags for each in disabled}
            if classes == before:
                unexplained = failing
                break
            again = self._results([parse(result.case) for result in failing], disabled)
            before, failing = classes, [result for result in again if result.outcome in FAILURES]
            for result in failing:
                self._blame(result.case, failed_checks(result))
        for result in unexplained:
            self._blame(result.case, [Check(WHOLE_DEVICE, result.outcome)])

    def _run_stage(self, stage: Stage, cases: Sequence[Case]) -> Iterator[Result]:
        findings = self._findings(stage)
        if any(each.tags == WHOLE_DEVICE for each in findings):
            yield from (Result(c.id, c.feature, "not run", message="the device is disqualified") for c in cases)
            return
        disabled = as_disabled(findings)
        for result in self._results(cases, disabled, alone=stage is Stage.SPEED):
            yield result._replace(repeat=repeating(self.device, result.case)) if result.outcome in FAILURES else result
        if self._shrinks:
            self._shrink([self.results[each.id] for each in cases], Job((), disabled))

    def _shrink(self, results: Sequence[Result], job: Job) -> None:
        """Shrink one failure for each class that is found."""
        findings = [finding for finding in diagnose(results) if finding.tags not in self._shrunk_classes]
        self._shrunk_classes.update(finding.tags for finding in findings)
        unexplained = [result.case for result in results if result.outcome in FAILURES and not failed_checks(result)]
        chosen = list(dict.fromkeys([*(finding.cases[0] for finding in findings), *unexplained]))[:_MOST_SHRUNK]
        for failure, smallest in self._pool.map(lambda worker, case: shrink(worker, job, self.results[case]), chosen):
            self.results[failure.case] = failure._replace(repeat=repeating(self.device, smallest.case))
            self.shrunk[failure.case] = smallest

    def store(self, complete: bool = False) -> Run:
        results, problem = list((self.resumed | self.results).values()), ""
        kept = [each for each in results if each.outcome in FAILURES or each.case not in self.drawn]
        self._stored_at = time.monotonic()
        try:
            certificates.update(self.device, lambda earlier: merged(earlier, self.device, kept, complete))
        except CertificateError as error:
            problem = str(error)
        certificate = certificates.load(self.device)
        assert certificate is not None
        return Run(
            certificate, results, self.shrunk, problem, certificates.by_hand(self.device), complete, drawn=self.drawn
        )


def _stage(case: str) -> Stage:
    try:
        return parse(case).family.stage
    except UsageError:
        return Stage.SPEED


def in_session(
    device: Device, opener: Opener | None, options: Options, work: Callable[[Session], None], complete: bool = False
) -> Run:
    """Do the work in workers where they can open the device, and otherwise here. An interrupted run is stored too."""
    jobs = options.jobs or min(os.cpu_count() or 1, 8)
    pool = Pool.of(device, opener if options.supervised else None, jobs, options.timeout)
    with Session(device, pool, options.shrink) as session:
        try:
            work(session)
            session.retest_failures()
        except KeyboardInterrupt:
            run = session.store()
            left = [Result(c.id, c.feature, "not run", message="the run was stopped") for c in session.waiting.values()]
            raise Interruption(replace(run, results=[*run.results, *left], interrupted=True)) from None
        except CannotReopen as error:
            if session.results:
                session.store()
                raise
            certificates.warn(f"{error}. It is tested in this process instead")
        else:
            return session.store(complete)
    return in_session(device, None, options, work, complete)
