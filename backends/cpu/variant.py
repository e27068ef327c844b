"""What a tuned kernel tells the device about itself."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from crosstie.backends import Node, Op
from crosstie.backends.cpu.steps import Binding, Step


class Variant(NamedTuple):
    name: str
    op: type[Op] | tuple[type[Op], ...]
    steps: Callable[[Node, Binding], Sequence[Step]]
    accepts: Callable[[Node], bool] = lambda node: True
    every_type: bool = False
    """It takes every element type, and not only the basic ones."""
