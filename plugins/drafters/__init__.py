"""The built-in drafters. A package adds its own through the `crosstie_drafters` hook."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import crosstie as ct

if TYPE_CHECKING:
    from crosstie.plugins.generation import Drafter


@ct.hookimpl
def crosstie_drafters() -> Sequence[type[Drafter]]:
    from crosstie.plugins.drafters.heads import Heads
    from crosstie.plugins.drafters.smaller_model import SmallerModel

    return [Heads, SmallerModel]
