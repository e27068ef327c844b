"""On a device that declares batch invariance, a row keeps its bits whatever runs beside it."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import crosstie as ct
from crosstie.conformance.cases.weights import COMMON, EVERY
from crosstie.conformance.harness.catalogue import Stage, grid, one_of, promise
from crosstie.conformance.harness.driven import Rig
from crosstie.conformance.judging.data import Array, random_weights
from crosstie.core.graph.dtypes import Q4_0, DType, f32

LARGEST_BATCH = 256
"""The most sequences that an engine runs at once."""


def _row_counts(most: int) -> list[int]:
    """Up to 16, and then just past each likely block of rows."""
    return [rows for rows in ((1, 2, 4, 5) if most <= 16 else (1, 17, 33, 65, 129)) if rows < most] + [most]


def _same_rows(rig: Rig, op: str, function: Callable[..., Any], batches: Sequence[Sequence[Array]]) -> None:
    """Each batch's result agrees with the earlier ones', as far as both reach."""
    rig.needs("batch_invariance")
    tags = f"mode:invariant op:{op}"
    # With the op disabled, what takes its place is on trial.
    rig.blame("mode:invariant" if any(each.tags <= set(tags.split()) for each in rig.disabled) else tags)
    step = rig.jit(function, batch_invariant=True)
    for fewer, more in itertools.combinations([np.asarray(step(*arguments)) for arguments in batches], 2):
        shared = tuple(slice(length) for length in np.minimum(fewer.shape, more.shape))
        what = f"the first rows of {list(more.shape)}, against those of {list(fewer.shape)}"
        rig.expect_equal(more[shared], fewer[shared], what)


@promise(
    "batch_invariance",
    grid(dtype=[f32, Q4_0]) + grid(dtype=Q4_0, rows=LARGEST_BATCH),
    grid(dtype=EVERY)
    + grid(dtype=COMMON, fused=1)
    + grid(dtype=Q4_0, k=4096)
    + grid(dtype=Q4_0, k=2816, fused=1, rows=70)
    + grid(dtype=[f32, *COMMON], rows=LARGEST_BATCH),
    stage=Stage.PROGRAMS,
)
def linear_rows_keep_their_bits(rig: Rig, dtype: DType = f32, fused: int = 0, k: int = 512, rows: int = 16) -> None:
    raw = [random_weights(rig.rng, (96, k), dtype) for _ in range(2)]
    gate, up = (ct.lazy_constant(each.copy, (96, k), dtype) for each in raw)
    x, norm = rig.rng.standard_normal((rows, k), np.float32), ct.constant(rig.rng.standard_normal(k), f32)

    def layer(x: ct.Tensor) -> ct.Tensor:
        normed = ct.rms_norm(x, norm)
        return ct.silu(ct.linear(normed, gate)) * ct.linear(normed, up) if fused else ct.linear(x, gate)

    _same_rows(rig, "linear", layer, [[x[:count]] for count in _row_counts(rows)])


@promise(
    "batch_invariance",
    grid(op=["rms_norm", "matmul"]),
    grid(op=["rms_norm", "l2_norm", "softmax", "reduce", "cumsum", "matmul", "expert_linear"], n=[512, 4096])
    + grid(op=["softmax", "reduce", "cumsum"], n=49152)
    + grid(op=["rms_norm", "softmax", "reduce", "matmul", "expert_linear"], rows=LARGEST_BATCH),
    stage=Stage.PROGRAMS,
)
def rows_keep_their_bits(rig: Rig, op: str = "rms_norm", n: int = 512, rows: int = 16) -> None:
    x = rig.rng.standard_normal((rows, n), np.float32)
    experts = ct.constant(random_weights(rig.rng, (3, 32, n), Q4_0), Q4_0)
    matrix = ct.constant(rig.rng.standard_normal((n, 8)), f32)
    functions: dict[str, Callable[[ct.Tensor], ct.Tensor]] = {
        "rms_norm": ct.rms_norm,
        "l2_norm": ct.l2_norm,
        "softmax": ct.softmax,
        "reduce": lambda x: ct.sum(x, -1),
        "cumsum": lambda x: ct.cumulative_sum(x, -1),
        "matmul": lambda x: x @ matrix,
        "expert_linear": lambda x: ct.expert_linear(x[:, None], experts, np.arange(2 * len(x)).reshape(-1, 2) % 3),
    }
    _same_rows(rig, op, one_of(functions, op), [[x[:count]] for count in _row_counts(rows)])


@promise("batch_invariance", grid(last=300), grid(size=[64, 128], last=[5, 127, 500]), stage=Stage.PROGRAMS)
def attention_keeps_its_bits(rig: Rig, size: int = 64, last: int = 100) -> None:
    """With more sequences, more tokens, and more of the cache in view."""
    q = rig.rng.standard_normal((4, 4, 8, size), np.float32)
    keys, values = rig.rng.standard_normal((2, 4, 2048, 2, size), np.float32).astype(np.float16)
    positions = (np.array([[last], [3], [400], [77]]) + np.arange(4)).astype(np.int32)
    slots = np.arange(4, dtype=np.int32)
    batches = [
        [q[:count, :tokens], keys[:, :context], values[:, :context], slots[:count], positions[:count, :tokens]]
        for count, tokens, context in ((1, 1, 512), (4, 1, 512), (1, 4, 512), (2, 3, 2048))
    ]
    _same_rows(rig, "cached_attention", ct.cached_attention, batches)


@promise("batch_invariance", (), grid(sequences=LARGEST_BATCH, window=[0, 150]), stage=Stage.PROGRAMS)
def attention_of_many_sequences_keeps_its_bits(rig: Rig, sequences: int = 2, window: int = 0) -> None:
    q = rig.rng.standard_normal((sequences, 1, 4, 64), np.float32)
    keys, values = rig.rng.standard_normal((2, 4, 512, 2, 64), np.float32).astype(np.float16)
    slots, positions = rig.rng.integers(0, 4, sequences, np.int32), rig.rng.integers(200, 512, (sequences, 1), np.int32)
    batches = [[q[:count], keys, values, slots[:count], positions[:count]] for count in _row_counts(sequences)]
    _same_rows(rig, "cached_attention", partial(ct.cached_attention, window=window), batches)


@promise("batch_invariance", grid(last=300), grid(last=[5, 500], page=[16, 64]), stage=Stage.PROGRAMS)
def paged_attention_keeps_its_bits(rig: Rig, last: int = 100, page: int = 64) -> None:
    """With more sequences, more tokens, a longer table, and its pages in other places."""
    q, count = rig.rng.standard_normal((16, 4, 8, 64), np.float32), 1024 // page
    keys, values = rig.rng.standard_normal((2, count, page, 2, 64), np.float32).astype(np.float16)
    positions = (np.append(last, rig.rng.integers(0, 500, 15))[:, None] + np.arange(4)).astype(np.int32)
    batches = []
    for sequences, tokens, context in ((1, 1, 512), (16, 1, 512), (1, 4, 512), (2, 3, 1024)):
        order = rig.rng.permutation(count)
        pages = np.tile(order.argsort()[: context // page], (sequences, 1)).astype(np.int32)
        batches.append([q[:sequences, :tokens], keys[order], values[order], pages, positions[:sequences, :tokens]])
    _same_rows(rig, "paged_attention", ct.paged_attention, batches)


@promise("batch_invariance", (), grid(size=[32, 128]), stage=Stage.PROGRAMS)
def delta_rule_keeps_its_bits(rig: Rig, size: int = 32) -> None:
    q, k, v = rig.rng.standard_normal((3, 2, 4, 2, size), np.float32) / np.float32(size**0.5)
    beta, cache = rig.rng.random((2, 4, 2), np.float32), rig.rng.standard_normal((2, 1, 2, size, size), np.float32)
    batches = [
        [*(x[:count, :tokens] for x in (q, k, v, -beta[..., None], beta)), cache]
        + [np.array(each[:count], np.int32) for each in ([0, 1], [0, 0], [tokens, tokens])]
        for count, tokens in ((1, 1), (2, 1), (2, 4))
    ]
    _same_rows(rig, "gated_delta", lambda *operands: ct.gated_delta(*operands)[0], batches)
