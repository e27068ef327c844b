"""One pool of pages serves all sequences, and no reply shows it."""

from dataclasses import replace

import numpy as np
import pytest

import crosstie as ct
from crosstie.backends.simulated import SimulatedDevice, Simulation
from crosstie.backends.simulated.device import ASYNCHRONOUS
from crosstie.core.jit import costs
from crosstie.plugins.architectures.attention import Attention
from crosstie.plugins.architectures.batch import Memory
from crosstie.plugins.architectures.tiny import write_gguf
from crosstie.plugins.generation import GenerationError, RollbackRefused, bench, load
from tests.plugins.generation.models import contents, crowd, finish, random_ids, small, trained
from tests.support.checkpoints import write_folder
from tests.support.devices import on_devices


def assert_solo_replies_and_no_leak(engine, alone, requests):
    assert engine.stats.recomputed_tokens > 0 and engine.stats.reused_tokens > 0
    assert {request.finish for request in requests} == {"length", "cancelled"}
    assert engine.occupancy.in_use == 0
    alone.reuse = False
    for request in (request for request in requests if request.ids):
        assert [request.ids] == finish(alone, [request.prompt_ids], len(request.ids), request.sampling)


@pytest.mark.parametrize(("architecture", "drafts"), [("llama", {}), ("qwen35", {"draft": 2}), ("llama", "itself")])
def test_a_pool_that_runs_dry_changes_no_reply(tmp_path, architecture, drafts):
    path = small(tmp_path, architecture, heads=1, layers=2)
    drafts = {"draft": 2, "draft_model": path} if drafts == "itself" else drafts
    engine = load(path, SimulatedDevice(Simulation(0)), ctx=64, pool=64, parallel=4, chunk=8, **drafts)
    assert_solo_replies_and_no_leak(engine, load(path, "reference", ctx=64, chunk=8), crowd(engine, 16))


@pytest.mark.slow
@on_devices("cpu", "cuda")
@pytest.mark.parametrize(
    ("architecture", "count", "settings"),
    [("llama", 1000, {}), ("qwen35", 200, {"draft": 2}), ("step35", 200, {"kv": "Q8_0"})],
)
def test_many_requests_on_a_small_pool_leak_no_page_and_keep_their_bits(
    tmp_path, device, architecture, count, settings
):
    path = small(tmp_path) if architecture == "llama" else trained(tmp_path, architecture, "Q4_0")
    settings = {"ctx": 128, "chunk": 16, **settings}
    engine = load(path, device, pool=160, parallel=8, **settings)
    assert_solo_replies_and_no_leak(engine, load(path, device, **settings), crowd(engine, count, longest=60))


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_clients_that_come_together_hold_their_system_prompt_once(tmp_path, architecture):
    engine, system = load(small(tmp_path, architecture, layers=2), "reference", parallel=8, chunk=8), random_ids(48)
    requests = [engine.submit(system + random_ids(12, seed + 1), 4) for seed in range(8)]
    while not all(request.ids for request in requests):
        engine.step(prompts_first=True)
    assert engine.occupancy.in_use == 48 + 8 * 16
    # A recurrence is saved at the fork only once a second prompt has shown where that is.
    assert [request.stats.reused_tokens for request in requests] == [0, 48 * (architecture == "llama"), *[48] * 6]


@on_devices("cpu", slow=("cuda", "vulkan", "opencl"))
@pytest.mark.parametrize("architecture", ["llama", "qwen3moe", "qwen35"])
def test_the_pages_of_a_last_chunk_are_shared_by_prompts_that_run_it_alike(tmp_path, device, architecture):
    path, system = small(tmp_path, architecture, layers=2, context=512), random_ids(320)
    engine, alone = (load(path, device, parallel=parallel, chunk=256) for parallel in (6, 1))
    # The second chunk runs as 128 rows for the first four, and as 256 for the others.
    prompts = [system + random_ids(own, own) for own in (40, 45, 50, 60, 100, 120)]
    requests = [engine.submit(prompt, 3, ignore_eos=True, logprobs=0) for prompt in prompts]
    while not all(request.ids for request in requests):
        engine.step(prompts_first=True)
    assert engine.occupancy.in_use == 320 + 64 + 4 * 64 + 2 * 128
    finish(engine, [])
    assert engine.occupancy[1:] == (0, 256)
    for prompt, request in zip(prompts, requests, strict=True):
        alone.session.store.forget()
        assert request.logprobs == alone.generate(prompt, 3, ignore_eos=True, logprobs=0).logprobs


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_conversation_keeps_its_prefix_until_the_space_is_needed(tmp_path, architecture):
    engine, turn = load(small(tmp_path, architecture, layers=2), "reference", ctx=32, chunk=8), random_ids(25)
    assert engine.occupancy.capacity == 4 * 32
    reused = []
    for others in (0, 3, 6):
        finish(engine, [random_ids(25, (others, seed)) for seed in range(others)], 1)
        reused.append(engine.generate(turn, 1).stats.reused_tokens)
    assert reused == [0, 24, 0]


def test_as_many_conversations_as_slots_keep_their_checkpoints(tmp_path):
    engine = load(small(tmp_path, "qwen35", layers=2), "reference", ctx=32, pool=128, parallel=4, chunk=4)
    for length, reused in ((6, 0), (10, 4), (18, 8), (22, 16)):
        turns = [engine.generate(random_ids(32, seed)[:length], 1) for seed in range(4)]
        assert [turn.stats.reused_tokens for turn in turns] == [reused] * 4


def test_the_smallest_pool_has_a_checkpoint_for_a_system_prompt(tmp_path):
    engine = load(small(tmp_path, "qwen35", layers=2), "reference", ctx=64, pool=64, parallel=4, chunk=4)
    replies = [engine.generate(random_ids(24) + random_ids(10, seed), 1) for seed in range(1, 6)]
    assert [reply.stats.reused_tokens for reply in replies] == [0, 0, 24, 24, 24]


def test_short_requests_displace_a_long_conversations_checkpoint_only_in_time(tmp_path):
    engine = load(small(tmp_path, "qwen35", layers=2), "reference", ctx=128, pool=128, chunk=4)
    reused = []
    for others in (0, 7, 12):
        finish(engine, [random_ids(5, (others, seed)) for seed in range(others)], 1)
        reused.append(engine.generate(random_ids(41), 1).stats.reused_tokens)
    assert reused == [0, 40, 0]


def test_a_pool_with_a_context_for_each_slot_keeps_no_prompt_waiting(tmp_path):
    engine = load(small(tmp_path, layers=2), "reference", ctx=32, pool=128, parallel=4, chunk=16)
    requests = [engine.submit(random_ids(20, seed), ignore_eos=True) for seed in range(4)]
    for _ in range(8):
        engine.step(prompts_first=True)
    assert [len(request.ids) for request in requests] == [1] * 4


def test_a_prompt_that_overflows_spoils_no_later_reply(tmp_path):
    architecture, settings, tensors = contents(small(tmp_path, layers=2))
    tensors["token_embd.weight"][7] = np.nan
    # Like a GPU's kernels, the decomposition multiplies the cells that it does not see by 0.
    off = ct.Disabled(frozenset({"op:cached_attention"}), "a test")
    engine = load(write_gguf(tmp_path / "nan.gguf", architecture, settings, tensors, "F32"), "reference", disable=[off])
    expected = finish(engine, [[1, 2, 3]], 2)
    with pytest.raises(GenerationError, match="NaN"):
        engine.generate([1] * 6 + [7], 2)
    assert finish(engine, [[1, 2, 3]], 2) == expected


def test_the_pool_shrinks_to_the_memory_that_there_is(tmp_path):
    path = small(tmp_path)
    roomy = load(path, "reference", parallel=8)
    budget = roomy.weight_bytes + roomy.state_bytes // 3
    engine = load(path, "reference", parallel=8, budgets={"reference": budget})
    assert 128 <= engine.occupancy.capacity < 8 * 128 < roomy.occupancy.capacity
    assert 0.8 * budget < engine.weight_bytes + engine.state_bytes <= budget
    with pytest.raises(GenerationError, match="pool, which must hold one context, must be .* from 128"):
        load(path, "reference", pool=100)


def test_the_pool_shrinks_to_the_largest_array_that_a_device_allocates(tmp_path):
    path, largest = small(tmp_path), 50_000
    device = SimulatedDevice(Simulation(0), capabilities=replace(ASYNCHRONOUS, max_allocation=largest))
    engine = load(path, device, parallel=16)
    limits, (keys, _) = engine.session.limits, engine.session.model.blocks[0].mixer.memory
    assert limits.nbytes([keys]) <= largest < limits._replace(pool=limits.pool + limits.page).nbytes([keys])


@pytest.mark.parametrize(("share_of_speed", "spills"), [(0.4, False), (0.9, True)])
def test_the_pool_shrinks_rather_than_bring_in_a_slow_device(tmp_path, monkeypatch, share_of_speed, spills):
    path, (fast, other) = small(tmp_path), (SimulatedDevice(Simulation(0), api) for api in "ab")
    monkeypatch.setattr(costs, "weight_rate", {fast: 1.0, other: share_of_speed}.get)
    roomy = load(path, fast, parallel=32)
    engine = load(path, [fast, other], parallel=32, budgets={fast: 2 * roomy.weight_bytes + roomy.state_bytes // 3})
    assert (other in engine.placement) == (engine.occupancy.capacity >= 32 * 128) == spills


def test_what_is_left_in_an_idle_slot_does_not_starve_a_request(tmp_path):
    engine = load(small(tmp_path), "reference", ctx=32, pool=32, parallel=2, chunk=8)
    engine.session.feed({engine.session.slots[1]: random_ids(30)})
    with pytest.raises(GenerationError, match="do not fit in the pool of 32"):
        engine.logits(random_ids(9))
    assert len(engine.generate(random_ids(20), 12, ignore_eos=True).ids) == 12


def test_a_benchmark_has_the_whole_pool_and_refuses_to_time_sequences_that_wait(tmp_path):
    engine = load(small(tmp_path, layers=2), "reference", ctx=32, pool=32, parallel=2, chunk=8)
    engine.generate([1], 1)
    engine.logits(random_ids(30))
    bench(engine, prompt=24, tokens=0, repeats=1)
    assert engine.occupancy.in_use == 24
    with pytest.raises(GenerationError, match=r"needs a pool \(--pool\) of 48, not 32"):
        bench(engine, prompt=0, tokens=20)


def test_a_join_or_a_leave_drains_no_step(tmp_path):
    device = SimulatedDevice(Simulation(0))
    engine = load(small(tmp_path), device, parallel=4)
    first, lengths = engine.submit([1, 2, 3], 40, ignore_eos=True), []
    for step in range(20):
        if step in (4, 9):
            engine.submit([step], 4, ignore_eos=True)
        engine.step()
        lengths.append((len(first.ids), len(engine._scheduler._queued)))
    assert lengths[1:] == [(count, 1) for count in range(2, 21)]


@pytest.mark.parametrize(("architecture", "kv"), [("step35", "F16"), ("gemma4", "F16"), ("gpt-oss", "Q8_0")])
def test_sliding_layers_keep_only_their_window(tmp_path, architecture, kv):
    path, ids = write_folder(tmp_path, architecture), random_ids(120)
    ids = [token % 64 for token in ids]
    # A chunk as long as the context leaves a ring nothing to save.
    ringed, whole = (load(path, "reference", ctx=1024, chunk=chunk, pool=2048, kv=kv) for chunk in (8, 1024))
    assert ringed.state_bytes < 0.7 * whole.state_bytes
    expected, slot = whole.logits(ids), ringed.session.slots[0]
    tolerance = 2e-3 if kv == "F16" else 5e-2
    np.testing.assert_allclose(ringed.logits(ids, decode=3), expected, atol=tolerance)
    with pytest.raises(RollbackRefused, match="the sliding layers go back only 32"):
        slot.rollback(33)
    slot.rollback(32)
    np.testing.assert_allclose(ringed.session.feed({slot: ids[-32:]})[0], expected[-32:], atol=tolerance)
    slot.restart(0)
    np.testing.assert_allclose(ringed.session.feed({slot: ids})[0], expected, atol=tolerance)
    first, _, again = (ringed.generate(prompt, 3) for prompt in (ids, ids[::-1][:60], ids))
    assert (again.ids, again.stats.reused_tokens) == (first.ids, 112)


@on_devices("cpu", slow=("cuda", "vulkan", "opencl", "openvino"))
def test_a_quantised_cache_is_smaller_and_nearly_the_same(tmp_path, device):
    path, ids = small(tmp_path, head_size=64, layers=2), random_ids(40)
    plain, quantised = (load(path, device, kv=kv) for kv in ("F16", "Q8_0"))
    assert quantised.state_bytes / plain.state_bytes == 34 / 64
    expected, found = (engine.logits(ids, decode=4) for engine in (plain, quantised))
    assert 0 < np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize(("throughput", "reused"), [(False, 0), (True, 28)])
def test_throughput_gives_up_invariance_and_reuses_a_reply(tmp_path, throughput, reused):
    path = small(tmp_path)
    engine = load(path, "reference", chunk=12, throughput=throughput)
    first = engine.generate(random_ids(10), 20, ignore_eos=True)
    second = engine.generate([*first.prompt_ids, *first.ids, 5], 5, ignore_eos=True)
    assert second.stats.reused_tokens == reused
    assert [second.ids] == finish(load(path, "reference"), [second.prompt_ids], 5)
    nodes = load(path, "cpu", throughput=throughput, check=False).plan().graph.nodes
    assert any(node.invariant for node in nodes) != throughput


def test_a_layer_that_asks_for_whole_contexts_still_gets_them(tmp_path, monkeypatch):
    path, prompts = small(tmp_path), [random_ids(20), random_ids(9, 1), random_ids(20)]
    expected = finish(load(path, "reference", chunk=8), prompts, 5)
    monkeypatch.setattr(Attention, "memory", property(lambda self: [Memory((self.key_heads, self.size))] * 2))
    engine = load(path, "reference", chunk=8, parallel=2)
    assert finish(engine, prompts, 5) == expected and engine.stats.reused_tokens == 16
    with pytest.raises(GenerationError, match="no paged keys and values, so kv cannot be Q8_0"):
        load(path, "reference", kv="Q8_0")


def test_a_layer_that_looks_further_than_its_ring_is_refused(tmp_path, monkeypatch):
    short = property(lambda self: Memory.for_attention(self.key_heads, self.size, window=8))
    monkeypatch.setattr(Attention, "memory", short)
    with pytest.raises(ct.Error, match="attends to all tokens, but its memory keeps only the last 8"):
        load(small(tmp_path), "reference", chunk=8).generate([1], 1)


def test_a_drafter_that_restarts_its_own_slots_drafts_well(tmp_path, monkeypatch):
    path = small(tmp_path, layers=2)
    engine = load(path, "reference", draft=2, draft_model=path, parallel=2, chunk=8)
    store = engine.drafter._session.store
    monkeypatch.setattr(store, "begin", lambda slot, ids, length: slot.restart(slot.reusable(ids)))
    monkeypatch.setattr(store, "share", lambda slot, ids: None)
    finish(engine, [random_ids(20), random_ids(20, 1), random_ids(20, 2)], 7)
    assert engine.stats.acceptance == [1.0, 1.0]


def test_a_device_with_no_kernel_for_pages_is_shown_only_those_in_use(tmp_path):
    path, off = small(tmp_path, context=1024), ct.Disabled(frozenset({"op:paged_attention"}), "a test")
    with_kernel, without = (load(path, "reference", disable=disable) for disable in ((), [off]))
    assert (with_kernel.session.span(1), without.session.span(1)) == (1024, 256)
    assert finish(without, [random_ids(250)], 12) == finish(with_kernel, [random_ids(250)], 12)


def test_a_certificate_that_disables_attention_over_slots_covers_pages(tmp_path, monkeypatch):
    stored = [ct.Disabled(frozenset({"op:cached_attention"}), "it gave wrong scores")]
    monkeypatch.setattr("crosstie.plugins.generation.executables.disabled_on", lambda device: stored)
    assert "paged_attention" not in {node.op.name for node in load(small(tmp_path), "reference").plan().graph.nodes}
