"""Chooses tokens on the device.

A token is the one with the highest logit plus Gumbel noise, and the noise is a hash of the seed, the position and the
token. So a choice depends on nothing else: not on the other sequences, and not on what was drafted.
"""

import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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
_LIMITS = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-100, 100),
    "frequency_penalty": (-100, 100),
}


@dataclass(frozen=True)
class Sampling:
    """Penalties and biases apply first, then temperature, top-k, top-p and min-p. A temperature of 0 is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    """Divides a positive logit, and multiplies a negative one, for each token of the prompt and the reply so far."""
    presence_penalty: float = 0.0
    """Is taken from the logit of each token of the reply so far."""
    frequency_penalty: float = 0.0
    """Is taken once for each time that the reply has had the token."""
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        settings = [(name, getattr(self, name), limits) for name, limits in _LIMITS.items()]
        settings += [(f"the bias of token {token}", bias, (-1e6, 1e6)) for token, bias in self.logit_bias.items()]
        for name, value, (lowest, highest) in settings:
            if not (isinstance(value, Real) and lowest <= float(value) <= highest):
                raise GenerationError(f"{name} must be a number from {lowest:,.7g} to {highest:,.7g}, not {value!r}")
        whole_number("top_k", self.top_k, 0, MAX_TOP_K)
        if self.seed is not None:
            whole_number("seed", self.seed, -(2**63), 2**64 - 1)

    @property
    def greedy(self) -> bool:
        return self.temperature < _COLDEST or self.top_k == 1 or self.top_p == 0

    @property
    def changes_logits(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty or self.logit_bias)


class Dials(NamedTuple):
    """The settings of several sequences, each [sequences, 1, 1]."""

    coldness: Tensor
    """1 / temperature."""
    top_k: Tensor
    """1 for a greedy sequence."""
    top_p: Tensor
    """Where it is off, more than rounding can reach."""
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
        column([1 if each.greedy else 1 / each.temperature for each in samplings], np.float32),
        column([1 if each.greedy else each.top_k for each in samplings], np.int32),
        column([2 if each.greedy or each.top_p == 1 else each.top_p for each in samplings], np.float32),
        column([math.log(each.min_p) if each.min_p else -1e30 for each in samplings], np.float32),
        column(keys, np.int32),
    )


class Sampler(NamedTuple):
    """The work that some sequences' settings call for. Each kind is compiled once, whatever the settings."""

    candidates: int = 0
    """How many of the best logits the sequences with a top-k need."""
    unlimited: bool = False
    """Whether a sequence draws without a top-k."""
    rounds: int = 0
    """How many draws the top-p of such a sequence may reject."""

    @staticmethod
    def serving(samplings: Sequence[Sampling], vocabulary: int) -> "Sampler":
        widest = max((each.top_k for each in samplings if not each.greedy), default=0)
        candidates = next(count for count in (0, *CANDIDATE_COUNTS) if count >= widest)
        shares = [each.top_p for each in samplings if not each.greedy and not each.top_k]
        if min(shares, default=1) == 1:
            return Sampler(candidates, bool(shares))
        # Each rejection leaves a uniform share of the mass, so the number of rejections is Poisson.
        mean = min(-math.log(min(shares)), math.log(vocabulary))
        enough = (count for count in _ROUND_COUNTS if mean**count / math.factorial(count) < _ESCAPE_CHANCE)
        return Sampler(candidates, True, next(enough, _ROUND_COUNTS[-1]))

    def choose(self, logits: Tensor, positions: Tensor, dials: Dials) -> Tensor:
        """The token that follows each of positions[sequences, tokens]."""
        if not self.candidates and not self.unlimited:
            return _best(logits)[..., 0]
        keys = _mix(_mix(positions[..., None]) + dials.key)
        ways = [self._among_best] if self.candidates else []
        ways += [self._among_all] if self.unlimited else []
        choices = [way(logits, keys, dials) for way in ways]
        return (ct.where(dials.top_k > 0, *choices) if len(choices) > 1 else choices[0])[..., 0]

    def _among_best(self, logits: Tensor, keys: Tensor, dials: Dials) -> Tensor:
        best, ids = ct.top_k(logits, min(self.candidates, logits.shape[-1]))
        scaled = ct.where(ct.arange(best.shape[-1]) < dials.top_k, (best - best[..., :1]) * dials.coldness, EXCLUDED)
        totals = ct.cumulative_sum(ct.exp(scaled), axis=-1)
        in_nucleus = totals - ct.exp(scaled) <= totals[..., -1:] * dials.top_p
        scores = ct.where(in_nucleus, _scores(scaled, keys, ids, dials), EXCLUDED)
        return _pick(ids, _best(scores))

    def _among_all(self, logits: Tensor, keys: Tensor, dials: Dials) -> Tensor:
        """Top-p without sorting: a draw that the likelier tokens crowd out goes, with all that is less likely."""
        scaled = (logits - ct.max(logits, axis=-1, keepdims=True)) * dials.coldness
        scores, weights = _scores(scaled, keys, ct.arange(logits.shape[-1]), dials), ct.exp(scaled)
        budget = ct.sum(weights, axis=-1, keepdims=True) * dials.top_p
        for _ in range(self.rounds):
            drawn = _pick(scaled, _best(scores))
            likelier = ct.sum(ct.where(scaled > drawn, weights, 0.0), axis=-1, keepdims=True)
            scores = ct.where((likelier <= budget) | (scaled > drawn), scores, EXCLUDED)
        return _best(scores)


def _scores(scaled: Tensor, keys: Tensor, ids: Tensor, dials: Dials) -> Tensor:
    noisy = scaled + ct.where(dials.top_k == 1, 0.0, _gumbel(keys, ids))
    return ct.where(scaled >= dials.log_min_p, noisy, EXCLUDED)


def _best(scores: Tensor) -> Tensor:
    """In one pass, where `ct.argmax` takes two because a NaN must win."""
    return ct.top_k(scores, 1)[1]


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
