"""A request, what it has produced so far, and what that cost."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from crosstie.plugins.generation.grammars import Grammar
from crosstie.plugins.generation.sampling import Sampling, key_of
from crosstie.plugins.generation.steering import Guide, Logprobs

if TYPE_CHECKING:
    from crosstie.plugins.files import Tokenizer

Finish = Literal["stop", "length", "cancelled"]


@dataclass
class Stats:
    """Compiling and loading weights count in `compile_seconds` alone."""

    prompt_tokens: int = 0
    reused_tokens: int = 0
    tokens: int = 0
    decoded_tokens: int = 0
    """The tokens that decode steps gave: all but the first of each reply, which comes with its prompt."""
    prompt_seconds: float = 0.0
    decode_seconds: float = 0.0
    compile_seconds: float = 0.0
    drafted: list[int] = field(default_factory=list)
    """How many drafts there were at each depth."""
    accepted: list[int] = field(default_factory=list)
    recomputed_tokens: int = 0
    """The tokens that ran a second time, since their sequence had to give up its pages."""

    def count_drafts(self, depth: int, accepted: int) -> None:
        for counts, reached in ((self.drafted, depth), (self.accepted, accepted)):
            counts += [0] * (depth - len(counts))
            for place in range(reached):
                counts[place] += 1

    @property
    def acceptance(self) -> list[float]:
        """For each depth, the share of its drafts that stood."""
        return [kept / made for kept, made in zip(self.accepted, self.drafted, strict=True)]

    def as_dict(self) -> dict[str, Any]:
        read = self.prompt_tokens - self.reused_tokens
        return asdict(self) | {
            "prompt_tokens_per_second": read / self.prompt_seconds if self.prompt_seconds else 0.0,
            "tokens_per_second": self.decoded_tokens / self.decode_seconds if self.decode_seconds else 0.0,
            "acceptance": self.acceptance,
        }


class Update(NamedTuple):
    """What one step added to a request."""

    request: Request
    ids: list[int]
    text: str
    finish: Finish | None


class Request:
    """`ids` includes the token that ended the reply. `text` has neither that token nor a stop string."""

    def __init__(
        self,
        prompt_ids: Sequence[int],
        max_tokens: int,
        sampling: Sampling,
        tokenizer: Tokenizer | None,
        stop: Sequence[str],
        ignore_eos: bool,
        grammar: Grammar | None = None,
        logprobs: int | None = None,
        spelt: Collection[str] = (),
    ) -> None:
        self.prompt_ids, self.max_tokens, self.sampling = list(map(int, prompt_ids)), max_tokens, sampling
        self.key = key_of(sampling)
        self.ids: list[int] = []
        self.text = ""
        self.finish: Finish | None = None
        self.stats = Stats()
        self.logprobs: list[Logprobs] = []
        """One for each of `ids`, if they were asked for."""
        self.error = ""
        """Why it was cancelled, if the engine did that."""
        self.alternatives, self.reports = logprobs, logprobs is not None
        steered = grammar or self.reports or sampling.changes_logits
        self.guide = Guide(self.prompt_ids, sampling, grammar) if steered else None
        self._stream = tokenizer.stream(stop, controls=ignore_eos, spelt=spelt) if tokenizer else None
        self._stop_ids = tokenizer.stop_ids if tokenizer and not ignore_eos else frozenset()

    def __str__(self) -> str:
        return self.text

    def extend(self, tokens: Sequence[int]) -> Update:
        """Take tokens until one of them ends the reply."""
        start, text, stream = len(self.ids), "", self._stream
        for token in tokens:
            if self.guide:
                self.guide.take(token)
                if self.guide.error:
                    self.finish, self.error = "cancelled", f"the grammar could not be followed: {self.guide.error}"
                    break
            self.ids.append(token)
            if stream and token not in self._stop_ids:
                text += stream.push(token)
            stopped = token in self._stop_ids or (stream and stream.stopped)
            if stopped or len(self.ids) == self.max_tokens:
                self.finish = "stop" if stopped else "length"
                text += stream.flush() if stream else ""
                break
        self.text += text
        return Update(self, self.ids[start:], text, self.finish)
