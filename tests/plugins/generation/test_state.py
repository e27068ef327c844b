"""Rolling back gives the logits of a fresh run of what was kept, or is refused."""

import contextlib

import numpy as np
import pytest

from crosstie.plugins.generation import RollbackRefused, load
from tests.plugins.generation.models import TRAINED, random_ids, small, trained
from tests.support.devices import on_devices


class Sequences:
    """Two sequences with four snapshots each, checked after every step against a run from the start."""

    def __init__(self, path, device="reference", tolerance=2e-3):
        self.session = load(path, device, draft=3, parallel=2, ctx=64).session
        self.fresh, self.ids, self.tolerance = load(path, "reference", ctx=64, chunk=64), [[], []], tolerance

    def feed(self, *counts):
        rows = {index: random_ids(count, (index, len(self.ids[index]))) for index, count in enumerate(counts) if count}
        results = self.session.feed({self.session.slots[index]: ids for index, ids in rows.items()})
        for (index, ids), logits in zip(rows.items(), results, strict=True):
            self.ids[index] += ids
            np.testing.assert_allclose(logits, self.fresh.logits(self.ids[index])[-len(ids) :], atol=self.tolerance)

    def rollback(self, index, count):
        self.session.slots[index].rollback(count)
        del self.ids[index][len(self.ids[index]) - count :]


@pytest.fixture
def hybrid(tmp_path):
    return small(tmp_path, "qwen35", heads=1)


def test_a_step_can_be_taken_back_whole(hybrid):
    sequences = Sequences(hybrid)
    sequences.feed(3)
    sequences.feed(2)
    sequences.rollback(0, 2)
    sequences.feed(2)


def test_a_stale_snapshot_is_refused_and_nothing_changes(hybrid):
    sequences = Sequences(hybrid)
    sequences.feed(4)
    sequences.feed(1)
    with pytest.raises(RollbackRefused, match="cannot roll back 2 tokens: the recurrent state goes back only 1"):
        sequences.rollback(0, 2)
    with pytest.raises(RollbackRefused, match="a sequence that has 5"):
        sequences.rollback(0, 6)
    sequences.feed(1)


@on_devices("reference", slow=("cpu", "cuda", "vulkan", "opencl", "openvino"))
def test_sequences_roll_back_apart_and_replay_in_other_batches(device):
    sequences = Sequences(TRAINED["qwen35"], device, tolerance=0.05)
    sequences.feed(4, 4)
    sequences.feed(4, 4)
    sequences.rollback(0, 1)
    sequences.rollback(1, 3)
    sequences.feed(0, 4)
    sequences.feed(4, 2)


def test_attention_alone_goes_back_any_distance(tmp_path):
    engine, ids = load(small(tmp_path), "reference"), random_ids(12)
    expected, slot = engine.logits(ids, decode=10), engine.session.slots[0]
    slot.rollback(9)
    np.testing.assert_allclose(engine.session.feed({slot: ids[3:]})[0], expected[3:], atol=1e-3)


def test_random_steps_and_rollbacks_match_fresh_runs(hybrid):
    sequences, rng, honoured = Sequences(hybrid), np.random.default_rng(0), 0
    for _ in range(14):
        sequences.feed(*rng.permutation([rng.choice([2, 4]), rng.integers(0, 3)]))
        for index in rng.integers(0, 2, 3):
            with contextlib.suppress(RollbackRefused):
                sequences.rollback(index, int(rng.integers(1, 4)))
                honoured += 1
    assert 10 < honoured < 35


@pytest.mark.slow
@on_devices("cpu", "cuda", "vulkan", "opencl")
def test_a_row_keeps_its_bits_in_any_batch(tmp_path, device):
    path, ids = trained(tmp_path, "qwen35", "Q4_0"), random_ids(8)
    alone = load(path, device, ctx=128).logits(ids, decode=8)
    session = load(path, device, draft=3, parallel=4, ctx=128).session
    halves = [
        session.feed(
            {slot: ids[at : at + 4] if slot.index == 2 else random_ids(3, slot.index) for slot in session.slots}
        )
        for at in (0, 4)
    ]
    np.testing.assert_array_equal(np.concatenate([rows[2] for rows in halves]), alone)
