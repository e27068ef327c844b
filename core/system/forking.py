"""Windows has no fork."""

import os
import sys
from collections.abc import Callable


def after_fork(call: Callable[[], object]) -> None:
    """Have every forked child call this, before anything else runs."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=call)
