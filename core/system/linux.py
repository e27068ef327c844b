"""Reads Linux's /proc and /sys. Elsewhere the files are absent, so every answer is empty."""

from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def text_of(path: Path) -> str:
    try:
        return path.read_text("utf-8", "replace").strip()
    except OSError:
        return ""


def numbers_in(path: Path) -> dict[str, int]:
    """Of a file with lines such as `inactive_file 4096` or `SwapFree: 8 kB`. Sizes come in bytes."""
    rows = (line.split() for line in text_of(path).splitlines())
    numbered = (row for row in rows if len(row) > 1 and row[1].isdecimal())
    return {row[0].rstrip(":"): int(row[1]) * (1024 if row[-1] == "kB" else 1) for row in numbered}


def control_groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's control groups and of their parents, in both versions of the interface."""
    for line in text_of(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / each for each in (group, *group.parents))
