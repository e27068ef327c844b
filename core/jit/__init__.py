"""Turns Python functions into plans, and calls them."""

from crosstie.core.jit.jitted import Jitted, Pending
from crosstie.core.jit.loops import loop
from crosstie.core.jit.options import jit, on

__all__ = ["Jitted", "Pending", "jit", "loop", "on"]
