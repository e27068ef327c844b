"""Runs the suite on one device of this machine, and brings its certificate up to date."""

import contextlib
import zlib
from collections.abc import Callable, Sequence

from crosstie.conformance.cases.onnx_tests import onnx_cases
from crosstie.conformance.errors import UsageError
from crosstie.conformance.evidence.identity import identity_of
from crosstie.conformance.evidence.merging import is_invalid
from crosstie.conformance.harness.catalogue import Case, catalogue, matching, parse
from crosstie.conformance.running.session import Options, Run, Session, in_session, opener_of
from crosstie.core.contract import certificates
from crosstie.core.contract.certificates import FAILURES, Certificate, Result
from crosstie.core.contract.device import Device
from crosstie.core.registry import find_device

__all__ = ["Options", "Run", "certify", "run_suite", "select"]


def _in_shard(cases: Sequence[Case], shard: tuple[int, int]) -> list[Case]:
    """A case's id decides, so its shard stays the same as cases come and go."""
    index, count = shard
    if not 1 <= index <= count:
        raise UsageError(f"a shard is I/N, with I from 1 to N, not {index}/{count}")
    return [each for each in cases if zlib.crc32(each.id.encode()) % count == index - 1]


def select(device: Device, options: Options) -> list[Case]:
    named = [parse(each) for each in options.cases]
    if named and not options.match:
        return _in_shard(named, options.shard)
    cases = onnx_cases() if options.onnx else catalogue(device, options.quick)
    earlier = certificates.load(device)
    failed = [case for case, result in earlier.results.items() if result.outcome in FAILURES] if earlier else []
    for case in () if options.onnx else (*failed, *certificates.found_cases(device)):
        with contextlib.suppress(UsageError):
            cases.append(parse(case))
    cases = matching(cases, options.match) if options.match else cases
    if not cases:
        raise UsageError(f"no case matches {' or '.join(map(repr, options.match))}; `--list` shows the cases")
    return _in_shard(list({each.id: each for each in (*named, *cases)}.values()), options.shard)


def _finished(device: Device, cases: Sequence[Case]) -> dict[str, Result]:
    """The results for these cases that the certificate holds, from this very driver and code."""
    earlier = certificates.load(device)
    if earlier is None or earlier.identity != identity_of(device):
        return {}
    found = (earlier.results[each.id] for each in cases if each.id in earlier.results)
    return {result.case: result for result in found if result.outcome != "not run" and not result.stale}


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
    finished = _finished(opened, cases) if options.resume else {}

    def work(session: Session) -> None:
        session.resumed = finished
        session.run([each for each in cases if each.id not in finished], seen)

    complete = not (options.quick or options.match or options.cases or options.onnx) and options.shard[1] == 1
    run = in_session(opened, device if callable(device) else opener_of(opened), options, work, complete)
    for result in filter(is_invalid, run.results) if options.cases else ():
        raise UsageError(f"{result.case}: {result.message}")
    return run


def certify(device: str | Device | Callable[[], Device], options: Options | None = None) -> Certificate:
    return run_suite(device, options).certificate
