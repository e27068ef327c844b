"""A waiver excuses a failure that is a vendor's fault. The feature stays disabled; only the exit status changes."""

import fnmatch
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from crosstie.conformance.errors import UsageError
from crosstie.conformance.harness.catalogue import parse
from crosstie.core.contract.certificates import FAILURES, Identity, Result

BUILT_IN = Path(__file__).with_name("waivers.toml")
VERSION = 1
_FIELDS = {
    "waiver": ("backend", "device", "tags", "fault", "reproduction"),
    "expected": ("backend", "device", "case", "fault"),
}


@dataclass(frozen=True)
class Waiver:
    backend: str
    device: str
    """A pattern for the device's description and driver, joined by a space."""
    tags: str
    fault: str
    reproduction: str
    """How to see the fault without crosstie."""
    case: str = ""
    """For an expected failure, which has no tags: the one case that it excuses, and that must not pass."""

    def concerns(self, identity: Identity) -> bool:
        described = f"{identity.description} {identity.driver}"
        return self.backend == identity.backend and fnmatch.fnmatchcase(described, self.device)


def read_waivers(path: Path = BUILT_IN) -> list[Waiver]:
    try:
        record = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read the waivers {path}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"the waivers {path} are not valid TOML: {error}") from None
    waivers, expected = record.get("waiver", []), record.get("expected", [])
    if record.get("version") != VERSION or not isinstance(waivers, list) or not isinstance(expected, list):
        raise UsageError(f"{path} must hold `version = {VERSION}`, and [[waiver]] or [[expected]] tables")
    if unknown := record.keys() - {"version", "waiver", "expected"}:
        raise UsageError(f"{path} holds {min(unknown)!r}, but only [[waiver]] and [[expected]] tables are read")
    for kind, entries in (("waiver", waivers), ("expected", expected)):
        for place, entry in enumerate(entries, 1):
            given, names = entry if isinstance(entry, dict) else {}, _FIELDS[kind]
            if given.keys() != set(names) or not all(isinstance(text, str) and text.strip() for text in given.values()):
                raise UsageError(f"{kind} {place} of {path} must give text for exactly these: {', '.join(names)}")
    by_case = (each | {"case": parse(each["case"]).id, "tags": "", "reproduction": ""} for each in expected)
    return [Waiver(**entry) for entry in (*waivers, *by_case)]


def unexpected_pass(result: Result, identity: Identity, waivers: Sequence[Waiver]) -> bool:
    return result.outcome == "pass" and any(each.case == result.case and each.concerns(identity) for each in waivers)


def waiver_for(result: Result, identity: Identity, waivers: Sequence[Waiver]) -> Waiver | None:
    """A waiver that covers the result, when there is one for every check that failed in it."""
    failed = [set(check.tags.split()) for check in result.checks if check.outcome in FAILURES]
    ours = [waiver for waiver in waivers if waiver.concerns(identity)]
    if result.outcome in FAILURES and (expected := [waiver for waiver in ours if waiver.case == result.case]):
        return expected[0]
    ours = [waiver for waiver in ours if not waiver.case]
    found = [next((waiver for waiver in ours if set(waiver.tags.split()) <= tags), None) for tags in failed]
    return found[0] if found and all(found) else None
