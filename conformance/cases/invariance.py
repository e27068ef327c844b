"""On a device that declares batch invariance, a row keeps its bits whatever runs beside it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import crosstie as ct
from crosstie.conformance.cases.weights import COMMON, EVERY
from crosstie.conformance.errors import UsageError
from crosstie.conformance.harness.catalogue import Stage, grid, promise
from crosstie.conformance.harness.driven import Rig
from crosstie.conformance.judging.data import Array, random_weights
from crosstie.core.graph.dtypes import Q4_0, DType, f32

_ROWS = (2, 4, 5, 16)


def _same_first_row(rig: Rig, op: str, function: Callable[..., Any], batches: Sequence[Sequence[Array]]) -> None:
    rig.needs("batch_invariance")
    rig.blame(f"mode:invariant op:{op}")
    step = rig.jit(function, batch_invariant=True)
    alone, *others = (np.asarray(step(*arguments)) for arguments in batches)
    for together in others:
        first = together[tuple(slice(length) for length in alone.shape)]
        rig.expect_equal(first, alone, f"the first row of {list(together.shape)}, against that row alone")


@promise(
    "batch_invariance",
    grid(dtype=[f32, Q4_0]),
    grid(dtype=EVERY) + grid(dtype=COMMON, fused=1) + grid(dtype=Q4_0, k=4096),
    stage=Stage.PROGRAMS,
)
def linear_rows_keep_their_bits(rig: Rig, dtype: DType = f32, fused: int = 0, k: int = 512) -> None:
    raw = [random_weights(rig.rng, (96, k), dtype) for _ in range(2)]
    gate, up = (ct.lazy_constant(each.copy, (96, k), dtype) for each in raw)
    x, norm = rig.rng.standard_normal((16, k), np.float32), ct.constant(rig.rng.standard_normal(k), f32)

    def layer(x: ct.Tensor) -> ct.Tensor:
        normed = ct.rms_norm(x, norm)
        return ct.silu(ct.linear(normed, gate)) * ct.linear(normed, up) if fused else ct.linear(x, gate)

    _same_first_row(rig, "linear", layer, [[x[:rows]] for rows in (1, *_ROWS)])


@promise(
    "batch_invariance",
    grid(op=["rms_norm", "matmul"]),
    grid(op=["rms_norm", "l2_norm", "softmax", "reduce", "cumsum", "matmul", "expert_linear"], n=[512, 4096])
    + grid(op=["softmax", "reduce"], n=49152),
    stage=Stage.PROGRAMS,
)
def rows_keep_their_bits(rig: Rig, op: str = "rms_norm", n: int = 512) -> None:
    x = rig.rng.standard_normal((16, n), np.float32)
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
    if op not in functions:
        raise UsageError(f"op is one of {', '.join(functions)}, not {op!r}")
    _same_first_row(rig, op, functions[op], [[x[:rows]] for rows in (1, 4, 16)])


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
    _same_first_row(rig, "cached_attention", ct.cached_attention, batches)


@promise("batch_invariance", (), grid(size=[32, 128]), stage=Stage.PROGRAMS)
def delta_rule_keeps_its_bits(rig: Rig, size: int = 32) -> None:
    q, k, v = rig.rng.standard_normal((3, 2, 4, 2, size), np.float32) / np.float32(size**0.5)
    beta, cache = rig.rng.random((2, 4, 2), np.float32), rig.rng.standard_normal((2, 1, 2, size, size), np.float32)
    batches = [
        [*(x[:count, :tokens] for x in (q, k, v, -beta[..., None], beta)), cache]
        + [np.array(each[:count], np.int32) for each in ([0, 1], [0, 0], [tokens, tokens])]
        for count, tokens in ((1, 1), (2, 1), (2, 4))
    ]
    _same_first_row(rig, "gated_delta", lambda *operands: ct.gated_delta(*operands)[0], batches)
