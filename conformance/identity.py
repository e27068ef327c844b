"""What a certificate's passes depend on, and how a device is known to other processes and to its peers."""

import functools
import hashlib
import sys
from pathlib import Path

import crosstie.core
from crosstie.core.contract.certificates import Identity, path_of
from crosstie.core.contract.device import Device
from crosstie.core.registry import registry

_BUILT = {".pyc", ".md"}


@functools.cache
def _hash_of(*paths: Path) -> str:
    digest = hashlib.sha256()
    for path in paths:
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file.suffix not in _BUILT and not file.name.startswith(".") and file.is_file():
                digest.update(file.name.encode() + b"\0" + file.read_bytes())
    return digest.hexdigest()[:16]


def _sources(device: Device) -> tuple[Path, ...]:
    if device.info.sources:
        return tuple(device.info.sources)
    module = sys.modules.get(type(device).__module__)
    file = getattr(module, "__file__", None)
    # A lone script or module may sit in a folder full of other things.
    return () if not file else (Path(file).parent if getattr(module, "__package__", "") else Path(file),)


def identity_of(device: Device) -> Identity:
    suite, core = Path(__file__).parent, Path(crosstie.core.__file__).parent
    meanings = (core / "ops", core / "contract" / "capabilities.py", core / "graph" / "formats.py", core / "fusion")
    info, cases = device.info, _hash_of(*sorted(suite.glob("*.py")), suite / "cases", *meanings)
    return Identity(device.backend, info.description, info.driver, info.compiler, _hash_of(*_sources(device)), cases)


def fingerprint(device: Device) -> tuple[str, ...]:
    """Equal for a device and the same one opened in another process."""
    info = device.info
    return type(device).__name__, device.name, info.description, info.driver, info.compiler


def _others(device: Device) -> list[Device]:
    opened = (registry().open(each) for each in registry().backends() if each.name == device.backend)
    return [other for found in opened if not isinstance(found, str) for other in found if other is not device]


def peer_of(device: Device) -> Device | None:
    return next(filter(device.is_peer, _others(device)), None)


def twins_of(device: Device) -> list[Device]:
    """The other devices here that share its certificate."""
    return [other for other in _others(device) if other.name != device.name and path_of(other) == path_of(device)]
