"""The likenesses of the nodes that a device has passed on first use.

They lie beside its certificate, one a line. A program may add one for every op that it runs, so they are appended.
"""

import contextlib
import functools
from collections.abc import Collection
from pathlib import Path

from crosstie.core.cache import write_atomically
from crosstie.core.contract.certificates import Identity

VERSION = 1
_MOST_BYTES = 2**21


class Ledger:
    """What cannot be read is tested again, and what cannot be written holds for this process."""

    def __init__(self, path: Path, identity: Identity) -> None:
        self._path, self._header = path, f"version {VERSION} {ascii(tuple(identity))}"
        self._passed: set[str] = set()

    def _stored(self) -> list[str] | None:
        try:
            header, *lines = self._path.read_text("ascii", "replace").split("\n")
        except OSError:
            return None
        return lines if header == self._header else None

    def lacks(self, likenesses: Collection[str]) -> set[str]:
        if not self._passed.issuperset(likenesses):
            self._passed.update(self._stored() or ())
        return set(likenesses) - self._passed

    def add(self, likenesses: Collection[str]) -> None:
        self._passed.update(likenesses)
        with contextlib.suppress(OSError):
            if self._stored() is None or self._path.stat().st_size > _MOST_BYTES:
                self._start()
            with self._path.open("a", encoding="ascii") as file:
                file.write("".join(f"{each}\n" for each in likenesses))

    def clear(self) -> None:
        self._passed.clear()
        with contextlib.suppress(OSError):
            self._start()

    def _start(self) -> None:
        write_atomically(self._path, f"{self._header}\n".encode())


@functools.lru_cache(maxsize=64)
def ledger_beside(certificate: Path, identity: Identity) -> Ledger:
    return Ledger(certificate.with_suffix(".passed"), identity)
