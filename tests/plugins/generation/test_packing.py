"""With `throughput`, a prompt's chunks run inside the decode steps of the other sequences."""

import numpy as np
import pytest

from crosstie.backends.simulated import SimulatedDevice, Simulation
from crosstie.plugins.architectures.attention import Attention
from crosstie.plugins.architectures.batch import Batch
from crosstie.plugins.generation import Sampling, load
from crosstie.plugins.generation.decoder import Decoder
from tests.plugins.generation.models import crowd, finish, random_ids, small
from tests.support.checkpoints import write_folder
from tests.support.devices import on_devices


@pytest.fixture
def packed_shapes(monkeypatch):
    """The lanes and the chunk's rows of each packed step."""
    shapes, packed = [], Decoder.packed

    def noted(self, step, chunk):
        shapes.append((step.lanes, chunk.tokens.size))
        return packed(self, step, chunk)

    monkeypatch.setattr(Decoder, "packed", noted)
    return shapes


def beside_a_stream(engine, prompt, tokens=4):
    """The replies of a sequence that is already decoding, and of a prompt that comes later."""
    first = engine.submit([1, 2, 3], 12, ignore_eos=True)
    engine.step()
    return first.ids, finish(engine, [prompt], tokens)[0]


def test_each_weight_is_read_once_and_the_stream_never_waits(tmp_path, packed_shapes):
    engine = load(small(tmp_path, layers=2), "reference", parallel=2, chunk=16, throughput=True)
    first = engine.submit([1], 20, ignore_eos=True)
    engine.step()
    second = engine.submit(random_ids(33), 2)
    assert [len(engine.step()) for _ in range(3)] == [1, 1, 2]
    assert (len(first.ids), len(second.ids), packed_shapes) == (4, 1, [(2, 14), (2, 14), (2, 6)])
    assert second.stats.prompt_seconds > 0
    key, function, *arguments = engine.decoder._packed_call(engine._step(2, 0, Sampling()), engine.session.blank(14))
    products = [
        n for n in engine.session.executables.jit(function).plan(*arguments).graph.nodes if n.op.name == "linear"
    ]
    weights = [node.inputs[index].storage for node in products for index in node.op.weight_inputs]
    assert len(weights) == len(set(weights)) == 2 * 7 + 1


@pytest.mark.parametrize("architecture", ["qwen3moe", "qwen35", "step35", "gemma4", "gpt-oss"])
def test_a_packed_step_gives_what_its_parts_give(tmp_path, architecture, packed_shapes):
    path, prompt = write_folder(tmp_path, architecture), [token % 64 for token in random_ids(40)]
    packed, apart = (load(path, "reference", ctx=256, parallel=2, chunk=16, throughput=on) for on in (True, False))
    assert beside_a_stream(packed, prompt) == beside_a_stream(apart, prompt) and packed_shapes
    # Checkpoints are where separate chunks would have left them.
    again = packed.generate(prompt, 4, ignore_eos=True)
    assert again.stats.reused_tokens == 32 and [again.ids] == finish(apart, [prompt], 4)


@on_devices("cpu", slow=("cuda", "vulkan", "opencl", "openvino"))
def test_a_device_leaves_the_same_state_after_packed_steps(tmp_path, device, packed_shapes):
    path, logits = small(tmp_path, width=128, head_size=64, layers=2), []
    for throughput in (True, False):
        engine = load(path, device, parallel=2, chunk=64, throughput=throughput)
        first = engine.submit([1, 2, 3], ignore_eos=True)
        engine.step()
        second = engine.submit(random_ids(90), ignore_eos=True)
        while not second.ids:
            engine.step()
        logits.append(engine.session.feed({engine.session.slots[1]: [5]})[0])
        logits.append(first.ids[:3])
    assert packed_shapes and logits[1] == logits[3]
    assert np.linalg.norm(logits[0] - logits[2]) < 0.01 * np.linalg.norm(logits[2])


def test_a_layer_that_knows_nothing_of_packing_gets_plain_batches(tmp_path, monkeypatch, packed_shapes):
    class Outside(Attention):
        def __call__(self, h, batch, state):
            assert isinstance(batch, Batch) and h.shape[:2] == batch.tokens.shape
            return super().__call__(h, batch, state)

    path = small(tmp_path, layers=2)
    expected = beside_a_stream(load(path, "reference", parallel=2, chunk=16), random_ids(30))
    monkeypatch.setattr("crosstie.plugins.architectures.attention.Attention", Outside)
    engine = load(path, "reference", parallel=2, chunk=16, throughput=True)
    assert beside_a_stream(engine, random_ids(30)) == expected and packed_shapes


def test_heads_follow_a_packed_step(tmp_path, packed_shapes):
    path, drafts = small(tmp_path, "qwen35", heads=1, layers=2), []
    for throughput in (True, False):
        engine = load(path, "reference", parallel=2, chunk=16, draft=2, throughput=throughput)
        engine.draft = 0
        first, second = engine.submit([1, 2, 3], 4, ignore_eos=True), engine.submit(random_ids(30), ignore_eos=True)
        while not (first.finish and second.ids):
            engine.step()
        state = engine.drafter._caches[0][0]
        drafts.append(np.asarray(state.cells)[np.asarray(state.table)[1, 0]])
    assert packed_shapes and drafts[0].any()
    np.testing.assert_allclose(*drafts, atol=2e-3)


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_packed_steps_on_a_pool_that_runs_dry_lose_no_page_and_no_reply(tmp_path, architecture, packed_shapes):
    path = small(tmp_path, architecture, layers=2)
    engine = load(path, SimulatedDevice(Simulation(0)), ctx=64, pool=80, parallel=4, chunk=8, throughput=True)
    requests, alone = crowd(engine, 16), load(path, "reference", ctx=64, chunk=8)
    assert packed_shapes and engine.stats.recomputed_tokens > 0 and engine.occupancy.in_use == 0
    for request in (request for request in requests if request.ids):
        assert [request.ids] == finish(alone, [request.prompt_ids], len(request.ids), request.sampling)
