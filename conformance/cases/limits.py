"""Generated cases that take each axis of each primitive past the limits that hardware and kernels have.

The families here read `shape` as the operand's, except that a product's is (..., m, k, n), and that a gather's and a
scatter's is (rows of the table, ids, ...).
"""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np

import crosstie as ct
from crosstie.conformance.errors import UsageError
from crosstie.conformance.harness.catalogue import case, grid, one_of
from crosstie.conformance.harness.shapes import random_shape, shape_of, spelt
from crosstie.conformance.harness.traced import Bench
from crosstie.conformance.judging.data import LAYOUTS, WRITABLE_LAYOUTS, check_size
from crosstie.conformance.judging.hostile import counts, ids_to_the_end
from crosstie.core import ops
from crosstie.core.graph import Shape, expr
from crosstie.core.graph.dtypes import DType, bf16, f16, f32, i32, u8
from crosstie.core.tracing.emit import emit, emit_map, emit_several
from crosstie.core.tracing.tensor import Tensor

Parameters = dict[str, Any]

_AXES = {"map": 2, "copy": 2, "reduce": 2, "cumsum": 2, "top_k": 2, "matmul": 4, "gather": 3, "scatter": 3}
"""For each primitive, how many of its axes play different parts."""
_FEWEST_AXES = dict.fromkeys(_AXES, 1) | {"map": 0, "copy": 0, "matmul": 3, "gather": 2, "scatter": 2}
_TYPES: dict[str, tuple[DType, ...]] = {
    **dict.fromkeys(("map", "copy", "gather", "scatter"), (f32, f32, f16, bf16, i32, u8)),
    **dict.fromkeys(("reduce", "cumsum"), (f32, f32, i32)),
    "matmul": (f32, f32, f32, f16, bf16),
    "top_k": (f32,),
}
_ROW_OPS = ["softmax", "rms_norm", "l2_norm"]
_UP_TO_A_POWER = [2**power + step for power in (7, 8, 10, 12, 15, 16) for step in (-1, 0)] + [2**20]
_PAST_A_POWER = [2**power + 1 for power in (7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 20)]
_PAST_F32 = 2**24 + 3
"""Past the counts and indices that f32 holds exactly."""


def _along_each_axis(axes: int, *lengths: int) -> Iterator[str]:
    for length in lengths:
        others = (2, 3, 2, 3) if length < 2**17 else (1, 1, 2, 1)
        for axis in range(axes):
            yield spelt(*(length if place == axis else others[place] for place in range(axes)))


def _sweep(*lengths: int, most_ranked: int = 2**16 + 1, **others: Any) -> list[Parameters]:
    """A top-k gives each row a group of threads, which is slow on a software driver, so its rows have a limit."""
    return [
        {"op": op, "shape": shape, **others}
        for op, axes in _AXES.items()
        for shape in _along_each_axis(axes, *lengths)
        if op != "top_k" or shape_of(shape)[0] <= most_ranked
    ]


def _remainders(count: int, **others: Any) -> list[Parameters]:
    """Each axis takes every remainder by `count`, and so by every smaller power of two."""
    return [
        {"op": op, "shape": spelt(*(count + rest * step % count for step in (5, 3, 1)[-min(axes, 3) :])), **others}
        for op, axes in _AXES.items()
        for rest in range(count)
    ]


def _long_with_remainders() -> list[Parameters]:
    """Long rows with every remainder by 32, and many rows with every remainder by 16."""
    long = 2**14
    pairs = [(3, long + 32 + rest) for rest in range(32)] + [(long + 1, 16 + rest) for rest in range(16)]
    return [
        {"op": op, "shape": spelt(*{2: (rows, n), 3: (rows, rows, n), 4: (rows, n, 3)}[axes])}
        for op, axes in _AXES.items()
        for rows, n in pairs
    ]


def _ranks(*ranks: int) -> list[Parameters]:
    """No axes of a transposed operand can be merged."""
    return [
        {"op": op, "shape": spelt(*(2 + (axis % 3 == 0) for axis in range(rank + (axes > 2)))), "layout": layout}
        for op, axes in _AXES.items()
        for rank in ranks
        if rank + (axes > 2) >= _FEWEST_AXES[op]
        for layout in ("dense", "transposed")
    ]


def random_case(rng: random.Random, op: str | None = None, most: int = 2**16) -> Parameters:
    """Parameters for `shaped`, with a shape of about `most` elements or fewer."""
    op = op or rng.choice(list(_AXES))
    rank = _FEWEST_AXES[op] + rng.choice([0, 0, 1, 1, 1, 2, 2, 3, 4, 6])
    shape = random_shape(rng, rank, 4 * most if op == "matmul" else most)
    chosen = {"op": op, "shape": spelt(*shape), "dtype": rng.choice(_TYPES[op]), "hostile": 1}
    for name, layouts in (("layout", LAYOUTS), ("other", LAYOUTS), ("into", WRITABLE_LAYOUTS)):
        if rng.random() < 0.4 and (name != "other" or op in ("map", "matmul")) and (name, op) != ("into", "top_k"):
            chosen[name] = rng.choice(layouts)
    if op == "reduce":
        chosen["kind"] = rng.choice(["sum", "sum", "max", "min"])
    if op == "top_k":
        chosen["k"] = min(rng.choice([1, 2, 5, 40, 300]), shape[-1])
    return chosen


def _drawn(count: int) -> list[Parameters]:
    return [random_case(random.Random(f"{op} {draw}"), op) for op in _AXES for draw in range(count)]


_QUICK = (
    _sweep(2**16 + 1, most_ranked=2)
    + _sweep(37, hostile=1)
    + _ranks(7)
    + _drawn(2)
    + grid(op="reduce", shape=spelt(2**20 + 2**17), hostile=1)
    + grid(op="reduce", kind=["max", "min"], shape="9x37", hostile=1)
)
_REST = (
    _sweep(*_UP_TO_A_POWER, *_PAST_A_POWER)
    + _sweep(1, 1025, 2**14 + 1, hostile=1)
    + _sweep(2**16 + 1, most_ranked=2, layout="stepped")
    + [each for layout in ("transposed", "reversed", "unaligned") for each in _sweep(2**14 + 1, layout=layout)]
    + [each for dtype in (f16, i32) for each in _sweep(2**14 + 1, dtype=dtype) if dtype in _TYPES[each["op"]]]
    + grid(op=list(_AXES), shape=["16385x1x1x2x1x1x1x1x2", "2x1x1x2x1x1x1x1x16385"])
    + _remainders(64)
    + _long_with_remainders()
    + _remainders(32, hostile=1)
    + _ranks(1, 2, 3, 4, 5, 6, 8, 10)
    + _drawn(24)
    + grid(op="reduce", kind=["max", "min"], shape=["3x1", "9x1025", "5x70001"], hostile=1)
    + grid(op="reduce", kind=["max", "min"], shape=[spelt(2**20 + 1), spelt(2**20 + 1, 2)])
    + grid(op=["reduce", "cumsum"], dtype=i32, shape=["9x37", "2x70001"], hostile=1)
    + grid(op=["map", "copy", "gather", "scatter"], dtype=[f16, bf16, i32], shape="9x5x37", hostile=1)
    + grid(op="matmul", dtype=[f32, f16, bf16], shape=["1x300x1", "1x300x70", "40x70x40"], hostile=1)
    + grid(op="matmul", shape=["17x100001x17", "4x300001x4"], layout="transposed")
    + grid(op="matmul", shape=["1025x3x1027", "300x300x300", spelt(1, 2**22 + 1, 1)])
    + grid(op=["map", "copy", "reduce", "cumsum", "top_k"], shape="1025x1027", layout=["dense", "transposed"])
    + grid(op="top_k", shape="2x5000", k=[255, 256, 257, 1025, 5000])
    + grid(op="top_k", shape="70001", k=2**16 + 1)
    + grid(op="reduce", shape=spelt(2**22 + 1), hostile=1)
    + grid(op="cumsum", dtype=i32, shape=spelt(2**22 + 1))
    + grid(op=["map", "copy"], dtype=u8, shape=spelt(_PAST_F32))
    + grid(op=["gather", "scatter"], dtype=u8, shape=spelt(_PAST_F32, 64))
    + grid(op=["reduce", "top_k"], shape=spelt(_PAST_F32))
)


def _terms(bench: Bench, shape: Shape, dtype: DType, layout: str) -> Tensor:
    check_size(shape)
    return bench.array(counts(bench.rng, shape), dtype, layout)


def _peaks(bench: Bench, shape: Shape, dtype: DType, layout: str) -> Tensor:
    """Some rows have their extremes at the very end. A long row is otherwise all ties, which sort quickly."""
    check_size(shape)
    values = bench.rng.standard_normal(shape, np.float32) * 9 if shape[-1] <= 2**17 else np.zeros(shape, np.float32)
    rows = values.reshape(-1, shape[-1])
    rows[::2, -2:] = np.array([-99, 99])[-shape[-1] :]
    rows[1::4, -1] = -99
    return bench.array(values, dtype, layout)


@case("{op}", "Primitives", _QUICK, _REST)
def shaped(
    bench: Bench,
    op: str = "map",
    shape: str = "2x3",
    dtype: DType = f32,
    layout: str = "dense",
    other: str = "dense",
    into: str = "dense",
    kind: str = "sum",
    k: int = 1,
    hostile: int = 0,
) -> object:
    """One primitive. `other` is the layout of its second operand, `kind` a reduction's, and `k` a top-k's."""
    lengths, bench.hostile = shape_of(shape), bool(hostile)
    if op not in _AXES or kind not in ("sum", "max", "min"):
        raise UsageError(f"op is one of {', '.join(_AXES)}, and kind one of sum, max and min")
    if len(lengths) < _FEWEST_AXES[op] or 0 in lengths or dtype not in _TYPES[op]:
        raise UsageError(f"there is no {op} of {dtype} with the shape {shape}")
    match op:
        case "map":
            operands = [bench.random(lengths, dtype, each) for each in (layout, other)]
            result = emit_map(expr.arg(0, dtype) - expr.arg(1, dtype), operands, dtype, lengths)
        case "copy":
            result = emit(ops.Copy(), [bench.random(lengths, dtype, layout)], lengths, dtype)
        case "reduce":
            x = (_terms if kind == "sum" else _peaks)(bench, lengths, dtype, layout)
            result = emit(ops.Reduce(kind), [x], lengths[:-1], dtype)  # type: ignore[arg-type]
        case "cumsum":
            result = emit(ops.CumSum(), [_terms(bench, lengths, dtype, layout)], lengths, dtype)
        case "matmul":
            *batch, m, depth, n = lengths
            a, b = _terms(bench, (*batch, m, depth), dtype, layout), _terms(bench, (*batch, depth, n), dtype, other)
            result = emit(ops.Matmul(), [a, b], (*batch, m, n), f32)
        case "gather":
            rows, count, *rest = lengths
            operands = [
                bench.random((rows, *rest), dtype, layout),
                bench.indices(ids_to_the_end(bench.rng, rows, count, distinct=False)),
            ]
            result = emit(ops.Gather(), operands, (count, *rest), dtype)
        case "scatter":
            rows, count, *rest = lengths
            values, target = bench.random((count, *rest), dtype, layout), bench.random((rows, *rest), dtype, into)
            ids = bench.indices(ids_to_the_end(bench.rng, rows, count, distinct=True))
            bench.trace.add(ops.Scatter(), [values.view, ids.view], [target.view])
            return None
        case _:
            if not 0 < k <= lengths[-1]:
                raise UsageError(f"k is from 1 to the last length, not {k}")
            kept = (*lengths[:-1], k)
            return emit_several(ops.TopK(k), [_peaks(bench, lengths, f32, layout)], [(kept, f32), (kept, i32)])
    return bench.into(result, into)


@case(
    "{op}",
    "Ops",
    grid(op=_ROW_OPS, shape=["65537x2", "2x3x2x2x3x2x5"]),
    grid(op=_ROW_OPS, shape=list(_along_each_axis(2, 4097, 8193, 2**16 + 1, 2**20 + 1)))
    + grid(op=_ROW_OPS, shape=["7", "2x3x5x7", "2x3x2x2x3x2x2x2x5"], layout=["dense", "transposed"]),
)
def shaped_rows(bench: Bench, op: str = "softmax", shape: str = "2x3", layout: str = "dense") -> Tensor:
    """The last element of a row weighs as much as the others together, so it is missed if it is left out."""
    functions: dict[str, Any] = {"softmax": ct.softmax, "rms_norm": ct.rms_norm, "l2_norm": ct.l2_norm}
    lengths = shape_of(shape)
    check_size(lengths)
    values = bench.rng.standard_normal(lengths)
    values[..., -1] += np.log(lengths[-1]) if op == "softmax" else np.sqrt(lengths[-1])
    result: Tensor = one_of(functions, op)(bench.array(values, f32, layout))
    return result


@case(
    "linear f32",
    "Weights",
    grid(shape=["3x37x5", "2x65537x3"]),
    grid(
        shape=[*_along_each_axis(3, 4097, 2**16 + 1, 2**18 + 1), "1x300x70", "40x70x40", "17x100001x17", "1x524288x2"]
    ),
)
def shaped_linear(bench: Bench, shape: str = "1x2x3") -> Tensor:
    rows, depth, n = shape_of(shape)
    check_size((rows + n, depth))
    bench.hostile = rows * depth * n < 2**17
    return ct.linear(_terms(bench, (rows, depth), f32, "dense"), ct.constant(counts(bench.rng, (n, depth)), f32))


@case("map", "Primitives", grid(operands=12), grid(operands=[5, 9, 17, 33]) + grid(steps=[40, 150]))
def long_formula(bench: Bench, operands: int = 2, steps: int = 0) -> Tensor:
    """In integers, so that every operand and every step changes the result."""
    formula = expr.arg(0, i32)
    for step in range(1, max(operands, steps // 2)):
        formula = formula * 3 + expr.arg(step % operands, i32)
    return emit_map(formula, [bench.random((3, 21), i32) for _ in range(operands)], i32, (3, 21))
