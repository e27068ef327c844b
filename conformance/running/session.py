"""One run on one device: its cases stage by stage, and then the update of the certificate."""

import contextlib
import itertools
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from crosstie.conformance.errors import UsageError
from crosstie.conformance.evidence.diagnosis import as_disabled, diagnose
from crosstie.conformance.evidence.merging import merged
from crosstie.conformance.harness import attachments
from crosstie.conformance.harness.catalogue import Case, Stage, parse
from crosstie.conformance.running.execution import Job
from crosstie.conformance.running.shrinking import shrink
from crosstie.conformance.running.supervisor import CannotReopen, Opener, Pool, Worker
from crosstie.core.contract import certificates
from crosstie.core.contract.certificates import FAILURES, WHOLE_DEVICE, Certificate, CertificateError, Finding, Result
from crosstie.core.contract.device import Device
from crosstie.core.errors import DeviceUnavailable
from crosstie.core.progress import progress
from crosstie.core.registry import find_device

_BATCH_CASES = 32
_MOST_SHRUNK = 12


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


def opener_of(device: Device) -> Opener | None:
    """The device's name, if that name gives this very device."""
    with contextlib.suppress(DeviceUnavailable):
        if find_device(device.name) is device:
            return device.name
    return None


def _batches(cases: Sequence[Case], workers: int) -> Iterator[tuple[str, ...]]:
    for traced, group in itertools.groupby(cases, lambda each: each.family.traced):
        ids = [each.id for each in group]
        size = min(_BATCH_CASES if traced else 1, -(-len(ids) // workers))
        yield from (tuple(ids[start : start + size]) for start in range(0, len(ids), size))


def _command(device: Device, case: str) -> str:
    return shlex.join(["crosstie", "conform", "--device", device.name, "--case", case])


class Session:
    """Runs cases stage by stage. Use it as a context manager, so that its workers end."""

    def __init__(self, device: Device, opener: Opener | None, options: Options) -> None:
        self.device, self._options = device, options
        self._pool = Pool(device, opener, options.jobs or min(os.cpu_count() or 1, 8), options.timeout)
        self.results: dict[str, Result] = {}
        self.shrunk: dict[str, Result] = {}

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.close()

    def _findings(self, before: Stage) -> list[Finding]:
        """What is known to fail at earlier stages, from this run or from ones that it does not repeat."""
        known = merged(certificates.load(self.device), self.device, self.results.values(), rows=False)
        found = [each for each in known.disabled if _stage(each.cases[0]) < before]
        return [each for each in found if before > Stage.OPS or each.tags.startswith("device:")]

    def run(self, cases: Sequence[Case], seen: Callable[[Result], None] = lambda result: None, title: str = "") -> None:
        with progress(title or f"Testing {self.device}", len(cases)) as advance:
            for stage in Stage:
                chosen = list({each.id: each for each in cases if each.family.stage is stage}.values())
                for result in self._run_stage(stage, chosen) if chosen else ():
                    self.results[result.case] = result
                    advance(1)
                    seen(result)

    def _run_stage(self, stage: Stage, cases: Sequence[Case]) -> Iterator[Result]:
        findings = self._findings(stage)
        if any(each.tags == WHOLE_DEVICE for each in findings):
            yield from (Result(c.id, c.feature, "not run", message="the device is disqualified") for c in cases)
            return
        disabled = as_disabled(findings)
        batches = _batches(cases, 1 if stage is Stage.SPEED else len(self._pool))
        jobs = [Job(batch, disabled, attachments=attachments.for_cases(batch)) for batch in batches]
        # Timings are taken with the other workers idle.
        for some in [[job] for job in jobs] if stage is Stage.SPEED else [jobs]:
            for result in itertools.chain.from_iterable(self._pool.map(Worker.run, some)):
                failed = result.outcome in FAILURES
                yield result._replace(repeat=_command(self.device, result.case)) if failed else result
        if self._options.shrink:
            self._shrink([self.results[each.id] for each in cases], Job((), disabled))

    def _shrink(self, results: Sequence[Result], job: Job) -> None:
        """Shrink one failure for each class that is found."""
        chosen = list(dict.fromkeys(finding.cases[0] for finding in diagnose(results)))[:_MOST_SHRUNK]
        for failure, smallest in self._pool.map(lambda worker, case: shrink(worker, job, self.results[case]), chosen):
            self.results[failure.case] = failure._replace(repeat=_command(self.device, smallest.case))
            self.shrunk[failure.case] = smallest

    def store(self, complete: bool = False) -> Run:
        results, problem = list(self.results.values()), ""
        try:
            certificates.update(self.device, lambda earlier: merged(earlier, self.device, results, complete))
        except CertificateError as error:
            problem = str(error)
        certificate = certificates.load(self.device)
        assert certificate is not None
        return Run(certificate, results, self.shrunk, problem, certificates.by_hand(self.device), complete)


def _stage(case: str) -> Stage:
    try:
        return parse(case).family.stage
    except UsageError:
        return Stage.SPEED


def in_session(
    device: Device, opener: Opener | None, options: Options, work: Callable[[Session], None], complete: bool = False
) -> Run:
    """Do the work in workers where they can open the device, and otherwise here. An interrupted run is stored too."""
    with Session(device, opener if options.supervised else None, options) as session:
        try:
            work(session)
        except KeyboardInterrupt:
            session.store()
            raise
        except CannotReopen as error:
            if session.results:
                session.store()
                raise
            certificates.warn(f"{error}. It is tested in this process instead")
        else:
            return session.store(complete)
    return in_session(device, None, options, work, complete)
