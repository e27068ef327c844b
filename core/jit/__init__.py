"""Turns Python functions into plans, and calls them."""

from crosstie.core.jit.eager import Eager
from crosstie.core.jit.jitted import Jitted, Pending
from crosstie.core.jit.loops import loop
from crosstie.core.jit.options import jit, on
from crosstie.core.tracing.tensor import use_runtime

use_runtime(Eager())

__all__ = ["Jitted", "Pending", "jit", "loop", "on"]
