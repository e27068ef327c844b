"""Scalar expressions, for backends."""

from crosstie.core.graph.expansions import EXPANSIONS as EXPANSIONS
from crosstie.core.graph.expansions import expanded as expanded
from crosstie.core.graph.expr import *  # noqa: F403
