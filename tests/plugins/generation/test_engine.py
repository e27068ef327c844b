"""Requests that come and go, on devices that delay and reorder all they may."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import crosstie as ct
from crosstie.backends.simulated import SimulatedDevice, Simulation
from crosstie.plugins.architectures.tiny import END_OF_TEXT, write_gguf
from crosstie.plugins.generation import ContextExceeded, GenerationError, Sampling, bench, benchmark, load
from tests.plugins.generation.models import DATA, PROMPTS, TRAINED, contents, finish, random_ids, small


def test_decoding_picks_the_best_of_the_logits(tmp_path):
    engine, prompt = load(small(tmp_path, "qwen35"), "reference", chunk=8), random_ids(19)
    (reply,) = finish(engine, [prompt], 6)
    assert engine.logits(prompt + reply[:-1]).argmax(-1)[18:].tolist() == reply


@pytest.mark.parametrize(("architecture", "draft", "devices"), [("llama", 0, 1), ("qwen35", 2, 2)])
def test_sequences_join_and_leave_without_disturbing_each_other(tmp_path, architecture, draft, devices):
    path, rng, simulation = small(tmp_path, architecture, heads=1), np.random.default_rng(0), Simulation(0)
    simulated = [SimulatedDevice(simulation) for _ in range(devices)]
    engine = load(path, simulated, split=[1] * devices, parallel=16, chunk=8, draft=draft)
    alone, requests, most = load(path, "reference", chunk=8), [], 0
    for turn in range(8):
        for _ in range(18 if turn == 1 else 1):
            sampling = Sampling(float(rng.integers(0, 2)), seed=len(requests))
            requests.append(engine.submit(random_ids(rng.integers(1, 12), turn % 3), int(rng.integers(1, 9)), sampling))
        for _ in range(4):
            engine.step()
            most = max(most, engine.running)
        engine.cancel(requests[rng.integers(len(requests))])
    finish(engine, [])
    assert (most, engine.running, engine.waiting) == (16, 0, 0)
    assert {request.finish for request in requests} == {"length", "cancelled"}
    for request in requests:
        if request.ids:
            assert request.ids == alone.generate(request.prompt_ids, len(request.ids), request.sampling).ids


def test_a_token_costs_one_host_wait_and_the_next_step_is_queued_first(tmp_path):
    device = SimulatedDevice(Simulation(0))
    engine = load(small(tmp_path), device)
    engine.submit([1, 2, 3], 20)
    for _ in range(3):
        engine.step()
    del device.calls[:]
    for _ in range(10):
        engine.step()
    assert device.host_waits == 10 and not any("upload" in call for call in device.calls)
    assert device.calls.count("launch") == 10 and device.calls[0] == "launch"


@pytest.mark.parametrize(("architecture", "reused"), [("llama", [0, 24, 24, 8, 24]), ("qwen35", [0, 24, 24, 0, 24])])
def test_a_prefix_is_reused_in_whole_chunks_and_the_text_stays(tmp_path, architecture, reused):
    path, first = small(tmp_path, architecture), random_ids(27)
    changed = first[:13] + random_ids(14, 1)
    prompts = [first, first, first + random_ids(10, 2), changed, changed if architecture == "qwen35" else first]
    engine, fresh = (load(path, device, chunk=8) for device in (SimulatedDevice(Simulation(0)), "reference"))
    fresh.reuse = False
    requests = [engine.generate(prompt, 5) for prompt in prompts]
    assert [request.stats.reused_tokens for request in requests] == reused
    assert [request.ids for request in requests] == finish(fresh, prompts, 5)
    assert fresh.stats.reused_tokens == 0


def test_a_conversation_finds_its_slot_again(tmp_path):
    engine, prompts = load(small(tmp_path), "reference", chunk=8, parallel=2), [random_ids(17, seed) for seed in (0, 1)]
    assert [engine.generate(prompts[which], 1).stats.reused_tokens for which in (0, 1, 1, 0)] == [0, 0, 16, 16]


def test_the_default_chunk_suits_the_device(tmp_path):
    path, unrolled = small(tmp_path, "qwen35", context=1024), ct.Disabled(frozenset({"op:gated_delta"}), "a test")
    settings = [("reference", ()), (SimulatedDevice(Simulation(0)), ()), ("reference", [unrolled])]
    assert [load(path, device, disable=off).session.limits.chunk for device, off in settings] == [128, 512, 16]


def test_buckets_of_context_give_the_same_text(tmp_path):
    path, device = small(tmp_path, layers=1, context=600), SimulatedDevice(Simulation(0))
    off = ct.Disabled(frozenset({"device:live_context"}), "a test")
    engine = load(path, device, draft=2, draft_model=path, disable=[off])
    assert [engine.session.span(length) for length in (1, 257, 513)] == [256, 512, 600]
    assert finish(engine, [random_ids(248)], 16) == finish(load(path, "reference"), [random_ids(248)], 16)


@pytest.mark.parametrize("draft", [0, 3])
def test_a_stop_string_ends_the_reply_and_is_left_out(draft):
    engine = load(TRAINED["qwen35"], "reference", draft=draft)
    whole = engine.generate(PROMPTS[0], 20)
    stop = whole.text[9:13]
    updates = list(engine.stream(PROMPTS[0], 20, stop=[stop]))
    assert "".join(update.text for update in updates) == whole.text.partition(stop)[0]
    assert [token for update in updates for token in update.ids] == whole.ids[: whole.text.index(stop) + 4]
    assert (updates[-1].finish, whole.finish) == ("stop", "length")


def test_the_end_of_text_ends_the_reply_unless_it_is_ignored(tmp_path):
    architecture, settings, tensors = contents(small(tmp_path))
    reply = load(small(tmp_path), "reference").generate([1], 4).ids
    tensors["output.weight"][END_OF_TEXT] = tensors["output.weight"][reply[2]] * 1.01
    engine = load(
        write_gguf(tmp_path / "ends.gguf", architecture, settings, tensors, "F32", tokenizer=True), "reference"
    )
    ended, ignored = engine.generate([1], 6), engine.generate([1], 6, ignore_eos=True)
    assert (ended.ids, ended.finish, len(ignored.ids)) == ([*reply[:2], END_OF_TEXT], "stop", 6)


def test_streams_share_an_engine_and_closing_one_frees_its_slot(tmp_path):
    engine = load(small(tmp_path), "reference", parallel=2)
    expected, streams = finish(engine, [[1], [2]], 6), [engine.stream([token], 6) for token in (1, 2)]
    started = next(streams[0])
    assert [token for update in streams[1] for token in update.ids] == expected[1]
    assert started.ids + [token for update in streams[0] for token in update.ids] == expected[0]
    abandoned = engine.stream([3])
    request = next(abandoned).request
    abandoned.close()
    assert (request.finish, engine.busy) == ("cancelled", False)


def test_a_failed_device_cancels_every_request(tmp_path):
    device = SimulatedDevice(Simulation(0))
    engine = load(small(tmp_path), device)
    requests = [engine.submit([1, 2]) for _ in range(2)]
    engine.step()
    engine.step()
    device.fail()
    with pytest.raises(ct.DeviceError, match="it was told to fail"):
        finish(engine, [])
    assert [request.finish for request in requests] == ["cancelled"] * 2 and not engine.busy


def test_bad_requests_are_refused_and_the_engine_goes_on(tmp_path):
    engine = load(small(tmp_path), "reference", ctx=8)
    with pytest.raises(ContextExceeded, match="8 tokens do not fit in the context of 8, which has room for 7"):
        engine.submit([1] * 8)
    for ids, options, message in [
        ([], {}, "the prompt is empty"),
        ([288], {}, "288 is no token of this model, which has 0 to 287"),
        ("text", {}, "has no tokenizer"),
        ([1], {"max_tokens": 0}, "max_tokens must be"),
        ([1], {"stop": "x"}, "has no tokenizer"),
    ]:
        with pytest.raises(GenerationError, match=message):
            engine.submit(ids, **options)
    assert len(engine.generate(np.arange(5), 100).ids) == 3


@pytest.mark.parametrize("setting", [{"ctx": 1}, {"parallel": 0}, {"chunk": 0}, {"draft": "many"}, {"draft": 16}])
def test_a_bad_setting_is_named(tmp_path, setting):
    with pytest.raises(GenerationError, match=f"^{next(iter(setting))}.* must be"):
        load(small(tmp_path), "reference", **setting)


def test_a_model_that_does_not_fit_is_refused_but_can_be_planned(tmp_path):
    path, budgets = small(tmp_path), {"reference": 50_000}
    with pytest.raises(ct.OutOfMemory, match="the model needs"):
        load(path, "reference", budgets=budgets)
    engine = load(path, "reference", budgets=budgets, must_fit=False)
    memory = engine.plan().summary()["memory"]["reference:0"]
    assert "the model needs" in engine.shortfall
    assert memory["weights"] == pytest.approx(engine.weight_bytes, rel=0.1)
    assert memory["state"] == pytest.approx(engine.state_bytes, rel=0.01)
    assert load(path, "reference", budgets=budgets, must_fit=False, parallel=8).occupancy.capacity == engine.context
    with pytest.raises(ct.OutOfMemory, match="not even a plan's state can be allocated: the model needs .* pool"):
        load(path, SimulatedDevice(Simulation(0)), must_fit=False, pool=2**30)


def test_after_warming_up_nothing_compiles(tmp_path):
    engine = load(small(tmp_path, "qwen35", heads=1, layers=1), "reference", parallel=2, chunk=16, draft=1)
    engine.warm_up()
    spent = engine.session.executables.seconds
    finish(engine, [random_ids(20), [1]], 4)
    assert engine.stats.compile_seconds == spent > 0


def test_bench_runs_what_it_reports(tmp_path):
    engine = load(small(tmp_path, layers=1), "reference", parallel=2, ctx=32)
    assert bench(engine, 0, 9, depth=3, repeats=2).keys() == {"tg", "tg_stddev"}
    assert engine.stats.decoded_tokens == 2 * (8 + 2 * 9)
    assert bench(engine, 20, 0, depth=3, repeats=1)["pp"] > 0 and engine.session.slots[0].length == 23
    with pytest.raises(ContextExceeded, match="needs a context .* of 513"):
        bench(engine)


def test_bench_repeats_its_warm_up_for_as_long_as_it_is_asked(tmp_path, monkeypatch):
    engine = load(small(tmp_path, layers=1), "reference", ctx=32)
    seconds_a_token = SimpleNamespace(
        perf_counter=lambda: engine.stats.decoded_tokens + engine.session.executables.seconds
    )
    monkeypatch.setattr(benchmark, "time", seconds_a_token)
    bench(engine, 0, 9, repeats=1, warm_up_seconds=20)
    assert engine.stats.decoded_tokens == (8 + 2 * 9) + 9


@pytest.mark.parametrize("how", ["drop", "close"])
@pytest.mark.parametrize("drafts", [{}, {"draft": 2}, {"draft_model": DATA / "tiny-qwen35.gguf"}])
def test_an_engine_frees_its_memory_without_the_collector(how, drafts):
    device = SimulatedDevice(Simulation())
    gc.disable()
    try:
        engine = load(DATA / "tiny-qwen35.gguf", device, chunk=4, **drafts)
        engine.generate([1, 2, 3], 3)
        assert device.free_memory() < device.info.memory_bytes - engine.state_bytes
        session = weakref.ref(engine.session)
        if how == "drop":
            del engine
        else:
            engine.close()
        device.synchronize()
        # Equal small constants are one object, so another live program may keep a few bytes of them here.
        assert session() is None and device.info.memory_bytes - device.free_memory() < 2**12
    finally:
        gc.enable()


def test_a_with_block_cancels_what_is_running_and_closes_the_engine():
    with load(DATA / "tiny-qwen35.gguf", "reference") as engine:
        stream = engine.stream([1, 2, 3], 5, ignore_eos=True)
        next(stream)
    assert [update.finish for update in stream] == ["cancelled"] and engine.stats.tokens == 1
    engine.close()
    with pytest.raises(GenerationError, match="closed"):
        engine.generate([1], 1)
