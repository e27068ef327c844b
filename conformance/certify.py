"""Runs the suite on one device of this machine, and brings its certificate up to date."""

import contextlib
import itertools
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from crosstie.conformance import attachments
from crosstie.conformance.catalogue import Case, Stage, UsageError, catalogue, matching, parse
from crosstie.conformance.diagnosis import as_disabled, diagnose
from crosstie.conformance.execution import Job
from crosstie.conformance.features import features_of
from crosstie.conformance.identity import identity_of, twins_of
from crosstie.conformance.shrinking import shrink
from crosstie.conformance.supervisor import CannotReopen, Opener, Pool, Worker
from crosstie.conformance.validity import is_invalid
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


def select(device: Device, options: Options) -> list[Case]:
    named = [parse(each) for each in options.cases]
    if named and not options.match:
        return named
    cases = catalogue(device, options.quick)
    earlier = certificates.load(device)
    for result in earlier.results.values() if earlier else ():
        with contextlib.suppress(UsageError):
            cases += [parse(result.case)] if result.outcome in FAILURES else []
    cases = matching(cases, options.match) if options.match else cases
    if not cases:
        raise UsageError(f"no case matches {' or '.join(map(repr, options.match))}; `--list` shows the cases")
    return list({each.id: each for each in (*named, *cases)}.values())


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


def _failing(result: Result) -> list[set[str]]:
    return [set(check.tags.split()) for check in result.checks if check.outcome in FAILURES]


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
    return Certificate(identity, device.name, device.info.software, date, results, findings, features)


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


def run_suite(
    device: str | Device | Callable[[], Device],
    options: Options | None = None,
    seen: Callable[[Result], None] = lambda result: None,
) -> Run:
    """Test a device given by name, as an object, or as a function that workers can unpickle and call to open it.

    An object that its name does not give is tested in this process, where a crash or a hang is not survived.
    """
    options = options or Options()
    opened = device() if callable(device) else find_device(device)
    cases = select(opened, options)
    opener, complete = (
        device if callable(device) else opener_of(opened),
        not (options.quick or options.match or options.cases),
    )
    run = in_session(opened, opener, options, lambda session: session.run(cases, seen), complete)
    for result in filter(is_invalid, run.results) if options.cases else ():
        raise UsageError(f"{result.case}: {result.message}")
    return run


def certify(device: str | Device | Callable[[], Device], options: Options | None = None) -> Certificate:
    return run_suite(device, options).certificate
