from dataclasses import replace

import numpy as np
import pytest

import crosstie as ct

HEADS, KEY_HEADS, SIZE = 4, 2, 8


def step(keys, values, q, k, v, slots, positions, window=0, computed=False):
    positions = ct.maximum(positions, -1) if computed else positions
    cells = ct.where(positions < 0, -1, slots[:, None] * keys.shape[1] + positions)
    for cache, rows in ((keys, k), (values, v)):
        ct.scatter(cache.reshape(-1, KEY_HEADS, SIZE), cells, rows)
    return ct.cached_attention(q, keys, values, slots, positions, window=window)


def arguments(rng, slots, starts, tokens):
    shape = (len(slots), tokens)
    positions = np.where(np.c_[starts] < 0, -1, np.c_[starts] + np.arange(tokens))
    return (
        *(rng.normal(size=(*shape, n, SIZE)).astype("f4") for n in (HEADS, KEY_HEADS, KEY_HEADS)),
        np.int32(slots),
        positions,
    )


@pytest.mark.parametrize(
    ("sequences", "tokens", "window", "computed", "dtype", "dynamic"),
    [
        (1, 1, 0, False, ct.f16, True),
        (1, 3, 5, True, ct.bf16, True),
        (1, 5, 70, False, ct.f16, True),
        (1, 9, 0, False, ct.f16, True),
        (2, 1, 70, False, ct.f32, True),
        (3, 6, 0, True, ct.f16, True),
        (2, 2, 5, False, ct.f16, False),
    ],
)
def test_replays_follow_slots_and_positions(device, monkeypatch, sequences, tokens, window, computed, dtype, dynamic):
    monkeypatch.setattr(device, "capabilities", replace(device.capabilities, live_context=dynamic))
    rng, context, names = np.random.default_rng(0), 150, ("openvino", "reference")
    start = rng.normal(size=(2, 3, context, KEY_HEADS, SIZE))
    caches = [[ct.asarray(each, dtype, name) for each in start] for name in names]
    runs = [ct.jit(step, name, strict=True) for name in names]
    for first in [0, 62, 63, 64, context - tokens, -1, 130, 3, context - tokens - 1]:
        given = arguments(rng, rng.permutation(3)[:sequences], [first, *rng.integers(-9, 140, sequences - 1)], tokens)
        found, expected = (run(*each, *given, window, computed) for run, each in zip(runs, caches, strict=True))
        np.testing.assert_allclose(found, expected, atol=1e-5)
    for found, expected in zip(*caches, strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_step_moves_the_same_bytes_whatever_the_capacity(compiled, monkeypatch):
    from crosstie.backends.openvino.executable import _Request

    moved, run_request = [], _Request.run

    def counting(self):
        run_request(self)
        moved.append(sum(each.byte_size for each in (*self.request.input_tensors, *self.request.output_tensors)))

    monkeypatch.setattr(_Request, "run", counting)
    for context, position in [(256, 10), (65536, 10), (65536, 1000)]:
        caches = [ct.zeros((2, context, KEY_HEADS, SIZE), ct.f16, "openvino") for _ in "kv"]
        ct.jit(step, "openvino", strict=True)(*caches, *arguments(np.random.default_rng(0), [1], [position], 1))
    assert len(compiled) == 3
    assert moved[0] == moved[1] < 6_000
    assert 64_000 < moved[2] < 70_000


def test_a_launch_after_an_interrupted_one_reads_its_own_slot(monkeypatch):
    cache = ct.asarray(np.ones((2, 64, 1, SIZE)) * np.c_[[3, 5]][..., None, None], ct.f16, "openvino")
    attend = ct.jit(lambda cache, *rest: ct.cached_attention(ct.ones((1, 1, 1, SIZE)), cache, cache, *rest), "openvino")

    def read(slot):
        return attend.submit(cache, np.int32([slot]), np.int32([[3]])).result().max()

    def interrupt(*arguments):
        raise KeyboardInterrupt

    assert read(0) == 3
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("crosstie.backends.openvino.attention.shared", interrupt)
        read(1)
    assert read(1) == 5


def test_a_nan_stays_in_its_own_slot():
    rng, run = np.random.default_rng(0), ct.jit(step, "openvino", strict=True)
    start = rng.normal(size=(3, 70, KEY_HEADS, SIZE))
    start[2, 8:] = np.nan
    caches = [ct.asarray(start, ct.f32, "openvino") for _ in "kv"]
    # In the second call, the window of slot 0 runs on into the row that slot 1 is given.
    for slots, positions in [([2, 1], [65, 0]), ([0, 1], [69, 0])]:
        q, k, v, *where = arguments(rng, slots, positions, 1)
        v[1] = np.nan
        found = np.asarray(run(*caches, q, k, v, *where))
    assert np.isfinite(found[0]).all() and np.isnan(found[1]).all()


def test_a_long_context_takes_few_shapes(monkeypatch):
    from crosstie.backends.openvino.executable import _Request

    lengths = set()
    monkeypatch.setattr(_Request, "run", lambda self: lengths.add(self.request.get_input_tensor(0).shape[2]))
    cache, q = ct.zeros((1, 2**15, 1, SIZE), ct.f16, "openvino"), np.ones((1, 1, 1, SIZE), "f4")
    attend = ct.jit(ct.cached_attention, "openvino", check=False)
    for position in range(0, 2**15, 64):
        attend.submit(q, cache, cache, np.int32([0]), np.int32([[position]])).result()
    assert len(lengths) == 96


@pytest.mark.parametrize("tokens", [1, 9])
def test_a_nan_written_to_another_slot_is_not_seen(on_both, tokens):
    def elsewhere(keys, values, q, k, v, slots, positions):
        for cache, rows in ((keys, k), (values, v)):
            ct.scatter(cache.reshape(-1, KEY_HEADS, SIZE), positions + keys.shape[1], rows)
        return [ct.cached_attention(q, keys, values, slots, positions)]

    rng = np.random.default_rng(0)
    q, k, v, slots, positions = arguments(rng, [0], [5], tokens)
    caches = [(each, ct.f16) for each in rng.normal(size=(2, 2, 100, KEY_HEADS, SIZE))]
    found, expected = next(on_both(elsewhere, q, k * np.nan, v * np.nan, slots, positions, state=caches))
    assert np.isfinite(found).all()
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("sequences", [1, 2])
def test_a_write_is_seen_through_a_table_that_goes_round(sequences):
    def step(q, rows, cache, pages, positions, cells):
        ct.scatter(cache.reshape(-1, 1, SIZE), cells, rows)
        return ct.paged_attention(q, cache, cache, pages, positions, window=10)

    rng = np.random.default_rng(0)
    cache = rng.standard_normal((6, 8, 1, SIZE)).astype(np.float16)
    pages = np.tile(np.int32([[4, 0, 2], [1, 3, 5]]), 8)[:sequences]
    caches = {device: ct.asarray(cache, device=device) for device in ("openvino", "reference")}
    steps = {device: ct.jit(step, device, strict=True) for device in caches}
    for position in (0, 7, 22, 23, 47, 100):
        positions = np.tile(np.int32([position, position + 1]), (sequences, 1))
        cells = (np.take_along_axis(pages, positions // 8, 1) * 8 + positions % 8).ravel()
        q, rows = (rng.standard_normal(shape, np.float32) for shape in ((sequences, 2, 1, SIZE), (cells.size, 1, SIZE)))
        found, expected = (steps[device](q, rows, caches[device], pages, positions, cells) for device in caches)
        np.testing.assert_allclose(np.asarray(found), np.asarray(expected), atol=5e-3)


@pytest.mark.parametrize("tokens", [4, 20])
@pytest.mark.parametrize("unusual", [0, -np.inf, np.inf, np.nan])
@pytest.mark.parametrize("source", ["query", "mask"])
def test_only_a_query_whose_scores_are_all_minus_infinity_gives_zeros(on_both, source, unusual, tokens):
    rng = np.random.default_rng(0)
    q, k, v = (rng.uniform(0.1, 1, (1, 2, length, 16)).astype("f4") for length in (tokens, 30, 30))
    mask = np.zeros((1, 2, tokens, 30), "f4")
    (q if source == "query" else mask)[0, 1, 2] = unusual
    found, expected = next(on_both(lambda *operands: [ct.attention(*operands)], q, k, v, mask))
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert (found[0, 1, 2] == 0).all() == (unusual == -np.inf)
