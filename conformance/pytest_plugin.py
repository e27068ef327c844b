"""The suite as pytest tests. A backend's repository needs one line in a test file:

from crosstie.conformance.pytest_plugin import suite; test_conformance = suite("NAME")
"""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import pytest

from crosstie.conformance.catalogue import catalogue, matching
from crosstie.conformance.certify import Options, Run, run_suite
from crosstie.conformance.reports import line
from crosstie.conformance.waivers import read_waivers, waiver_for
from crosstie.core.certificates import FAILURES
from crosstie.core.device import Device
from crosstie.core.errors import DeviceUnavailable
from crosstie.core.registry import find_device


def suite(
    device: str | Callable[[], Device],
    *,
    quick: bool = False,
    match: Sequence[str] = (),
    waivers: str | Path | None = None,
    required: bool = True,
) -> Callable[..., None]:
    """A test for each case. The first to run starts, in supervised workers, all that pytest has selected.

    required: an absent device is a failure. Without it, a skip.
    """
    try:
        cases = catalogue(device() if callable(device) else find_device(device), quick)
    except DeviceUnavailable as error:
        reason = str(error)
        return lambda: pytest.fail(reason, pytrace=False) if required else pytest.skip(reason)
    excuses = read_waivers() + (read_waivers(Path(waivers)) if waivers else [])

    @functools.cache
    def run(chosen: tuple[str, ...], jobs: int) -> Run:
        return run_suite(device, Options(cases=chosen, jobs=jobs))

    @functools.cache
    def selected(session: pytest.Session) -> tuple[str, ...]:
        ours = (item for item in session.items if isinstance(item, pytest.Function) and item.function is test)
        return tuple(str(item.callspec.params["case"]) for item in ours)

    @pytest.mark.parametrize("case", [each.id for each in (matching(cases, match) if match else cases)])
    def test(case: str, request: pytest.FixtureRequest) -> None:
        # Each process of pytest-xdist sees every item, but is given only some.
        shared_out = hasattr(request.config, "workerinput")
        done = run((case,), 1) if shared_out else run(selected(request.session), 0)
        result = next(each for each in done.results if each.case == case)
        if result.outcome in FAILURES:
            if waiver := waiver_for(result, done.certificate.identity, excuses):
                pytest.xfail(waiver.fault)
            pytest.fail(f"{line(result)}\nrepeat: {result.repeat}", pytrace=False)
        if result.outcome != "pass":
            pytest.skip(f"{result.outcome}: {result.message}")

    return test
