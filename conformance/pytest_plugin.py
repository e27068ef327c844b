"""The suite as pytest tests. A backend's repository needs one line in a test file:

from crosstie.conformance.pytest_plugin import suite; test_conformance = suite("NAME")
"""

import functools
import hashlib
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

import pytest

from crosstie.conformance.certify import Options, Run, run_suite
from crosstie.conformance.harness.catalogue import catalogue, matching
from crosstie.conformance.harness.launching import UNJUDGED
from crosstie.conformance.reporting.reports import line
from crosstie.conformance.reporting.waivers import read_waivers, unexpected_pass, waiver_for
from crosstie.core.contract.certificates import FAILURES
from crosstie.core.contract.device import Device
from crosstie.core.errors import DeviceUnavailable
from crosstie.core.registry import find_device
from crosstie.core.system import locked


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
    def run(session: pytest.Session, folder: Path) -> Run:
        ours = (item for item in session.items if isinstance(item, pytest.Function) and item.function is test)
        chosen = {item.nodeid: str(item.callspec.params["case"]) for item in ours}
        # Each process of pytest-xdist sees every item. The first to get here runs them all, and the others wait.
        folder = folder.parent if hasattr(session.config, "workerinput") else folder
        shared = folder / hashlib.sha256(min(chosen).encode()).hexdigest()
        with locked(shared.with_suffix(".lock")):
            if not shared.exists():
                shared.write_bytes(pickle.dumps(run_suite(device, Options(cases=tuple(chosen.values())))))
            return cast(Run, pickle.loads(shared.read_bytes()))

    @pytest.mark.parametrize("case", [each.id for each in (matching(cases, match) if match else cases)])
    def test(case: str, request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> None:
        done = run(request.session, tmp_path_factory.getbasetemp())
        result = next(each for each in done.results if each.case == case)
        if result.outcome in FAILURES:
            if waiver := waiver_for(result, done.certificate.identity, excuses):
                pytest.xfail(waiver.fault)
            pytest.fail(f"{line(result)}\nrepeat: {result.repeat}", pytrace=False)
        if unexpected_pass(result, done.certificate.identity, excuses):
            pytest.fail("it passes, but is listed as an expected failure", pytrace=False)
        if result.message.startswith(UNJUDGED):
            pytest.fail(line(result), pytrace=False)
        if result.outcome != "pass":
            pytest.skip(f"{result.outcome}: {result.message}")

    return test
