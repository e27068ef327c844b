"""Rewrite rules. A fused node is judged against the oracles of the nodes that it replaced."""

from collections.abc import Callable
from typing import Any

import numpy as np

import crosstie as ct
from crosstie.conformance.cases.attention import SHARP, rope_table
from crosstie.conformance.cases.weights import COMMON, EVERY
from crosstie.conformance.errors import Declined, UsageError
from crosstie.conformance.harness.catalogue import Grid, case, grid, one_of, rows_of
from crosstie.conformance.harness.traced import Bench
from crosstie.conformance.harness.variants import shared_rules
from crosstie.core.contract.device import Device
from crosstie.core.graph.dtypes import Q4_0, Q4_K, Q6_K, Q8_0, DType, bf16, f16, f32, i8, i32
from crosstie.core.jit import trees
from crosstie.core.ops.sequence.paged_attention import quantised
from crosstie.core.tracing.constants import host_array
from crosstie.core.tracing.tensor import Tensor


def _every_rule(device: Device) -> Grid:
    return grid(rule=[rule.name for rule in (*shared_rules(), *device.rules)], draw=[0, 1])


@case("{rule}", "Rules", (), _every_rule)
def example(bench: Bench, rule: str = "", draw: int = 0) -> Any:
    """The example that each rule brings, shared or the device's own."""
    found = next((each for each in (*shared_rules(), *bench.device.rules) if each.name == rule), None)
    if found is None:
        raise Declined(f"{bench.device} has no rule {rule!r}")
    bench.rule = rule
    function, arguments = found.example(bench.rng)
    leaves, structure = trees.flatten(tuple(arguments))
    placed = [bench.array(leaf, host_array(leaf)[1]) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
    return function(*trees.unflatten(structure, placed))


@case(
    "fuse_maps",
    "Rules",
    grid(dtype=[f32, f16]),
    grid(dtype=[f32, f16, bf16], layout=["transposed", "broadcast"], n=[64, 37]),
)
def chain_of_maps(bench: Bench, dtype: DType = f32, layout: str = "dense", n: int = 64) -> Tensor:
    """Each link is rounded to its type, as it would be unfused."""
    bench.rule = "fuse_maps"
    a, b, counts = bench.random((5, n), dtype, layout), bench.random((n,), dtype), bench.random((5, 1), i32)
    return ct.where(a > b, ct.tanh(a * b) + 1, abs(a - b) / 3) * (counts & 7).astype(dtype)


_FORMS = {"qkv": "merge_linears", "gated": "epilogue_into_linear", "residual": "epilogue_into_linear"}


@case(
    "fused linear {dtype}",
    "Weights",
    grid(form=list(_FORMS), dtype=[f32, Q4_0]) + grid(form="gated", dtype=Q8_0, rows=[4, 40]),
    grid(form="gated", dtype=EVERY)
    + grid(form=list(_FORMS), dtype=[f32, *COMMON], rows=[1, 4, 40])
    + grid(form="qkv", dtype=Q4_K, last=[Q6_K, f32], rows=[1, 4, 40])
    + rows_of("rows n k", (1, 1536, 576), (16, 37, 96), (130, 384, 1024), form=list(_FORMS), dtype=[bf16, Q4_0])
    + rows_of("rows n k", (1, 512, 4096), (8, 128, 8192), form=["gated", "residual"], dtype=Q4_K),
)
def fused_linear(
    bench: Bench,
    form: str = "residual",
    dtype: DType = f32,
    last: DType = Q8_0,
    rows: int = 1,
    n: int = 64,
    k: int = 256,
) -> Any:
    """The three products of a transformer layer, with their norms, biases, gates and residuals."""
    bench.rule, x = one_of(_FORMS, form), bench.random((rows, k))
    if form == "residual":
        return bench.random((rows, n)) + ct.linear(x, bench.weights((n, k), dtype))
    x = ct.rms_norm(x, bench.weights((k,), f32, spread=1))
    if form == "gated":
        return ct.silu(ct.linear(x, bench.weights((n, k), dtype))) * ct.linear(x, bench.weights((n, k), dtype))
    sizes = ((n, dtype), (n // 2, dtype), (n // 2, dtype if last is Q8_0 else last))
    return [ct.linear(x, bench.weights((size, k), each), bench.weights((size,), f32, spread=1)) for size, each in sizes]


def _written(
    bench: Bench, pages: tuple[int, int], dtype: DType, cells: Tensor, new: Tensor
) -> tuple[Tensor, Tensor | None]:
    """A cache that has just been given these keys or values, and its scales if it is quantised."""
    shape, scales = (*pages, *new.shape[2:]), None
    if dtype is i8:
        cache = bench.array(bench.rng.integers(-127, 128, shape), i8)
        scales = bench.array(bench.rng.uniform(0.01, 0.02, (*shape[:3], shape[3] // 32 or 1)), f16)
        new, new_scales = quantised(new, scales.shape[3])
        ct.scatter(scales.reshape(-1, *scales.shape[2:]), cells, new_scales.reshape(-1, *scales.shape[2:]))
    else:
        cache = bench.random(shape, dtype)
    ct.scatter(cache.reshape(-1, *shape[2:]), cells, new.reshape(-1, *shape[2:]))
    return cache, scales


@case(
    "attention block",
    "Programs",
    grid(tokens=[1, 20], normed=[0, 1]) + grid(sequences=2, tokens=[3, 20], page=16),
    rows_of("sequences tokens", (1, 1), (3, 1), (2, 4), (1, 70), size=[64, 128], normed=[0, 1], interleaved=[0, 1])
    + grid(size=256, pairs=32, normed=1, gated=1, tokens=[1, 4, 32])
    + rows_of("sequences tokens", (1, 1), (8, 1), (2, 4), (1, 70), page=[8, 64], context=640, normed=1)
    + rows_of("sequences tokens", (40, 1), (260, 1), (20, 3), page=16, context=32)
    + rows_of("sequences tokens size", (1, 1, 128), (3, 2, 64), (1, 40, 128), (1, 20, 256), page=64, cache=i8),
)
def attention_block(
    bench: Bench,
    sequences: int = 1,
    tokens: int = 1,
    size: int = 64,
    pairs: int = 0,
    normed: int = 0,
    interleaved: int = 0,
    gated: int = 0,
    context: int = 128,
    page: int = 0,
    cache: DType = f16,
) -> Tensor:
    """From projections to attention, as models write it, so that whatever rules a device has for it apply."""
    lead, length = (sequences, tokens), page or context
    count = sequences * context // length + 1
    pages = bench.rng.permutation(count)[:-1].reshape(sequences, -1)
    places = bench.rng.integers(0, context - tokens, (sequences, 1)) + np.arange(tokens)
    rows = np.take_along_axis(pages, places // length, 1) * length + places % length
    places[-1, max(tokens - 1, 1) :] = -1
    positions, cells = bench.indices(places), bench.indices(np.where(places < 0, -1, rows).ravel())
    both = bench.random((*lead, 4, size * (1 + gated)), scale=SHARP)
    q, k, v = both[..., :size], bench.random((*lead, 2, size)), bench.random((*lead, 2, size))
    if normed:
        q, k = (ct.rms_norm(each, bench.weights((size,), f32, spread=1)) for each in (q, k))
    table = rope_table(bench, context, pairs or size // 2)
    q, k = (ct.rope(each, table, positions, interleaved=bool(interleaved)) for each in (q, k))
    if cache is i8 and not page:
        raise UsageError("a quantised cache needs a page")
    (keys, key_scales), (values, value_scales) = (_written(bench, (count, length), cache, cells, x) for x in (k, v))
    if page:
        indices = bench.indices(pages), positions
        mixed = ct.paged_attention(q, keys, values, *indices, key_scales=key_scales, value_scales=value_scales)
    else:
        mixed = ct.cached_attention(q, keys, values, bench.indices(pages[:, 0]), positions)
    return mixed * ct.sigmoid(both[..., size:]) if gated else mixed


@case(
    "expert block",
    "Programs",
    grid(rows=20),
    grid(rows=[1, 3, 20, 150], invariant=[0, 1]) + grid(dtype=[f16, Q6_K], rows=[2, 40], biased=[0, 1]),
)
def expert_block(bench: Bench, dtype: DType = Q4_0, rows: int = 1, invariant: int = 0, biased: int = 0) -> Any:
    """From the router to the residual, as models write it. The choice is given, since rounding could change it."""
    bench.trace.invariant = bool(invariant)
    x, ids = bench.random((rows, 256)), bench.indices(bench.rng.integers(0, 6, (rows, 3)))
    normed = ct.rms_norm(x, bench.weights((256,), f32, spread=1))
    scores = ct.linear(normed, bench.weights((6, 256), f32))
    gate, up = (ct.expert_linear(normed[:, None], bench.weights((6, 256, 256), dtype), ids) for _ in range(2))
    gate = gate + bench.random(gate.shape) if biased else gate
    results = ct.expert_linear(ct.silu(gate) * up, bench.weights((6, 256, 256), dtype), ids)
    weights = bench.random((rows, 3))
    return scores, x + ct.sum(results * (weights if biased else ct.softmax(weights))[..., None], axis=1)


@case(
    "write_in_place",
    "Rules",
    grid(op=["map", "softmax"]),
    grid(op=["matmul", "linear", "reduce", "gather", "rms_norm"]),
)
def written_in_place(bench: Bench, op: str = "map") -> None:
    bench.rule, x = "write_in_place", bench.random((4, 32))
    programs: dict[str, Callable[[], Any]] = {
        "map": lambda: x * 2,
        "softmax": lambda: ct.softmax(x),
        "rms_norm": lambda: ct.rms_norm(x),
        "matmul": lambda: x @ bench.random((32, 32)),
        "linear": lambda: ct.linear(x, bench.weights((32, 32), Q8_0)),
        "reduce": lambda: ct.sum(bench.random((4, 32, 9)), -1),
        "gather": lambda: ct.gather(x, bench.indices([3, 3, 0, 1])),
    }
    bench.random((6, 48))[1:5, 3:35] = one_of(programs, op)()
