"""What the server has done, in Prometheus's text format."""

from collections import Counter
from collections.abc import Mapping

from crosstie.plugins.generation import Engine

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_BUCKET_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.outcomes = Counter(dict.fromkeys(("stop", "length", "cancelled"), 0))
        self.errors = Counter[str]()
        self._waits = Counter[float]()
        self._wait_count, self._wait_seconds = 0, 0.0

    def first_token(self, seconds: float) -> None:
        self._wait_count += 1
        self._wait_seconds += seconds
        self._waits.update(bucket for bucket in _BUCKET_SECONDS if seconds <= bucket)

    def render(self) -> str:
        engine, stats = self._engine, self._engine.stats
        waits: dict[str, float] = {f'_bucket{{le="{bucket}"}}': self._waits[bucket] for bucket in _BUCKET_SECONDS}
        waits |= {'_bucket{le="+Inf"}': self._wait_count, "_count": self._wait_count, "_sum": self._wait_seconds}
        drafted, accepted = (_labelled("depth", dict(enumerate(each, 1))) for each in (stats.drafted, stats.accepted))
        return "".join(
            [
                _family("slots", "gauge", "Sequences that can run at once.", engine.parallel),
                _family("requests_running", "gauge", "Requests that hold a slot.", engine.running),
                _family("requests_waiting", "gauge", "Requests that wait for a slot.", engine.waiting),
                _family("requests_total", "counter", "Admitted requests.", _labelled("outcome", self.outcomes)),
                _family("errors_total", "counter", "Error responses.", _labelled("code", self.errors)),
                _family("prompt_tokens_total", "counter", "Prompt tokens, reused or not.", stats.prompt_tokens),
                _family("reused_tokens_total", "counter", "Prompt tokens that a slot held.", stats.reused_tokens),
                _family("generated_tokens_total", "counter", "Tokens of replies.", stats.tokens),
                _family("drafted_tokens_total", "counter", "Drafts that were checked.", drafted),
                _family("accepted_tokens_total", "counter", "Drafts that were kept.", accepted),
                _family("prompt_seconds_total", "counter", "Time spent on prompts.", stats.prompt_seconds),
                _family("decode_seconds_total", "counter", "Time spent on decoding.", stats.decode_seconds),
                _family("first_token_seconds", "histogram", "Time from admission to the first token.", waits),
            ]
        )


def _labelled(label: str, counts: Mapping[str, int] | Mapping[int, int]) -> dict[str, float]:
    return {f'{{{label}="{value}"}}': count for value, count in counts.items()}


def _family(name: str, kind: str, meaning: str, samples: float | Mapping[str, float]) -> str:
    values = samples if isinstance(samples, Mapping) else {"": samples}
    lines = [f"# HELP crosstie_{name} {meaning}", f"# TYPE crosstie_{name} {kind}"]
    return "\n".join([*lines, *(f"crosstie_{name}{suffix} {value}" for suffix, value in values.items()), ""])
