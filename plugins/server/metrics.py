"""What the server has done, for Prometheus."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from crosstie.plugins.generation import Engine

_BUCKET_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0)


class Metrics:
    def __init__(self, engine: Engine | None) -> None:
        registry = self._registry = CollectorRegistry()
        self.outcomes = Counter("crosstie_requests", "Admitted requests.", ["outcome"], registry=registry)
        self.errors = Counter("crosstie_errors", "Error responses.", ["code"], registry=registry)
        self.first_token = Histogram(
            "crosstie_first_token_seconds",
            "Time from admission to the first token.",
            buckets=_BUCKET_SECONDS,
            registry=registry,
        )
        for outcome in ("stop", "length", "cancelled"):
            self.outcomes.labels(outcome)
        if engine:
            registry.register(_EngineCounts(engine))

    def render(self) -> bytes:
        return generate_latest(self._registry)


class _EngineCounts(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        engine, stats = self._engine, self._engine.stats
        yield GaugeMetricFamily("crosstie_slots", "Sequences that can run at once.", engine.parallel)
        yield GaugeMetricFamily("crosstie_requests_running", "Requests that hold a slot.", engine.running)
        yield GaugeMetricFamily("crosstie_requests_waiting", "Requests that wait for a slot.", engine.waiting)
        capacity, in_use, kept = engine.occupancy
        yield GaugeMetricFamily("crosstie_pool_tokens", "Tokens that the pool can hold.", capacity)
        yield GaugeMetricFamily("crosstie_pool_tokens_in_use", "Those in the pages of sequences.", in_use)
        yield GaugeMetricFamily("crosstie_pool_tokens_kept", "Those in prefixes that no sequence is using.", kept)
        yield CounterMetricFamily("crosstie_recomputed_tokens", "Run again for want of pages.", stats.recomputed_tokens)
        yield CounterMetricFamily("crosstie_prompt_tokens", "Prompt tokens, reused or not.", stats.prompt_tokens)
        yield CounterMetricFamily("crosstie_reused_tokens", "Prompt tokens that the pool held.", stats.reused_tokens)
        yield CounterMetricFamily("crosstie_generated_tokens", "Tokens of replies.", stats.tokens)
        yield CounterMetricFamily("crosstie_prompt_seconds", "Time spent on prompts.", stats.prompt_seconds)
        yield CounterMetricFamily("crosstie_decode_seconds", "Time spent on decoding.", stats.decode_seconds)
        yield _by_depth("crosstie_drafted_tokens", "Drafts that were checked.", stats.drafted)
        yield _by_depth("crosstie_accepted_tokens", "Drafts that were kept.", stats.accepted)


def _by_depth(name: str, meaning: str, counts: Sequence[int]) -> Metric:
    family = CounterMetricFamily(name, meaning, labels=["depth"])
    for depth, count in enumerate(counts, 1):
        family.add_metric([str(depth)], count)
    return family
