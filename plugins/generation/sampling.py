"""Chooses tokens on the device.

A token is the one with the highest logit plus Gumbel noise, and the noise is a hash of the seed, the position and the
token. So a choice depends on nothing else: not on the other sequences, and not on what was drafted.
"""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.generation.errors import GenerationError, whole_number

EXCLUDED = float("-inf")
CANDIDATE_COUNTS = (64, 256, 1024)
MAX_TOP_K = CANDIDATE_COUNTS[-1]
_ROUND_COUNTS = (5, 10, 20, 40)
_ESCAPE_CHANCE = 1e-6
"""How often top-p may let through a token that lies just outside its set."""
_COLDEST = 1e-5


@dataclass(frozen=True)
class Sampling:
    """Temperature applies first, then top-k, top-p and min-p. A temperature of 0 is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, highest in (("temperature", 1e6), ("top_p", 1), ("min_p", 1)):
            value = getattr(self, name)
            if not (isinstance(value, Real) and 0 <= float(value) <= highest):
                raise GenerationError(f"{name} must be a number from 0 to {highest:,.0f}, not {value!r}")
        whole_number("top_k", self.top_k, 0, MAX_TOP_K)
        if self.seed is not None:
            whole_number("seed", self.seed, -(2**63), 2**64 - 1)

    @property
    def greedy(self) -> bool:
        return self.temperature < _COLDEST or self.top_k == 1 or self.top_p == 0


class Dials(NamedTuple):
    """The settings of several sequences, each [sequences, 1, 1]."""

    coldness: Tensor
    """1 / temperature, and 0 for a greedy sequence."""
    top_k: Tensor
    top_p: Tensor
    log_min_p: Tensor
    key: Tensor


def key_of(sampling: Sampling) -> int:
    """The 32 bits from which a sequence's noise comes."""
    seed = secrets.randbits(64) if sampling.seed is None else int(sampling.seed) % 2**64
    return int(np.random.SeedSequence(seed).generate_state(1).view(np.int32)[0])


def dials_of(samplings: Sequence[Sampling], keys: Sequence[int]) -> Dials:
    def column(values: Sequence[float], dtype: type) -> Any:
        return np.array(values, dtype).reshape(-1, 1, 1)

    return Dials(
        column([0 if each.greedy else 1 / each.temperature for each in samplings], np.float32),
        column([1 if each.greedy else each.top_k for each in samplings], np.int32),
        column([1 if each.greedy else each.top_p for each in samplings], np.float32),
        column([math.log(each.min_p) if each.min_p else -1e30 for each in samplings], np.float32),
        column(keys, np.int32),
    )


class Sampler(NamedTuple):
    """The work that some sequences' settings call for. Each kind is compiled once, whatever the settings."""

    random: bool = False
    candidates: int = 0
    """How many of the best logits top-k needs."""
    only_candidates: bool = False
    rounds: int = 0
    """How many draws top-p may reject."""

    @staticmethod
    def serving(samplings: Sequence[Sampling], vocabulary: int) -> "Sampler":
        drawn = [each for each in samplings if not each.greedy]
        if not drawn:
            return Sampler()
        widest, narrowest = max(each.top_k for each in drawn), min(each.top_p for each in drawn)
        candidates = min(next(count for count in CANDIDATE_COUNTS if count >= widest), vocabulary) if widest else 0
        rounds = 0
        if narrowest < 1:
            # Each rejection leaves a uniform share of the mass, so the number of rejections is Poisson.
            mean = min(-math.log(narrowest), math.log(vocabulary))
            chances = {count: mean**count / math.factorial(count) for count in _ROUND_COUNTS}
            rounds = next((count for count in chances if chances[count] < _ESCAPE_CHANCE), _ROUND_COUNTS[-1])
        return Sampler(True, candidates, all(each.top_k for each in drawn), rounds)

    def choose(self, logits: Tensor, positions: Tensor, dials: Dials) -> Tensor:
        """The token that follows each of positions[sequences, tokens]."""
        if not self.random:
            return ct.argmax(logits, axis=-1)
        ids, floor = ct.arange(logits.shape[-1]), None
        if self.candidates:
            best, best_ids = ct.top_k(logits, min(self.candidates, logits.shape[-1]))
            top, within = best[..., :1], ct.arange(best.shape[-1]) < dials.top_k
            floor = ct.where(dials.top_k > 0, ct.min(ct.where(within, best, top), axis=-1, keepdims=True), EXCLUDED)
            if self.only_candidates:
                logits, ids = best, best_ids
        else:
            top = ct.max(logits, axis=-1, keepdims=True)
        scaled = (logits - top) * ct.where(dials.coldness > 0, dials.coldness, 1.0)
        if floor is not None:
            scaled = ct.where(logits >= floor, scaled, EXCLUDED)
        noise = ct.where(dials.coldness > 0, _gumbel(_mix(_mix(positions[..., None]) + dials.key), ids), 0.0)
        scores = ct.where(scaled >= dials.log_min_p, scaled + noise, EXCLUDED)
        if self.rounds:
            scores = self._within_nucleus(scores, scaled, dials.top_p)
        choice = ct.argmax(scores, axis=-1, keepdims=True)
        return (_pick(ids, choice) if self.only_candidates else choice)[..., 0]

    def _within_nucleus(self, scores: Tensor, scaled: Tensor, top_p: Tensor) -> Tensor:
        """Top-p without sorting: a draw that the likelier tokens crowd out goes, with all that is less likely."""
        weights = ct.exp(scaled)
        budget = ct.sum(weights, axis=-1, keepdims=True) * ct.where(top_p < 1, top_p, 2.0)
        for _ in range(self.rounds):
            drawn = _pick(scaled, ct.argmax(scores, axis=-1, keepdims=True))
            likelier = ct.sum(ct.where(scaled > drawn, weights, 0.0), axis=-1, keepdims=True)
            scores = ct.where((likelier <= budget) | (scaled > drawn), scores, EXCLUDED)
        return scores


def _pick(rows: Tensor, columns: Tensor) -> Tensor:
    starts = np.arange(0, rows.size, rows.shape[-1]).reshape(columns.shape)
    return ct.gather(rows.reshape(-1), columns + starts if starts.size > 1 else columns)


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's finaliser. The masks make the shifts unsigned."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x85EBCA6B
    x = (x ^ ((x >> 13) & 0x7FFFF)) * 0xC2B2AE35
    return x ^ ((x >> 16) & 0xFFFF)


def _gumbel(keys: Tensor, ids: Tensor) -> Tensor:
    # Small values are the exact ones in floating point, so they are made to give the large noise that decides.
    uniform = ((_mix(keys ^ _mix(ids)) & 0x7FFFFFFF).astype(ct.f32) + 0.5) * 2.0**-31
    return -ct.log(-ct.log1p(-ct.minimum(uniform, 1 - 2.0**-24)))
