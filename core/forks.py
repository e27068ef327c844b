"""Locks that a forked child can use, though the thread that held them did not come along."""

import threading
import weakref
from contextlib import AbstractContextManager

from crosstie.core.system import after_fork


class Guarded:
    """Something with a lock. Take it as `with x.lock:`, the one form that Ctrl-C cannot leave held."""

    def __init__(self) -> None:
        self.lock: AbstractContextManager[object] = threading.RLock()
        _guarded.add(self)

    def forked(self) -> None:
        """Called in the child, before anything else runs."""
        self.lock = threading.RLock()


_guarded = weakref.WeakSet[Guarded]()


def _renew_locks() -> None:
    for each in list(_guarded):
        each.forked()


after_fork(_renew_locks)
