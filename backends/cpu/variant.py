"""What a tuned kernel tells the device about itself."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from crosstie.backends.cpu.steps import Binding, Step
from crosstie.core.graph import Node, Op


class Variant(NamedTuple):
    name: str
    op: type[Op] | tuple[type[Op], ...]
    steps: Callable[[Node, Binding], Sequence[Step]]
    accepts: Callable[[Node], bool] = lambda node: True
