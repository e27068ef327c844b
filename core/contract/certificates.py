"""What a device was seen to do, and what it must therefore not be given. The conformance suite writes these."""

import contextlib
import gzip
import hashlib
import json
import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from crosstie.core.cache import cache_folder, write_atomically
from crosstie.core.contract.capabilities import Disabled
from crosstie.core.contract.device import Device
from crosstie.core.contract.limits import Limits
from crosstie.core.errors import DeviceUnavailable, Error
from crosstie.core.forks import Guarded
from crosstie.core.system import locked

VERSION = 2
"""Version 1 is the same without `limits`."""
_LISTS_VERSION = 1
MAX_BYTES = 2**26
OUTCOMES = ("pass", "wrong", "crash", "timeout", "flaky", "unsupported", "not run")
FAILURES = frozenset({"wrong", "crash", "timeout", "flaky"})
WHOLE_DEVICE = "device:basics"
"""The tag of what no route can avoid. Disabling it disqualifies the device."""
_BY_HAND, _FOUND = "disabled-by-hand.txt", "found-cases.txt"


class CertificateError(Error):
    """A certificate cannot be read or stored."""


class NewerCertificate(CertificateError):
    """A later release wrote it, so it is neither trusted nor replaced."""


class Identity(NamedTuple):
    """Passes hold only while all of this stays the same."""

    backend: str
    description: str
    driver: str = ""
    compiler: str = ""
    sources: str = ""
    suite: str = ""


class Check(NamedTuple):
    """One kernel, or one device-wide feature, seen at work. Here and below, tags are sorted and joined by spaces."""

    tags: str
    outcome: str


class Result(NamedTuple):
    case: str
    feature: str
    outcome: str
    route: str = ""
    """For a case that ran: "native" or "decomposed"."""
    tags: str = ""
    """The classes of the work that the case asked for."""
    message: str = ""
    """What went wrong, or why the device declined."""
    repeat: str = ""
    """For a failure, the command that repeats its smallest known form."""
    checks: tuple[Check, ...] = ()
    rate: float = 0.0
    unit: str = ""
    stale: bool = False
    """A failure from before the identity changed, which has not been retested."""


class Finding(NamedTuple):
    """A class of work that is "disabled", "unsupported" or "decomposed", and the cases that showed it."""

    status: str
    tags: str
    reason: str
    cases: tuple[str, ...] = ()


class Feature(NamedTuple):
    """A row of the matrix."""

    name: str
    group: str
    status: str
    """One of native, decomposed, unsupported, disabled, untested, and partial, whose boundary is `limits`."""
    limits: tuple[Finding, ...] = ()
    rate: float = 0.0
    unit: str = ""
    """Where `rate` was measured: GB/s or GFLOP/s."""


def count_outcomes(results: Iterable[Result]) -> dict[str, int]:
    found = Counter(result.outcome for result in results)
    return {outcome: found[outcome] for outcome in OUTCOMES}


@dataclass(frozen=True)
class Certificate:
    identity: Identity
    device: str
    software: bool = False
    date: str = ""
    results: Mapping[str, Result] = field(default_factory=dict)
    disabled: tuple[Finding, ...] = ()
    features: tuple[Feature, ...] = ()
    limits: Limits | None = None

    @property
    def counts(self) -> dict[str, int]:
        return count_outcomes(self.results.values())

    @property
    def disqualified(self) -> str:
        """Why the device must not be used at all, if that is so."""
        return next((entry.reason for entry in self.disabled if entry.tags == WHOLE_DEVICE), "")


def _record(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        defaults = value._field_defaults
        return {name: _record(part) for name, part in value._asdict().items() if part != defaults.get(name)}
    return [_record(part) for part in value] if isinstance(value, tuple) else value


def _checksum(record: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def dumps(certificate: Certificate) -> str:
    fields = vars(certificate) | {"results": tuple(certificate.results.values())}
    record = {"version": VERSION} | {name: _record(value) for name, value in fields.items()}
    return json.dumps(record | {"checksum": _checksum(record)}).replace('{"case": ', '\n{"case": ') + "\n"


def _findings(records: list[dict[str, Any]]) -> tuple[Finding, ...]:
    return tuple(Finding(**each)._replace(cases=tuple(each.get("cases", ()))) for each in records)


def loads(text: str | bytes, name: str = "the certificate") -> Certificate:
    try:
        record = json.loads(text)
        if record["version"] > VERSION:
            raise NewerCertificate(
                f"{name} has format {record['version']}, but this crosstie reads {VERSION}; upgrade, or delete it"
            )
        if record.pop("checksum") != _checksum(record):
            raise ValueError("its checksum does not match")
        results = (
            Result(**each | {"checks": tuple(Check(**check) for check in each.get("checks", ()))})
            for each in record["results"]
        )
        return Certificate(
            Identity(**record["identity"]),
            record["device"],
            record["software"],
            record["date"],
            {result.case: result for result in results},
            _findings(record["disabled"]),
            tuple(Feature(**each | {"limits": _findings(each.get("limits", []))}) for each in record["features"]),
            Limits.from_record(record["limits"]) if record["version"] > 1 and record["limits"] else None,
        )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CertificateError(f"{name} is damaged ({cause}); `crosstie conform` makes a new one") from None


def read(path: Path) -> Certificate:
    """A name that ends in .gz is of a compressed one."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            text = file.read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise CertificateError(
            f"cannot read the certificate {path}: {getattr(error, 'strerror', None) or error}"
        ) from None
    if len(text) > MAX_BYTES:
        raise CertificateError(f"{path} is not a certificate: it holds more than {MAX_BYTES >> 20} MiB")
    return loads(text, f"the certificate {path}")


def write(certificate: Certificate, path: Path) -> None:
    try:
        write_atomically(path, dumps(certificate).encode())
    except OSError as error:
        raise _unwritable(path, error) from None


def _unwritable(path: Path, error: OSError) -> CertificateError:
    return CertificateError(f"cannot write {path}: {error.strerror}; set CROSSTIE_CACHE to a writable folder")


def stored() -> list[Path]:
    """Every certificate in this machine's cache."""
    return sorted(cache_folder().glob("certificates/*/*.json"))


def _digest(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def path_of(device: Device) -> Path:
    """A device has a folder, with a file for each driver and compiler. A wrapper never shares its device's."""
    kind, info = type(device), device.info
    folder = re.sub(r"\W", "_", device.backend)[:40] + "-" + _digest(kind.__module__, kind.__name__, info.description)
    return cache_folder() / "certificates" / folder / f"{_digest(info.driver, info.compiler)}.json"


_files = Guarded()
_parsed: dict[Path, tuple[tuple[int, ...], Certificate | None]] = {}
_unsaved: dict[Path, Certificate] = {}
"""Results that could not be stored still hold for this process."""


def assume(device: Device, certificate: Certificate) -> None:
    """Take this for the device's certificate, in this process alone."""
    _unsaved[path_of(device)] = certificate


def warn(message: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _read_once(path: Path) -> Certificate | None:
    try:
        status = path.stat()
    except OSError:
        return None
    stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
    if path not in _parsed or _parsed[path][0] != stamp:
        try:
            _parsed[path] = stamp, read(path)
        except CertificateError as error:
            warn(f"{error}. Until then the device counts as untested")
            _parsed[path] = stamp, None
    return _parsed[path][1]


def load(device: Device) -> Certificate | None:
    """The device's certificate or, failing that, its latest under another driver or compiler. It may be stale."""
    path = path_of(device)
    with _files.lock:
        if found := _unsaved.get(path) or _read_once(path):
            return found
        others = filter(None, map(_read_once, path.parent.glob("*.json")))
        return max(others, key=lambda certificate: certificate.date, default=None)


@contextlib.contextmanager
def _exclusive(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with _files.lock, locked(folder / ".lock"):
        yield


def update(device: Device, change: Callable[[Certificate | None], Certificate]) -> Certificate:
    """Replace the certificate, losing nothing that another process stores meanwhile.

    When it cannot be stored this raises, and `load` still gives the new one.
    """
    path = path_of(device)
    try:
        with _exclusive(path.parent):
            certificate = _unsaved[path] = change(load(device))
            try:
                read(path)
            except NewerCertificate:
                raise
            except CertificateError:
                pass
            write(certificate, path)
            del _unsaved[path]
            return certificate
    except OSError as error:
        _unsaved[path] = change(load(device))
        raise _unwritable(path, error) from None


def _lines(path: Path) -> list[str]:
    try:
        header, *lines = path.read_text("utf-8-sig", "replace").splitlines() or [""]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise CertificateError(f"cannot read {path}: {error.strerror}") from None
    if header.split() != ["version", str(_LISTS_VERSION)]:
        raise CertificateError(f"{path} must start with the line 'version {_LISTS_VERSION}'; correct it, or delete it")
    return [" ".join(sorted(line.split())) for line in lines if line.strip()]


def _set_line(path: Path, line: str, present: bool) -> None:
    try:
        with _exclusive(path.parent):
            lines = [each for each in _lines(path) if each != line] + ([line] if present else [])
            write_atomically(path, "\n".join([f"version {_LISTS_VERSION}", *lines, ""]).encode())
    except OSError as error:
        raise _unwritable(path, error) from None


def by_hand(device: Device) -> list[str]:
    """The classes that the user disabled, each as tags joined by spaces."""
    return _lines(path_of(device).with_name(_BY_HAND))


def set_by_hand(device: Device, tags: str, disabled: bool) -> None:
    _set_line(path_of(device).with_name(_BY_HAND), tags, disabled)


def found_cases(device: Device) -> list[str]:
    """The ids of the cases that exploring has added to the device's suite."""
    return _lines(path_of(device).with_name(_FOUND))


def add_found_case(device: Device, case: str) -> None:
    _set_line(path_of(device).with_name(_FOUND), case, True)


def is_disabled(device: Device, tags: str) -> bool:
    """Whether the certificate or the user has disabled this very class."""
    certificate = load(device)
    return tags in by_hand(device) or any(each.tags == tags for each in (certificate.disabled if certificate else ()))


def disabled_on(device: Device) -> tuple[Disabled, ...]:
    """What the planner must avoid: failures that have not been retested, and what the user disabled."""
    certificate = load(device)
    if certificate and certificate.disqualified:
        raise DeviceUnavailable(
            f"{device} is disqualified: {certificate.disqualified}. "
            f"Use another device, or retest it with `crosstie conform --device {device}`"
        )
    found = [Disabled(frozenset(e.tags.split()), e.reason) for e in (certificate.disabled if certificate else ())]
    return (*found, *(Disabled(frozenset(tags.split()), f"{tags} is disabled by hand") for tags in by_hand(device)))
