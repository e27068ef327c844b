"""A request, what it has produced so far, and what that cost."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from crosstie.plugins.generation.sampling import Sampling, key_of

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
    ) -> None:
        self.prompt_ids, self.max_tokens, self.sampling = list(map(int, prompt_ids)), max_tokens, sampling
        self.key = key_of(sampling)
        self.ids: list[int] = []
        self.text = ""
        self.finish: Finish | None = None
        self.stats = Stats()
        self._stream = tokenizer.stream(stop, controls=ignore_eos) if tokenizer else None
        self._stop_ids = tokenizer.stop_ids if tokenizer and not ignore_eos else frozenset()

    def extend(self, tokens: Sequence[int]) -> Update:
        """Take tokens until one of them ends the reply."""
        start, text, stream = len(self.ids), "", self._stream
        for token in tokens:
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
