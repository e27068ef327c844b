"""The element types and the quantised types, for backends."""

from crosstie.core.graph.dtypes import *  # noqa: F403
