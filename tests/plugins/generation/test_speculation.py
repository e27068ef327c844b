"""Drafts and neighbours never change the text."""

import os

import numpy as np
import pytest

from crosstie.backends.simulated import SimulatedDevice, Simulation
from crosstie.plugins.generation import Sampling, load
from tests.plugins.generation.models import PROMPTS, TRAINED, finish, random_ids, small, trained
from tests.support.devices import on_devices, require_device

INVARIANT_DEVICES = ("cpu", "cuda", "vulkan", "opencl")
PROMPT_COUNT = int(os.environ.get("CROSSTIE_TEST_PROMPTS", 5))


def assert_same_text(path, device, prompts, tokens, depths, sampling=Sampling()):  # noqa: B008
    expected = finish(load(path, device, strict=True, ctx=128), prompts, tokens, sampling)
    engine = load(path, device, strict=True, ctx=128, draft=4, parallel=4)
    for engine.draft in sorted({min(depth, engine.draft) for depth in depths}):
        assert [finish(engine, [prompt], tokens, sampling)[0] for prompt in prompts] == expected, engine.draft
        assert finish(engine, prompts, tokens, sampling) == expected, engine.draft
    return engine.stats.acceptance


@pytest.mark.slow
@on_devices(*INVARIANT_DEVICES)
@pytest.mark.parametrize(
    ("architecture", "weight_type"), [("qwen35", "Q4_0"), ("step35", "F16"), ("qwen35", "F16"), ("step35", "Q8_0")]
)
def test_greedy_text_is_the_same_at_every_draft_length_alone_or_among_four(tmp_path, device, architecture, weight_type):
    brief = require_device(device).info.software and "CROSSTIE_TEST_PROMPTS" not in os.environ
    if brief and (architecture, weight_type) != ("qwen35", "Q4_0"):
        pytest.skip("a software driver takes over a minute for each model; set CROSSTIE_TEST_PROMPTS to run them all")
    path = trained(tmp_path, architecture, weight_type)
    acceptance = assert_same_text(path, device, PROMPTS[:PROMPT_COUNT], 32, (0, 3) if brief else range(5))
    assert 0.3 < acceptance[0] < 0.9 and all(acceptance), acceptance


@pytest.mark.parametrize(
    ("architecture", "sampling"), [("qwen35", Sampling(1.0, 20, 0.9, 0.01, seed=3)), ("step35", Sampling())]
)
def test_drafts_and_neighbours_leave_the_text_alone(architecture, sampling):
    assert_same_text(TRAINED[architecture], "reference", PROMPTS[:2], 12, [3], sampling)


def test_a_low_temperature_keeps_acceptance_near_the_greedy_rate():
    rates = []
    for sampling in (Sampling(), Sampling(0.3, seed=0)):
        engine = load(TRAINED["qwen35"], "reference", draft=2, parallel=4)
        finish(engine, PROMPTS[:4], 40, sampling)
        rates.append(engine.stats.acceptance[0])
    assert rates[0] > 0.5 and rates[1] > rates[0] - 0.12, rates


@pytest.mark.slow
@on_devices(*INVARIANT_DEVICES)
def test_a_verify_step_stores_its_snapshots_without_a_copy_and_keeps_their_bits(tmp_path, device):
    path, results = trained(tmp_path, "qwen35", "Q4_0"), []
    for rules_off in ((), ("snapshots_into_cache",)):
        engine = load(path, device, draft=3, parallel=4, ctx=128, strict=True, rules_off=rules_off)
        nodes = [node for split in engine.plan(sequences=4, draft=3).splits for node in split.nodes]
        stores = [n for n in nodes if n.op.name in ("scatter", "copy") and n.outputs[0].shape[:2] == (4, 4)]
        assert len([node for node in stores if len(node.outputs[0].shape) > 3]) == (5 if rules_off else 0)
        slots, logits = engine.session.slots, []
        for turn in range(3):
            logits.append(engine.session.feed({slot: random_ids(4, (turn, slot.index)) for slot in slots}))
            for slot in slots:
                slot.rollback((slot.index + turn) % 4)
        results.append(logits)
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("drafts_itself", [False, True])
def test_drafts_may_run_past_the_end_of_the_context(tmp_path, drafts_itself):
    path, prompts = small(tmp_path, "qwen35", heads=1), [random_ids(9), random_ids(4), random_ids(15)]
    expected = finish(load(path, "reference", ctx=16), prompts)
    device = SimulatedDevice(Simulation(1))
    engine = load(path, device, ctx=16, draft=4, parallel=3, draft_model=path if drafts_itself else None)
    assert finish(engine, prompts) == expected
    assert list(map(len, expected)) == [7, 12, 1]


def test_auto_leaves_the_text_alone():
    expected = finish(load(TRAINED["qwen35"], "reference"), PROMPTS[:1], 24)
    engine = load(TRAINED["qwen35"], SimulatedDevice(Simulation(2)), draft="auto", draft_model=TRAINED["step35"])
    assert finish(engine, PROMPTS[:1], 24) == expected
    assert engine.draft == "auto"


def test_auto_can_take_over_while_a_round_is_queued():
    engine = load(TRAINED["qwen35"], SimulatedDevice(Simulation(2)), draft=2)
    request = engine.submit(PROMPTS[0], 12)
    for engine.draft in (2, 2, "auto", "auto"):
        engine.step()
    finish(engine, [])
    assert request.ids == finish(load(TRAINED["qwen35"], "reference"), PROMPTS[:1], 12)[0]
