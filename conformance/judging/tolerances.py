"""How far each op may stray from its float64 oracle, element by element, and why.

A bound is worked out from the operands, so it is tight where the data is easy. Whatever is not listed must be exact.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from crosstie.backends.reference.oracles import ORACLES, cells_seen, scalar
from crosstie.conformance.judging.data import Array
from crosstie.core import ops
from crosstie.core.arrays.products import Contract
from crosstie.core.graph import Node, Op
from crosstie.core.graph.dtypes import DType, bf16, boolean, f16, f32, f64, from_stored, to_stored
from crosstie.core.graph.expr import Expr
from crosstie.core.graph.rounding_errors import ULP, summing_error

ROUNDING = {f32: ULP / 2, f16: 2.0**-11, bf16: 2.0**-8}
SMALLEST_NORMAL = 2.0**-126
"""GPUs may flush what is below it to zero."""

_FINER = {f64: 2.0**-28}
"""What f32's errors are multiplied by. f64 has 29 more bits, but its oracle is no better than it is."""

Slack = Array | float

# The error of one function on exact arguments, given its result. Arithmetic is rounded correctly, or left unrounded
# inside a fused multiply-add. The rest have what Vulkan allows, the loosest of the APIs, except that sine and cosine
# must do far better than its 2^-11. An error in the argument of an exponential grows with that argument.
_FUNCTION_ERRORS: dict[str, Callable[..., Slack]] = {
    **dict.fromkeys(("add", "sub", "mul"), lambda y, *_: ULP * abs(y)),
    **dict.fromkeys(("div", "sqrt"), lambda y, *_: 4 * ULP * abs(y)),
    **dict.fromkeys(("log", "log1p", "tanh"), lambda y, x: ULP * (8 + 4 * abs(y))),
    **dict.fromkeys(("sin", "cos"), lambda y, x: ULP * (16 + 2 * abs(x))),
    **dict.fromkeys(("erf", "atan"), lambda y, x: 16 * ULP * abs(y)),
    **dict.fromkeys(("f32_from_bits", "f64_from_bits", "fmod"), lambda y, *_: 0.0),
    "tan": lambda y, x: ULP * (16 * abs(y) + 2 * abs(x) * (1 + y * y)),
    "expm1": lambda y, x: ULP * abs(y) * (8 + 2 * np.clip(x, 0, 800)),
    "exp": lambda y, x: ULP * abs(y) * (4 + 2 * np.minimum(abs(x), 200)),
    "pow": lambda y, x, p: ULP * abs(y) * (8 + 4 * abs(p) + 8 * abs(np.log(abs(y) + SMALLEST_NORMAL))),
}


def _rounded(values: Array, dtype: DType) -> Array:
    return from_stored(to_stored(values, dtype), dtype)


def _distance(a: Array, b: Array) -> Array:
    """Equal infinities, and two NaNs, are no distance apart."""
    gaps = np.asarray(abs(np.subtract(a, b, dtype=np.float64)))
    if np.isnan(gaps).any():
        gaps = np.where(np.isnan(a) != np.isnan(b), np.inf, np.fmax(gaps, 0.0))
    return gaps


def _but(chosen: Array | np.bool_, value: Slack, others: Slack) -> Array:
    """As `np.where`, for a choice that is seldom made."""
    return np.where(chosen, value, others) if np.any(chosen) else np.asarray(others)


def after_rounding(values: Array, slack: Slack, dtype: DType) -> Slack:
    """The slack once values are rounded to nearest even. A value that was exact must be rounded exactly."""
    if not np.any(slack):
        return 0.0
    if not dtype.floating:
        return slack
    middle, low, high = (_rounded(np.asarray(each), dtype) for each in (values, values - slack, values + slack))
    return _but(np.isinf(slack), np.inf, np.maximum(_distance(low, middle), _distance(high, middle)))


def _between_corners(step: Expr, args: list[Array], slacks: list[Slack]) -> Slack:
    """What the corners miss: a function that turns, or has a pole or a spike, within the slack of its operands."""
    if step.op in ("sin", "cos"):
        return np.minimum(slacks[0], 2.0)
    if step.op == "tan":
        return np.where((np.asarray(slacks[0]) > 0) & (abs(np.cos(args[0])) <= slacks[0]), np.inf, 0.0)
    if step.op in ("eq", "ne"):
        reach = np.asarray(slacks[0] + slacks[1])
        return np.where((reach > 0) & (abs(args[0] - args[1]) <= reach), 1.0, 0.0)
    if step.op == "cast" and step.dtype is boolean:
        return np.where((np.asarray(slacks[0]) > 0) & (abs(args[0]) <= slacks[0]), 1.0, 0.0)
    if step.op == "div":
        return np.where((np.asarray(slacks[1]) > 0) & (abs(args[1]) <= slacks[1]), np.inf, 0.0)
    if step.op == "pow":
        return np.where((np.asarray(slacks[0] + slacks[1]) > 0) & (args[0] <= slacks[0]), np.inf, 0.0)
    return 0.0


def _step_slack(step: Expr, apply: Callable[..., Array], value: Array, args: list[Array], slacks: list[Slack]) -> Slack:
    slack: Slack = 0.0
    if step.op == "where":
        chosen = np.where(args[0], slacks[1], slacks[2])
        return np.where(np.asarray(slacks[0]) > 0, _distance(*args[1:]) + slacks[1] + slacks[2], chosen)
    unsure = [place for place, each in enumerate(slacks) if np.any(each)]
    if unsure and step.args[0].dtype.floating:
        # The worst of the corners, which also finds the jumps of comparisons, floors and casts.
        for signs in itertools.product((np.subtract, np.add), repeat=len(unsure)):
            moved = list(args)
            for place, sign in zip(unsure, signs, strict=True):
                moved[place] = sign(args[place], slacks[place])
            slack = np.maximum(slack, _distance(apply(*moved), value))
        slack = np.maximum(slack, _between_corners(step, args, slacks))
    for place in unsure:
        lost = np.isinf(slacks[place]) if step.args[0].dtype.floating else np.asarray(slacks[place]) > 0
        slack = _but(lost, np.inf, slack)
    if step.dtype.floating and step.op in _FUNCTION_ERRORS:
        own = _FUNCTION_ERRORS[step.op](value, *args)
        own = _but(~np.isfinite(own), 0.0, own) * _FINER.get(step.dtype, 1) + float(
            np.finfo(step.dtype.stored_as).smallest_normal
        )
        slack = slack + _but(~np.isfinite(value), 0.0, own)
    if step.op == "fmod" and unsure:
        # The corners show one jump, but not several.
        slack = np.where(slacks[0] + abs(args[0] / args[1]) * slacks[1] > abs(args[1]) / 4, abs(args[1]), slack)
    if step.op == "float_bits":
        slack = np.where(np.isnan(args[0]), np.inf, slack)
    if step.op == "pow":
        # C gives infinity, and whoever takes the power for a square root gives NaN.
        slack = np.where(np.isneginf(args[0]) & (args[1] == 0.5), np.inf, slack)
    if step.op in ("div", "pow"):
        # The sign of a computed zero is not promised, and here it chooses between the infinities.
        place = 1 if step.op == "div" else 0
        if step.args[place].args:
            slack = np.where((args[place] == 0) & np.isinf(value), np.inf, slack)
    if step.op == "cast" and step.args[0].dtype.floating and not step.dtype.floating and step.dtype is not boolean:
        limits = np.iinfo(step.value.stored_as)
        slack = np.where((args[0] > limits.min - 1.0) & (args[0] < limits.max + 1.0), slack, np.inf)
    return slack


def elementwise(op: ops.Map, exact: Array, operands: Sequence[Array], slacks: Sequence[Slack]) -> Slack:
    """Carries each function's error, and the operands' own, through the expression.

    A step may also overflow in f32 where it does not in the oracle, and either outcome is right.
    """
    values: dict[Expr, Array] = {}
    found: dict[Expr, Slack] = {}
    for step in op.expr.steps:
        if not step.args:
            values[step] = operands[step.value] if step.op == "arg" else np.asarray(step.number, step.dtype.stored_as)
            found[step] = slacks[step.value] if step.op == "arg" else 0.0
            continue

        def apply(*args: Array, step: Expr = step) -> Array:
            value = scalar(step, *args)
            if step.dtype.floating and (over := abs(value) > np.finfo(step.dtype.stored_as).max).any():
                return np.where(over, np.copysign(np.inf, value), value)
            return value

        args = [values[each] for each in step.args]
        values[step] = apply(*args)
        found[step] = _step_slack(step, apply, values[step], args, [found[each] for each in step.args])
    return found[op.expr] + _distance(_rounded(values[op.expr], op.expr.dtype), _rounded(exact, op.expr.dtype))


def _whole_numbers(*arrays: Array) -> bool:
    """The first few elements settle it for most arrays."""
    return all(np.array_equal(part, np.rint(part)) for each in arrays for part in (each.flat[:8], each))


def _sums(terms: int, magnitude: Array, *operands: Array, dtype: DType = f32) -> Array:
    """For sums whose terms' magnitudes add up to at most this. Integers that f32 holds add exactly, in any order."""
    slack = _FINER.get(dtype, 1) * summing_error(terms) * magnitude + terms * float(np.finfo(dtype.stored_as).tiny)
    return np.where(magnitude <= 2**24, 0.0, slack) if _whole_numbers(*operands) else slack


def _length(x: Array, axis: int = -1) -> Array:
    return np.asarray(np.sqrt(np.square(x).sum(axis, keepdims=True)))


def _peak(x: Array) -> Array:
    return np.asarray(np.maximum(x.max(-1, keepdims=True, initial=0.0), -x.min(-1, keepdims=True, initial=0.0)))


def _products(x: Array, weights: Array, dtype: DType, y: Array) -> Array:
    """For x[..., rows, k] and weights[..., n, k]. The activations may be rounded as the ops allow."""
    lengths = np.sqrt(np.einsum("...k,...k", weights, weights))[..., None, :]
    if dtype is f32:
        return _sums(x.shape[-1], _length(x) * lengths, x, weights)
    slack = summing_error(x.shape[-1]) * _length(x) * lengths
    # Independent roundings of at most `errors` each; the largest weight makes this more than four deviations.
    errors = ROUNDING[bf16] * abs(x)
    if dtype.quantised:
        errors = errors + np.minimum(abs(x), _peak(x) / 254)
    return np.asarray(slack + 1.5 * _length(errors) * _peak(weights).mT + 2 * ROUNDING[bf16] * abs(y))


def _expert_linear(node: Node, y: Array, x: Array, weights: Array, ids: Array) -> Slack:
    slack = np.empty_like(y)
    chosen = np.clip(ids, 0, len(weights) - 1)
    for expert in np.unique(chosen):
        rows = chosen == expert
        slack[rows] = _products(x[rows], weights[expert], node.inputs[1].dtype, y[rows])
    return slack


def _attention(node: Node, y: Array, q: Array, k: Array, v: Array, *rest: Array) -> Slack:
    """An error in a score is a relative error in its weight. Queries and weights may take the keys' precision."""
    op: Any = node.op
    if isinstance(op, ops.CachedAttention):
        slots, ends = np.clip(rest[0], 0, len(k) - 1), np.maximum(rest[1].max(-1) + 1, 0)
        seen = [k[slot, :end] for slot, end in zip(slots, ends, strict=True)]
    elif isinstance(op, ops.PagedAttention):
        seen = [cells_seen(k, pages, positions, *rest[2:3]) for pages, positions in zip(*rest[:2], strict=True)]
    else:
        seen = [k]
    size = q.shape[-1]
    largest = np.max([abs(keys).reshape(-1, size).max(0, initial=0.0) for keys in seen], axis=0)
    scores = abs(op.scale) * _length(q * largest)
    types = [f16 if view.dtype.integer else view.dtype for view in node.inputs[:3]]
    narrow = max((ROUNDING[dtype] for dtype in types if dtype is not f32), default=0.0)
    cells = op.context(node) if isinstance(op, ops.PagedAttention) else max(k.shape[1:3])
    relative = 4 * summing_error(size) * scores + summing_error(cells) + narrow * (3 + scores)
    return np.asarray(relative * ORACLES[type(op)](op, q, k, abs(v), *rest[:3], *map(abs, rest[3:])))


def _softmax(node: Node, y: Array, x: Array) -> Slack:
    below = np.nan_to_num(x.max(-1, keepdims=True) - x, nan=0.0, posinf=0.0)
    return np.asarray(y * (summing_error(x.shape[-1]) + 4 * ULP * below) + SMALLEST_NORMAL)


def _gated_delta(node: Node, y: Array, q: Array, *rest: Array) -> Slack:
    """Every token adds its roundings to the state, and the recurrence does not amplify them."""
    return float(4 * summing_error(q.shape[3]) * math.sqrt(q.shape[1]) * abs(y).max())


def _adding(total: Callable[[Array], Array]) -> Callable[..., Slack]:
    def slack(node: Node, y: Array, x: Array) -> Slack:
        exact = x.dtype.kind != "f" or getattr(node.op, "kind", "sum") != "sum"
        return 0.0 if exact else _sums(x.shape[-1], total(abs(x)), x, dtype=node.outputs[0].dtype)

    return slack


def _matmul(node: Node, y: Array, a: Array, b: Array) -> Slack:
    dtype = node.outputs[0].dtype
    return 0.0 if dtype.integer else _sums(a.shape[-1], _length(a) * _length(b, -2), a, b, dtype=dtype)


def decoding(y: Array, dtype: DType) -> Slack:
    """Scales may be multiplied in either order, and a minimum subtracted by a fused multiply-add."""
    return 4 * ULP * _peak(y) if dtype.quantised else 0.0


BOUNDS: dict[type[Op], Callable[..., Slack]] = {
    ops.Reduce: _adding(lambda x: x.sum(-1)),
    ops.CumSum: _adding(lambda x: x.cumsum(-1)),
    ops.Matmul: _matmul,
    ops.RmsNorm: lambda node, y, x, *_: summing_error(x.shape[-1]) * abs(y),
    ops.L2Norm: lambda node, y, x: summing_error(x.shape[-1]) * abs(y),
    ops.Softmax: _softmax,
    ops.Linear: lambda node, y, x, weights: _products(x, weights, node.inputs[1].dtype, y),
    ops.ExpertLinear: _expert_linear,
    ops.Dequantize: lambda node, y, weights: decoding(y, node.inputs[0].dtype),
    ops.Rope: lambda node, y, x, table, positions: 4 * ULP * _peak(x) * max(abs(table).max(initial=0.0), 1.0),
    ops.Attention: _attention,
    ops.CachedAttention: _attention,
    ops.PagedAttention: _attention,
    ops.CausalConv: lambda node, y, x, taps, *_: summing_error(taps.shape[1]) * abs(y).max() * (y.ndim == 3),
    ops.GatedDelta: _gated_delta,
}
"""Each takes the node, one exact output and the exact inputs."""


def bound(node: Node, y: Array, operands: Sequence[Array]) -> Slack:
    """The slack of one output: what the op itself states, or what is listed here."""
    stated = node.op.tolerance(y, *operands)
    if isinstance(node.op, Contract) and y.dtype.kind == "f":
        # As in any product, terms may be flushed, and small integers add exactly.
        exact = _whole_numbers(*operands) and node.op.oracle(*map(np.abs, operands)) <= 2**24
        terms = math.prod(operands[0].shape[operands[0].ndim - node.op.depth :])
        return np.where(exact, 0.0, np.asarray(stated) + terms * float(np.finfo(node.outputs[0].dtype.stored_as).tiny))
    if stated is not None:
        return stated
    if type(node.op) in ORACLES:
        return BOUNDS[type(node.op)](node, y, *operands) if type(node.op) in BOUNDS else 0.0
    if y.dtype.kind != "f":
        return 0.0
    # Nothing says which terms make an element, so it may cancel down from the size of its neighbours.
    finite = np.where(np.isfinite(y), y, 0.0)
    terms = max((length for each in operands for length in each.shape), default=1)
    return np.asarray(8 * summing_error(terms) * (abs(finite) + np.sqrt(np.square(finite).mean())))


def _largest_finite(x: Array) -> float:
    return float(abs(x).max(initial=0.0, where=np.isfinite(x)))


def inherited(op: Op, result: Array, operands: Sequence[Array], slacks: Sequence[Slack]) -> Slack:
    """Inside a fused node: the part of an output's slack that comes from inputs that were themselves computed."""
    if not any(np.any(slack) for slack in slacks):
        return 0.0
    if isinstance(op, ops.Reduce | ops.CumSum | ops.Matmul):
        errors = [np.broadcast_to(slack, operand.shape) for operand, slack in zip(operands, slacks, strict=True)]
        if isinstance(op, ops.Matmul):
            a, b = (np.nan_to_num(abs(each), nan=0.0, posinf=0.0) for each in operands)
            return np.asarray(np.nan_to_num(errors[0] @ (b + errors[1]) + a @ errors[1], nan=np.inf, posinf=np.inf))
        if isinstance(op, ops.CumSum):
            return errors[0].cumsum(-1)
        return np.asarray(errors[0].sum(-1) if op.kind == "sum" else errors[0].max(-1))
    relative = 0.0
    for operand, slack in zip(operands, slacks, strict=True):
        if np.any(slack):
            if operand.dtype.kind != "f" or result.dtype.kind != "f" or np.isinf(slack).any():
                return np.inf
            relative += np.max(slack) / max(_largest_finite(operand), SMALLEST_NORMAL)
    return 3 * relative * _largest_finite(result)
