"""What the host adds to a choice of tokens: penalties, biases and a grammar's mask. Also the chances that it reports.

These depend on the tokens so far, so a steered step cannot be queued behind another.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.generation.grammars import Grammar
from crosstie.plugins.generation.sampling import EXCLUDED, Sampling

MAX_ALTERNATIVES = 20


class Logprobs(NamedTuple):
    """A token's log probability and the likeliest tokens', as the model gave them before any setting applied."""

    token: int
    logprob: float
    best: list[tuple[int, float]]


class Steering(NamedTuple):
    """For each logit [sequences, tokens, vocabulary]."""

    offsets: Any
    penalties: Any
    """The repetition penalties, or None where no sequence has one."""

    def applied(self, logits: Tensor) -> Tensor:
        if self.penalties is not None:
            logits = ct.where(logits > 0, logits / self.penalties, logits * self.penalties)
        return ct.add(logits, self.offsets)


class Guide:
    """Steers one request."""

    def __init__(self, prompt_ids: Sequence[int], sampling: Sampling, grammar: Grammar | None) -> None:
        self.sampling, self._progress = sampling, grammar.start() if grammar else None
        self._counts, self._seen = Counter[int](), set(prompt_ids)

    @property
    def error(self) -> str:
        """Why the grammar could not be followed further."""
        return self._progress.error if self._progress else ""

    def take(self, token: int) -> None:
        self._counts[token] += 1
        self._seen.add(token)
        if self._progress:
            self._progress.take(token)

    def fill(self, offsets: NDArray[np.float32], penalties: NDArray[np.float32] | None, drafts: Sequence[int]) -> None:
        """Its rows of a `Steering`: one for the next token, and one for that after each draft."""
        sampling = self.sampling
        offsets[:, list(sampling.logit_bias)] = list(sampling.logit_bias.values())
        for place, row in enumerate(offsets if sampling.changes_logits else ()):
            counts = self._counts + Counter(drafts[:place])
            row[list(counts)] -= sampling.presence_penalty + sampling.frequency_penalty * np.array([*counts.values()])
            if penalties is not None:
                penalties[place, [*self._seen, *drafts[:place]]] = sampling.repetition_penalty
        for row, allowed in zip(offsets, self._progress.allowed(drafts) if self._progress else (), strict=False):
            known = min(len(row), len(allowed))
            np.copyto(row[:known], np.float32(EXCLUDED), where=~allowed[:known])
            row[known:] = EXCLUDED


def steering_for(guides: Sequence[Guide | None], drafts: NDArray[np.int32], vocabulary: int) -> Steering:
    """`drafts` is [lanes, depth], and the guides are those of the first lanes."""
    shape = (len(drafts), drafts.shape[1] + 1, vocabulary)
    repeats = any(guide and guide.sampling.repetition_penalty != 1 for guide in guides)
    steering = Steering(np.zeros(shape, np.float32), np.ones(shape, np.float32) if repeats else None)
    for lane, guide in enumerate(guides):
        if guide:
            guide.fill(steering.offsets[lane], steering.penalties[lane] if repeats else None, drafts[lane].tolist())
    return steering


class Chances(NamedTuple):
    """Log probabilities, for each of [sequences, tokens]."""

    chosen: Any
    best: Any
    best_ids: Any

    @staticmethod
    def of(logits: Tensor, chosen: Tensor) -> "Chances":
        """Traced."""
        logs = ct.log_softmax(logits)
        best = ct.top_k(logs, min(MAX_ALTERNATIVES, logs.shape[-1]))
        return Chances(ct.take_along_axis(logs, chosen[..., None])[..., 0], *best)

    def listed(self, lane: int, tokens: Sequence[int], alternatives: int) -> list[Logprobs]:
        chosen, best, ids = (each[lane].tolist() for each in self)
        return [
            Logprobs(token, chosen[at], list(zip(ids[at], best[at], strict=True))[:alternatives])
            for at, token in enumerate(tokens)
        ]
