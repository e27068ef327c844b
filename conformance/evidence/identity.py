"""What a certificate's passes depend on."""

import functools
import hashlib
import sys
from pathlib import Path

import crosstie.core
from crosstie.core.contract.certificates import Identity
from crosstie.core.contract.device import Device

_SUITE = ("cases", "harness", "judging", "evidence", "running", "first_use")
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
    suite, core = Path(__file__).parents[1], Path(crosstie.core.__file__).parent
    meanings = (core / "ops", core / "contract" / "capabilities.py", core / "graph" / "formats.py", core / "fusion")
    info, cases = device.info, _hash_of(*(suite / part for part in _SUITE), *meanings)
    return Identity(device.backend, info.description, info.driver, info.compiler, _hash_of(*_sources(device)), cases)
