"""Speed by llama-bench's method, through the same requests and steps that serve a user."""

import statistics
import time

import numpy as np

from crosstie.plugins.generation.engine import GREEDY, Engine
from crosstie.plugins.generation.errors import ContextExceeded, GenerationError, whole_number
from crosstie.plugins.generation.requests import Request
from crosstie.plugins.generation.sampling import Sampling

_WARM_UP_TOKENS = 8


def bench(
    engine: Engine,
    prompt: int = 512,
    tokens: int = 128,
    depth: int = 0,
    repeats: int = 5,
    sampling: Sampling = GREEDY,
    *,
    warm_up_seconds: float = 0.0,
) -> dict[str, float]:
    """Tokens per second on random ids, after `depth` others: the mean and deviation of `repeats` runs after a warm-up.

    `pp` is for one prompt, up to its first token. `tg` is the total of all the engine's slots decoding together.
    A length of 0 leaves that part out. The warm-up is repeated for `warm_up_seconds`, not counting compilation.
    """
    for name, value in (("prompt", prompt), ("tokens", tokens), ("depth", depth)):
        whole_number(name, value, 0)
    whole_number("repeats", repeats, 1)
    needed = depth + max(prompt + 1, tokens + 2)
    if needed > engine.context:
        raise ContextExceeded(f"this benchmark needs a context (--ctx) of {needed:,}, not {engine.context:,}")
    limits = engine.session.limits
    together = engine.parallel * limits.pages_for(depth + tokens + 2) * limits.page if tokens else 0
    if together > (capacity := engine.occupancy.capacity):
        raise ContextExceeded(f"this benchmark needs a pool (--pool) of {together:,}, not {capacity:,}")
    if engine.busy:
        raise GenerationError("the engine has requests to finish before it can be timed")
    rng, reuse = np.random.default_rng(0), engine.reuse
    results: dict[str, float] = {}

    def random_ids(count: int) -> list[int]:
        return list(map(int, rng.integers(0, engine.vocabulary, count)))

    def working_seconds() -> float:
        return time.perf_counter() - engine.session.executables.seconds

    def time_prompt(count: int) -> float:
        ids, slot = random_ids(depth + count), engine.session.slots[0]
        for each in engine.session.slots:
            engine.session.store.end(each)
        while slot.length < depth:
            engine.session.read(slot, ids[:depth]).result()
        start = time.perf_counter()
        while slot.length < len(ids):
            engine.session.read(slot, ids)
        request = Request(ids[-1:], 1, sampling, None, (), ignore_eos=True)
        engine.decoder.first_token(slot.length - 1, request).result()
        return count / (time.perf_counter() - start)

    def time_decoding(count: int) -> float:
        requests = [engine.submit(random_ids(depth + 1), count + 1, sampling, (), True) for _ in range(engine.parallel)]
        while not all(request.ids for request in requests):
            engine.step(prompts_first=True)
        before, start = engine.stats.tokens, working_seconds()
        while engine.busy:
            engine.step()
        return (engine.stats.tokens - before) / (working_seconds() - start)

    engine.reuse = False
    try:
        for name, run, count in (("pp", time_prompt, prompt), ("tg", time_decoding, tokens)):
            if count:
                warm = working_seconds() + warm_up_seconds
                run(count if name == "pp" else min(count, _WARM_UP_TOKENS))
                while working_seconds() < warm:
                    run(count)
                rates = [run(count) for _ in range(repeats)]
                results |= {name: statistics.fmean(rates), f"{name}_stddev": statistics.pstdev(rates)}
    finally:
        engine.reuse = reuse
    return results
