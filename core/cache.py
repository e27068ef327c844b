"""The folder of kernels and certificates, which several processes may share, and a bounded cache in memory."""

import contextlib
import hashlib
import os
import tempfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

import platformdirs

from crosstie.core.errors import Error
from crosstie.core.system import replace_file

DEFAULT_MEGABYTES = 1000
"""For each kind of entry."""
_DIGEST_BYTES, _NAME_LENGTH = 32, 40
_BLOCK_BYTES = 4096
"""The least that a file takes on a disk."""
_TRIMS_PER_FILL = 16

K = TypeVar("K")
V = TypeVar("V")


class Recent(Generic[K, V]):
    """Keeps the `limit` values that were used last. One thread at a time uses it."""

    def __init__(self, limit: int) -> None:
        self._limit, self._values = limit, OrderedDict[K, V]()

    def get(self, key: K) -> V | None:
        if (value := self._values.get(key)) is not None:
            self._values.move_to_end(key)
        return value

    def put(self, key: K, value: V) -> V:
        self._values[key] = value
        if len(self._values) > self._limit:
            self._values.popitem(last=False)
        return value


def cache_folder() -> Path:
    return Path(os.environ.get("CROSSTIE_CACHE") or platformdirs.user_cache_dir("crosstie")).expanduser()


def write_atomically(path: Path, data: bytes) -> None:
    """A reader sees the old file or the whole new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(data)
        replace_file(draft, path)


def _entry(kind: str, key: str) -> Path:
    return cache_folder() / kind / hashlib.sha256(key.encode()).hexdigest()[:_NAME_LENGTH]


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    data = stored[_DIGEST_BYTES:]
    return data if hashlib.sha256(data).digest() == stored[:_DIGEST_BYTES] else None


def lookup(kind: str, key: str) -> bytes | None:
    """What `store` kept under this key. None when it is missing, was evicted or is damaged."""
    path = _entry(kind, key)
    with contextlib.suppress(OSError):
        os.utime(path)
    return _read(path)


def store(kind: str, key: str, data: bytes, *, shares: int = 1) -> None:
    """Keep something that can be built again, so a cache that cannot be written only costs time.

    A kind whose entries are huge may ask for several `shares` of the room that a kind has.
    """
    path, limit = _entry(kind, key), shares * _limit_bytes()
    with contextlib.suppress(OSError):
        write_atomically(path, hashlib.sha256(data).digest() + data)
        # Listing the folder is slow and processes share no count, so it is done by lot, more often for large entries.
        if int(path.name, 16) / 16**_NAME_LENGTH * limit <= max(len(data), _BLOCK_BYTES) * _TRIMS_PER_FILL:
            _trim(path.parent, limit)


def _limit_bytes() -> int:
    megabytes = os.environ.get("CROSSTIE_CACHE_MB", "").strip() or str(DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        raise Error(f"CROSSTIE_CACHE_MB is a whole number of megabytes, not {megabytes!r}")
    return int(megabytes) * 10**6


def _trim(folder: Path, limit: int) -> None:
    """Evict the entries that were used longest ago. A file that `store` did not write is left alone."""
    entries = []
    for path in folder.glob("[0-9a-f]" * _NAME_LENGTH):
        with contextlib.suppress(OSError):
            status = path.stat()
            entries.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), path))
    excess = sum(size for _, size, _ in entries) - limit
    for _, size, path in sorted(entries):
        if excess > 0 and _read(path) is not None:
            path.unlink(missing_ok=True)
            excess -= size


def cached(kind: str, key: str, build: Callable[[], bytes], *, shares: int = 1) -> bytes:
    """`key` must hold all that the result depends on: source, flags, compiler and target."""
    data = lookup(kind, key)
    if data is None:
        data = build()
        store(kind, key, data, shares=shares)
    return data
