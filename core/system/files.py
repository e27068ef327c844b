"""Files that several processes share, and the standard streams."""

import io
import os
import sys
import time
from contextlib import AbstractContextManager
from pathlib import Path

_REPLACE_RETRIES, _RETRY_SECONDS = 40, 0.05


def locked(path: Path) -> AbstractContextManager[object]:
    """Holds other processes off. The file is only a lock, and keeps no data."""
    import filelock  # It imports asyncio, which a program that stores nothing should not wait for.

    return filelock.FileLock(path)


def replace_file(draft: Path, path: Path) -> None:
    """Windows refuses while anything reads the old file, so there it waits a little for readers to finish."""
    for _ in range(_REPLACE_RETRIES if sys.platform == "win32" else 0):
        try:
            return os.replace(draft, path)
        except PermissionError:
            time.sleep(_RETRY_SECONDS)
    os.replace(draft, path)


def use_utf8_streams() -> None:
    """On Windows, pipes and redirected files otherwise get a code page that cannot spell most of the world's text."""
    if sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING"):
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
