"""Matrix products and convolutions. Their constant weights are OpenVINO's own constants, which it repacks."""

import math
from collections.abc import Sequence

import numpy as np

from crosstie.backends import Node, Refusal, View, expr, ops
from crosstie.backends.dtypes import f32, i32, u8
from crosstie.backends.openvino import scalars, sums, views
from crosstie.backends.openvino.library import Value, integers, op, ov, reshape, shape_of, shared, spread
from crosstie.backends.openvino.memory import Memory

_EXACT_DEPTH = 1024
"""A product of two signed bytes has at most 14 bits, so a sum of this many is exact in f32."""
_DEEPEST_CONVOLUTION = 2**14
_PRODUCTS = ("MatMul", "Convolution", "GroupConvolution")


def refusal(node: Node) -> Refusal | None:
    if isinstance(node.op, ops.Contract):
        ranks = {len(view.shape) - node.op.batch for view in node.inputs[:2]}
        if not node.op.zeros or node.op.depth != 1 or ranks != {2}:
            return Refusal("OpenVINO fuses products by itself, so it takes only matrices of bytes as a contraction")
    if isinstance(node.op, ops.Conv):
        if node.outputs[0].dtype is not f32 or len(node.op.stride) > 3:
            return Refusal("OpenVINO convolves floats, over up to three axes")
        if math.prod(node.inputs[1].shape[1:]) > _DEEPEST_CONVOLUTION:
            return Refusal("OpenVINO's own kernel would lose digits in so long a sum")
    return None


def is_product(value: Value) -> bool:
    return isinstance(value, ov.Node) and value.get_type_name() in _PRODUCTS


def _held(array: np.ndarray, memory: Memory) -> Value:
    memory.constants.append(np.require(array, np.float32, ["C", "W"]))
    return ov.op.Constant(shared(memory.constants[-1], ov.Type.f32), shared_memory=True)


def _is_fixed(view: View) -> bool:
    return view.storage.constant is not None and not view.storage.streamed


def weights(view: View, memory: Memory) -> Value:
    """As `memory.load` without repeats, but a constant stays one."""
    if not _is_fixed(view) or view.dtype is not f32 or not view.shape:
        return memory.load(view, repeats=False)
    return _held(memory.partition.numpy(views.without_repeats(view)), memory)


def matmul(node: Node, spec: ops.Matmul, memory: Memory) -> None:
    def operand(view: View, is_second: bool) -> tuple[Value, bool]:
        view, is_flipped = views.as_stored(view)
        if is_second and math.prod(views.without_repeats(view).shape[:-2]) == 1:
            view = view._replace(shape=view.shape[-2:], strides=view.strides[-2:])
        value = weights(view, memory) if is_second else memory.load(view, repeats=False)
        return spread(value, (*shape_of(value)[:-2], *view.shape[-2:])), is_flipped

    (a, a_flipped), (b, b_flipped) = operand(node.inputs[0], False), operand(node.inputs[1], True)
    memory.store(node.outputs[0], sums.product(a, b, a_flipped, b_flipped))


def conv(node: Node, spec: ops.Conv, memory: Memory) -> None:
    x, weight = node.inputs
    filters = spread(weights(weight, memory), weight.shape)
    window = list(spec.stride), *map(list, zip(*spec.padding, strict=True)), list(spec.dilation)
    if spec.groups == 1:
        memory.put(node.outputs[0], op.convolution(memory.load(x), filters, *window))
    else:
        grouped = reshape(filters, (spec.groups, weight.shape[0] // spec.groups, *weight.shape[1:]))
        memory.put(node.outputs[0], op.group_convolution(memory.load(x), grouped, *window))


def _signed_slabs(view: View, batch: int, memory: Memory) -> tuple[list[Value], Value]:
    """A factor's bytes as f32 from -128 to 127, in runs of exact depth, and the i32 sum of each of its rows."""
    move, starts = -128 * (view.dtype is u8), range(0, view.shape[-1], _EXACT_DEPTH)
    if _is_fixed(view):
        codes = memory.partition.numpy(view)
        codes = (codes if any(view.strides[:batch]) else codes[(0,) * batch]).astype(np.int32) + move
        return [_held(codes[..., start : start + _EXACT_DEPTH], memory) for start in starts], integers(codes.sum(-1))
    values, last = op.add(op.convert(memory.load(view), ov.Type.f32), memory.number(move)), integers([-1])
    slabs = [op.slice(values, integers([at]), integers([at + _EXACT_DEPTH]), integers([1]), last) for at in starts]
    return slabs, _in_integers([op.reduce_sum(slab, last) for slab in slabs])


def _in_integers(parts: list[Value]) -> Value:
    total, *others = (op.convert(part, ov.Type.i32) for part in parts)
    for part in others:
        total = op.add(total, part)
    return total


def _total_from_slabs(node: Node, spec: ops.Contract, memory: Memory) -> tuple[expr.Expr, list[Value]]:
    """The result's formula and its totals, for any bytes and zeros."""
    _, (a, b, _) = ops.Contract.of(node)
    (rows, of_a), (columns, of_b) = (
        memory.once(("slabs", memory.version(view)), lambda view=view: _signed_slabs(view, spec.batch, memory))  # type: ignore[misc]
        for view in (a, b)
    )
    products = _in_integers([op.matmul(x, y, False, True) for x, y in zip(rows, columns, strict=True)])
    moves = -128 * (a.dtype is u8), -128 * (b.dtype is u8)
    totals = [products, op.unsqueeze(of_a, integers(-1)), op.unsqueeze(of_b, integers(-2)), integers(a.shape[-1])]
    return spec.epilogue(i32).substitute({-1: spec.less_zeros(moves)}), totals


def _less_zero(view: View, zero: expr.Expr, operands: Sequence[View], memory: Memory) -> np.ndarray | None:
    """The second factor less its zero, if both are constants."""
    if not all(map(_is_fixed, [view, *(operands[index] for index in zero.reads)])):
        return None
    codes, *zeros = (
        memory.partition.numpy(views.without_repeats(each)).mT if _is_fixed(each) else np.zeros(0)
        for each in (view, *operands)
    )
    levels = codes.mT - expr.evaluate(zero, *zeros).astype(np.float32)
    batch = levels.shape[:-2] if math.prod(levels.shape[:-2]) > 1 else ()
    return np.broadcast_to(levels.reshape(*batch, *levels.shape[-2:]), (*batch, *view.shape[-2:]))


def _total_in_floats(node: Node, spec: ops.Contract, memory: Memory) -> tuple[expr.Expr, list[Value]] | None:
    """The same from one product in f32, if constant weights are so small that every sum is exact."""
    _, (a, b, operands) = ops.Contract.of(node)
    a_zero, b_zero = spec.zeros
    given = [operands[index] for index in a_zero.reads]
    stays_within_255 = a_zero is expr.const(0, i32) or (a_zero.op == "arg" and given[0].dtype is a.dtype)
    levels = _less_zero(b, b_zero, operands, memory) if stays_within_255 else None
    if levels is None or abs(levels).sum(-1, np.float64).max() * 255 > 2**24:
        return None
    x = op.convert(memory.load(a), ov.Type.f32)
    if given:
        x = op.subtract(x, op.convert(memory.load(given[0], repeats=False), ov.Type.f32))
    product = op.matmul(x, _held(levels, memory), False, True)
    formula = spec.epilogue(i32).replace({expr.cast(expr.total(0, i32), f32): expr.total(1, f32)})
    return formula, [op.convert(product, ov.Type.i32), product]


def bytes_product(node: Node, spec: ops.Contract, memory: Memory) -> None:
    formula, totals = _total_in_floats(node, spec, memory) or _total_from_slabs(node, spec, memory)
    # The totals are the arguments from -1 down.
    arguments = [*(memory.load(view, repeats=False) for view in node.inputs[2:]), *reversed(totals)]
    memory.store(node.outputs[0], scalars.translate(formula, arguments, memory.number), formula.dtype)
