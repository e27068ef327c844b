"""A waiver excuses a failure that is a vendor's fault. The feature stays disabled; only the exit status changes."""

import fnmatch
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from crosstie.conformance.errors import UsageError
from crosstie.core.contract.certificates import FAILURES, Identity, Result

BUILT_IN = Path(__file__).with_name("waivers.toml")
VERSION = 1


@dataclass(frozen=True)
class Waiver:
    backend: str
    device: str
    """A pattern for the device's description and driver, joined by a space."""
    tags: str
    fault: str
    reproduction: str
    """How to see the fault without crosstie."""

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
    entries, names = record.get("waiver", []), [each.name for each in fields(Waiver)]
    if record.get("version") != VERSION or not isinstance(entries, list):
        raise UsageError(f"{path} must hold `version = {VERSION}`, and a [[waiver]] table for each waiver")
    for place, entry in enumerate(entries, 1):
        given = entry if isinstance(entry, dict) else {}
        if given.keys() != set(names) or not all(isinstance(text, str) and text.strip() for text in given.values()):
            raise UsageError(f"waiver {place} of {path} must give text for exactly these: {', '.join(names)}")
    return [Waiver(**entry) for entry in entries]


def waiver_for(result: Result, identity: Identity, waivers: Sequence[Waiver]) -> Waiver | None:
    """A waiver that covers the result, when there is one for every check that failed in it."""
    failed = [set(check.tags.split()) for check in result.checks if check.outcome in FAILURES]
    ours = [waiver for waiver in waivers if waiver.concerns(identity)]
    found = [next((waiver for waiver in ours if set(waiver.tags.split()) <= tags), None) for tags in failed]
    return found[0] if found and all(found) else None
