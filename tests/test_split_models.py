"""Whole models, split over devices."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import crosstie as ct
from crosstie.backends.simulated import SimulatedDevice, Simulation
from crosstie.core.jit import costs
from crosstie.plugins.architectures.tiny import write_tiny
from crosstie.plugins.generation import load
from tests.support.devices import on_devices, require_device

CASE = json.loads((Path(__file__).parent / "data/smollm2-135m-greedy.json").read_text())["cases"][0]
PROMPT = list(range(3, 43))
OVER_SOFTWARE = pytest.param("vulkan,openvino,cpu", marks=pytest.mark.slow)


@pytest.fixture(scope="module", params=["llama", "qwen35"])
def model(request, tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("split") / "model.gguf", request.param, "F16", layers=4)


def tokens_and_logits(model, devices, **options):
    engine = load(model, devices, split=[1] * len(devices), chunk=16, strict=True, **options)
    assert set(engine.placement) == set(devices)
    return engine.generate(PROMPT, 24, ignore_eos=True).ids, engine.logits(PROMPT, decode=4)


@pytest.mark.parametrize(("apis", "waits"), [("a", 1), ("aa", 1), ("ab", 2), ("abc", 3)])
def test_a_token_costs_one_host_wait_and_one_for_each_change_of_api(model, apis, waits):
    simulation = Simulation(1)
    devices = [SimulatedDevice(simulation, api) for api in apis]
    engine = load(model, devices, split=[1] * len(apis))
    request = engine.submit([1, 2, 3], 20, ignore_eos=True)
    counts = {}
    while engine.busy:
        engine.step()
        counts[len(request.ids)] = sum(device.host_waits for device in devices)
    assert counts[15] - counts[5] == 10 * waits
    assert engine.plan().summary()["host_waits"] == waits
    assert request.ids == load(model, "reference").generate([1, 2, 3], 20, ignore_eos=True).ids


def test_a_model_larger_than_the_budget_spills_to_the_next_device(model):
    fast, slow = ct.find_devices("cpu,reference")
    whole = load(model, fast, ctx=32)
    engine = load(model, [slow, fast], ctx=32, budgets={fast: whole.weight_bytes * 2 // 3})
    assert (engine.placement[0], engine.placement[-1]) == (slow, fast)
    np.testing.assert_allclose(engine.logits([1, 2, 3]), whole.logits([1, 2, 3]), atol=0.01)


@pytest.mark.parametrize("names", ["cuda,cpu", "cuda,vulkan", "cuda:0,cuda:1", OVER_SOFTWARE])
def test_async_and_blocking_give_the_same_bits(model, names):
    devices = [require_device(name) for name in names.split(",")]
    (ids, logits), (blocking_ids, blocking_logits) = (
        tokens_and_logits(model, devices, sync=sync) for sync in ("async", "blocking")
    )
    assert ids == blocking_ids and logits.tobytes() == blocking_logits.tobytes()
    expected = load(model, "reference").logits(PROMPT)
    assert np.linalg.norm(logits - expected) < 0.01 * np.linalg.norm(expected)


@on_devices("cuda", slow=["vulkan"])
def test_a_prompt_whose_weights_stream_gives_what_resident_weights_give(device, tmp_path, monkeypatch):
    accelerator = ct.find_device(device)
    monkeypatch.setattr(accelerator, "info", replace(accelerator.info, software=False))
    monkeypatch.setattr(costs, "streaming_pays", lambda *work: True)
    model = write_tiny(tmp_path / "model.gguf", "llama", "Q4_K", layers=4, width=512, inner=512)
    engine = load(model, [accelerator, "cpu"], split=[1, 3])
    assert "weights streamed to" in engine.prompt_plan(len(PROMPT)).explain()
    expected = load(model, "reference").logits(PROMPT)
    assert np.linalg.norm(engine.logits(PROMPT) - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.slow
@pytest.mark.needs_device("opencl", "vulkan", "openvino")
def test_smollm2_over_four_backends_gives_the_golden_tokens():
    devices = ct.find_devices("cpu,opencl,vulkan,openvino")
    engine = load("HuggingFaceTB/SmolLM2-135M-Instruct", devices, split=[14, 2, 1, 13], ctx=128, strict=True)
    assert set(engine.placement) == set(devices)
    assert engine.generate(CASE["prompt_ids"], 32, ignore_eos=True).ids == CASE["greedy_ids"]
