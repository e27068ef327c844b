"""What a drafter is. A package offers its own classes through the `crosstie_drafters` hook."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.architectures.batch import Batch
from crosstie.plugins.architectures.model import Model
from crosstie.plugins.files import ModelFile
from crosstie.plugins.generation.limits import Limits
from crosstie.plugins.generation.session import Session

MAX_DEPTH = 15

Choose = Callable[[Tensor, Tensor], Tensor]
"""From logits[sequences, 1, vocabulary] and positions[sequences, 1], the next tokens, by the target's noise."""


class Drafter(ABC):
    """Guesses the next few tokens. A wrong guess costs time, and never changes the text."""

    name: ClassVar[str]
    max_depth = MAX_DEPTH
    weight_bytes = 0
    cost = 0.0
    """Roughly what one drafted token costs, as a share of one of the target's steps."""
    lags = False
    """Whether it misses the steps that draft nothing, and must then `catch_up`."""

    @abstractmethod
    def __init__(self, target: Model, file: ModelFile, draft_file: ModelFile | None) -> None: ...

    @classmethod
    def suits(cls, target: Model, draft_file: ModelFile | None) -> bool:
        """Whether to use it when no drafter is named."""
        return False

    def state_bytes(self, limits: Limits) -> int:
        return 0

    @abstractmethod
    def attach(self, session: Session) -> None:
        """Allocate state, on `session.last`. To see the hidden states of every batch, set `session.follower`."""

    @abstractmethod
    def propose(self, start: Batch, depth: int, choose: Choose) -> Sequence[Tensor]:
        """Traced: `depth` tokens [sequences, 1] to follow the one of each sequence in `start`."""

    def settle(self, verified: Batch, accepted: Tensor) -> None:  # noqa: B027
        """Traced: of the drafts in `verified`, each sequence keeps the first accepted[sequences, 1]."""

    def warm_up(self) -> None:  # noqa: B027
        """Compile what it runs outside the target's steps."""

    def catch_up(self, slot: int, ids: Sequence[int], known: int) -> None:  # noqa: B027
        """For one that lags: drafts are next wanted after `ids`. It last settled after `known` of them, or never."""


def continued(start: Batch, tokens: Tensor, offset: int = 0, snapshots: int = 1) -> Batch:
    """Traced: tokens[sequences, n] from `offset` places after those of `start`. Past the context they are padding."""
    width = tokens.shape[1]
    wanted = start.positions + (ct.arange(offset, offset + width) if width > 1 else offset)
    positions = ct.where((start.positions >= 0) & (wanted < start.context), wanted, -1)
    return start._replace(
        tokens=tokens,
        positions=positions,
        cells=cells_of(start.slots, positions, start.context),
        counts=ct.constant([width] * len(tokens)),
        snapshots=snapshots,
    )


def cells_of(slots: Tensor, positions: Tensor, context: int) -> Tensor:
    return ct.where(positions < 0, -1, ct.broadcast_to(slots[:, None], positions.shape) * context + positions)
