"""Sampled tokens follow the distribution that the settings describe."""

import numpy as np
import pytest

import crosstie as ct
from crosstie.plugins.generation import GenerationError, Sampling, load
from crosstie.plugins.generation.sampling import Sampler, dials_of, key_of
from tests.plugins.generation.models import finish, small
from tests.support.devices import on_devices

LOGITS = np.random.default_rng(0).normal(0, 1.5, 100).astype(np.float32)
SETTINGS = [
    dict(temperature=1.0),
    dict(temperature=0.5, min_p=0.05),
    dict(temperature=1.5, top_k=7),
    dict(temperature=1.0, top_k=80),
    dict(temperature=1.0, top_p=0.9),
    dict(temperature=4.0, top_p=0.15),
    dict(temperature=0.8, top_k=20, top_p=0.7, min_p=0.02),
    dict(temperature=0.0, top_p=0.5),
]


def distribution(logits, sampling):
    order = np.argsort(-logits)[: 1 if sampling.greedy else sampling.top_k or None]
    chances = np.exp((logits[order] - logits.max()).astype(float) / (sampling.temperature or 1))
    chances /= chances.sum()
    chances *= (np.cumsum(chances) - chances < sampling.top_p) & (chances >= chances[0] * sampling.min_p)
    return np.bincount(order, chances / chances.sum(), len(logits))


def assert_follows(tokens, chances):
    counts, expected = np.bincount(np.ravel(tokens), minlength=len(chances)), chances * np.size(tokens)
    assert not counts[chances == 0].any()
    common = expected >= 5
    counts, expected = (np.append(x[common], x[~common].sum()) for x in (counts, expected))
    statistic, freedom = ((counts - expected) ** 2 / np.maximum(expected, 1)).sum(), len(counts) - 1
    assert statistic < freedom + 4.5 * np.sqrt(2 * freedom)


def draw(device, samplings, count):
    sampler, dials = Sampler.serving(samplings, len(LOGITS)), dials_of(samplings, list(map(key_of, samplings)))
    logits, positions = np.tile(LOGITS, (len(samplings), count, 1)), np.tile(np.arange(count), (len(samplings), 1))
    return np.asarray(ct.jit(sampler.choose, device, strict=True)(logits, positions, dials))


@on_devices("reference", slow=("cpu", "cuda", "vulkan", "opencl", "openvino"))
def test_each_sequence_follows_its_own_settings(device):
    samplings = [Sampling(**settings, seed=seed) for seed, settings in enumerate(SETTINGS)]
    for sampling, tokens in zip(samplings, draw(device, samplings, 1200), strict=True):
        assert_follows(tokens, distribution(LOGITS, sampling))


def test_the_test_notices_a_slightly_wrong_temperature():
    with pytest.raises(AssertionError):
        assert_follows(draw("reference", [Sampling(0.8, seed=0)], 1200), distribution(LOGITS, Sampling(1.0)))


def test_a_choice_does_not_depend_on_what_the_neighbours_need():
    samplings = [Sampling(**settings, seed=5) for settings in SETTINGS]
    together = draw("reference", samplings, 50)
    np.testing.assert_array_equal([draw("reference", [each], 50)[0] for each in samplings], together)


def test_seeds_and_positions_give_independent_draws():
    tokens = draw("reference", [Sampling(1.0, top_k=3, seed=seed) for seed in range(40)], 40)
    chances = distribution(LOGITS, Sampling(1.0, top_k=3))
    for first, second in ((tokens[::2], tokens[1::2]), (tokens[:, ::2], tokens[:, 1::2])):
        assert_follows(first * len(LOGITS) + second, np.outer(chances, chances).ravel())


def test_speculation_keeps_the_targets_distribution(tmp_path):
    target, other = (small(tmp_path, layers=1, vocabulary=8, seed=seed) for seed in (0, 1))
    engine = load(target, "reference", draft=2, draft_model=other, parallel=50, ctx=16)
    requests = [engine.submit([1], 3, Sampling(1.0, seed=seed)) for seed in range(300)]
    while engine.busy:
        engine.step()
    assert 0.1 < engine.stats.acceptance[0] < 0.9

    def after(*ids):
        return distribution(engine.logits([1, *ids])[-1], Sampling(1.0))

    joint = sum(after()[a] * after(a)[:, None] * [after(a, b) for b in range(8)] for a in range(8))
    assert_follows([request.ids[1] * 8 + request.ids[2] for request in requests], joint.ravel())


def test_a_seed_repeats_a_reply_and_no_seed_does_not(tmp_path):
    engine = load(small(tmp_path), "reference")
    first, again, other, *unseeded = (
        finish(engine, [[1]], 12, Sampling(1.0, seed=s))[0] for s in (7, 7, -7, None, None)
    )
    assert first == again != other and unseeded[0] != unseeded[1]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"min_p": "0"},
        {"top_k": 2000},
        {"seed": 0.5},
    ],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(GenerationError, match=f"^{next(iter(settings))} must be"):
        Sampling(**settings)
