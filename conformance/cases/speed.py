"""Rates for the matrix, on nodes of the sizes that a model has. `running.timing` says how they are timed."""

from collections.abc import Callable

import crosstie as ct
from crosstie.conformance.cases.weights import EVERY
from crosstie.conformance.harness.catalogue import Stage, case, grid, one_of
from crosstie.conformance.harness.traced import Bench
from crosstie.core.contract.capabilities import Refusal
from crosstie.core.graph import Node, View
from crosstie.core.graph.dtypes import Q4_K, Q8_0, DType, f16, f32
from crosstie.core.ops import Linear
from crosstie.core.tracing.tensor import Tensor


def _moves(bench: Bench, *tensors: Tensor) -> Tensor:
    bench.work = sum(each.nbytes for each in tensors) / 1e9, "GB/s"
    return tensors[-1]


@case(
    "{op}", "Ops", (), grid(op=["map", "copy", "reduce", "cumsum", "rms_norm", "l2_norm", "softmax"]), stage=Stage.SPEED
)
def row_speed(bench: Bench, op: str = "") -> Tensor:
    x = bench.random((512, 4096))
    programs: dict[str, Callable[[], Tensor]] = {
        "map": lambda: x * 2,
        "copy": x.copy,
        "reduce": lambda: ct.sum(x, -1),
        "cumsum": lambda: ct.cumulative_sum(x, -1),
        "rms_norm": lambda: ct.rms_norm(x),
        "l2_norm": lambda: ct.l2_norm(x),
        "softmax": lambda: ct.softmax(x),
    }
    return _moves(bench, x, one_of(programs, op)())


@case("matmul", "Primitives", (), ({},), stage=Stage.SPEED)
def matmul_speed(bench: Bench, size: int = 0) -> Tensor:
    size = size or (512 if bench.device.info.software else 1024)
    bench.work = 2 * size**3 / 1e9, "GFLOP/s"
    return bench.random((size, size)) @ bench.random((size, size))


def _weights(bench: Bench, x: Tensor, dtype: DType) -> Tensor:
    few = bench.weights((64, 4096), dtype)
    probe = Node(Linear(), (x.view, few.view), (View.temporary((x.shape[0], 64), f32),))
    # Each step of a decomposition is judged in float64, which at full size would take minutes and gigabytes.
    return few if isinstance(bench.device.kernels(probe), Refusal) else bench.weights((2048, 4096), dtype)


@case("linear {dtype}", "Weights", (), grid(dtype=EVERY), stage=Stage.SPEED)
def linear_speed(bench: Bench, dtype: DType = f32) -> Tensor:
    x = bench.random((1, 4096))
    weights = _weights(bench, x, dtype)
    return _moves(bench, weights, ct.linear(x, weights))


@case("prompt_linear {dtype}", "Weights", (), grid(dtype=[f16, Q8_0, Q4_K]), stage=Stage.SPEED)
def prompt_speed(bench: Bench, dtype: DType = f32) -> Tensor:
    x = bench.random((64 if bench.device.info.software else 512, 4096))
    weights = _weights(bench, x, dtype)
    bench.work = 2 * x.size * weights.shape[0] / 1e9, "GFLOP/s"
    return ct.linear(x, weights)


@case("cached_attention", "Ops", (), ({},), stage=Stage.SPEED)
def attention_speed(bench: Bench, context: int = 2048) -> Tensor:
    keys, values = (bench.random((1, context, 8, 128), f16) for _ in range(2))
    q, slots, positions = bench.random((1, 1, 32, 128)), bench.indices([0]), bench.indices([[context - 1]])
    return _moves(bench, keys, values, ct.cached_attention(q, keys, values, slots, positions))
