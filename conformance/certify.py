"""Runs the suite on one device of this machine, and brings its certificate up to date."""

import contextlib
from collections.abc import Callable

from crosstie.conformance.errors import UsageError
from crosstie.conformance.evidence.merging import is_invalid
from crosstie.conformance.harness.catalogue import Case, catalogue, matching, parse
from crosstie.conformance.running.session import Options, Run, in_session, opener_of
from crosstie.core.contract import certificates
from crosstie.core.contract.certificates import FAILURES, Certificate, Result
from crosstie.core.contract.device import Device
from crosstie.core.registry import find_device

__all__ = ["Options", "Run", "certify", "run_suite", "select"]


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
