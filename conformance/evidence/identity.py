"""What a certificate's passes depend on."""

import functools
import hashlib
import sys
from pathlib import Path

import crosstie.backends.reference
import crosstie.core
from crosstie.core.contract.certificates import Identity
from crosstie.core.contract.device import Device

_SUITE, _CORE = Path(__file__).parents[1], Path(crosstie.core.__file__).parent
_MEANINGS = (
    *(_SUITE / part for part in ("cases", "harness", "judging", "evidence", "running", "first_use")),
    *(_CORE / part for part in ("graph", "ops", "arrays", "fusion", "contract/capabilities.py")),
    Path(crosstie.backends.reference.__file__).parent,
)
"""All that says what a pass means: the cases, the ops and their decompositions, the tags, and the oracles."""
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
    info, cases = device.info, _hash_of(*_MEANINGS)
    return Identity(device.backend, info.description, info.driver, info.compiler, _hash_of(*_sources(device)), cases)
