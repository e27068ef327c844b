"""The folder of kernels and certificates, which several processes may share."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

_DIGEST_BYTES = 32


def cache_folder() -> Path:
    return Path(os.environ.get("CROSSTIE_CACHE") or platformdirs.user_cache_dir("crosstie")).expanduser()


def write_atomically(path: Path, data: bytes) -> None:
    """A reader sees the old file or the whole new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(data)
        draft.replace(path)


def _entry(kind: str, key: str) -> Path:
    return cache_folder() / kind / hashlib.sha256(key.encode()).hexdigest()[:40]


def lookup(kind: str, key: str) -> bytes | None:
    """What `store` kept under this key. None when it is missing or damaged."""
    try:
        stored = _entry(kind, key).read_bytes()
    except OSError:
        return None
    data = stored[_DIGEST_BYTES:]
    return data if hashlib.sha256(data).digest() == stored[:_DIGEST_BYTES] else None


def store(kind: str, key: str, data: bytes) -> None:
    """Keep something that can be built again, so a cache that cannot be written only costs time."""
    with contextlib.suppress(OSError):
        write_atomically(_entry(kind, key), hashlib.sha256(data).digest() + data)


def cached(kind: str, key: str, build: Callable[[], bytes]) -> bytes:
    """`key` must hold all that the result depends on: source, flags, compiler and target."""
    data = lookup(kind, key)
    if data is None:
        data = build()
        store(kind, key, data)
    return data
