"""The choice of draft length, against made-up clocks."""

import numpy as np
import pytest

from crosstie.plugins.generation.pacing import Pacer


def speed_up(chance, draft_cost, tokens, *, catch_up=0.0, guess=0.1, prompt=40, seed=0):
    """Tokens for each unit of time, where a plain step takes one. `chance` may depend on the place in the text."""
    rng, pacer = np.random.default_rng(seed), Pacer(4, guess)
    made, elapsed, missed = 0, 0.0, prompt * bool(catch_up)
    while made < tokens:
        depth = pacer.depth(1, missed)
        if depth and missed:
            pacer.caught_up(1, missed, missed * catch_up)
            elapsed, missed = elapsed + missed * catch_up, 0
        right = rng.random(depth) < (chance(made) if callable(chance) else chance)
        accepted, seconds = int(np.cumprod(right).sum()), (1 + depth * draft_cost) * rng.uniform(0.95, 1.05)
        pacer.record(1, depth, [accepted], seconds)
        made, elapsed, missed = made + accepted + 1, elapsed + seconds, missed + (bool(catch_up) and not depth)
    return made / elapsed


@pytest.mark.parametrize("catch_up", [0, 0.005, 0.08])
@pytest.mark.parametrize(("chance", "draft_cost"), [(0, 0.1), (0, 0.5), (0.1, 0.15), (0.3, 0.5), (0.9, 1.2)])
def test_drafts_that_do_not_pay_cost_little(chance, draft_cost, catch_up):
    assert min(speed_up(chance, draft_cost, 400, catch_up=catch_up, seed=seed) for seed in range(4)) > 0.95


@pytest.mark.parametrize(("chance", "draft_cost"), [(0.5, 0.1), (0.7, 0.15), (0.9, 0.05), (0.9, 0.4)])
def test_drafts_that_pay_come_near_the_best_fixed_length(chance, draft_cost):
    best = max(sum(chance**place for place in range(depth + 1)) / (1 + depth * draft_cost) for depth in range(5))
    assert np.mean([speed_up(chance, draft_cost, 600, catch_up=0.005, seed=seed) for seed in range(4)]) > 0.9 * best


def test_wrong_drafts_stop_even_when_the_clock_says_that_they_are_free():
    pacer, depths = Pacer(4, 0.1), []
    for turn in range(300):
        depths.append(pacer.depth(1, 0))
        pacer.record(1, depths[-1], [0], 1.0 if depths[-1] else 1.2 if turn < 5 else 0.9)
    assert 0 < sum(depths) < 60


@pytest.mark.parametrize("guess", [0.1, 1.0])
def test_a_long_prompt_is_not_read_again_on_a_hunch(guess):
    assert speed_up(0, guess, 400, catch_up=guess / 4, guess=guess, prompt=2000) > 0.95


def test_drafting_goes_on_after_a_catch_up_that_cost_more_than_expected():
    assert speed_up(0.9, 0.1, 600, catch_up=0.1, prompt=200) > 2


def test_drafting_resumes_when_the_text_gets_easier():
    assert speed_up(lambda made: 0.95 * (made > 200), 0.15, 1200) > 1.7
