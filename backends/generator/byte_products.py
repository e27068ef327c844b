"""A `Contract` of 8-bit integers less their zero points, as quantised ONNX models have, by dot products of bytes.

Each factor is first copied into words of four signed bytes, and its lines are summed. The tiles then multiply those
words, and the epilogue accounts for the zero points with those sums.
"""

from collections.abc import Sequence

from crosstie.backends import Node, Refusal, View, ceil_div
from crosstie.backends.dtypes import i32, u8
from crosstie.backends.expr import arg, const, total
from crosstie.backends.generator import tilings
from crosstie.backends.generator.builder import NARROW_LIMIT, Builder, Launch, Scratch, Variant
from crosstie.backends.generator.contraction import Product, in_tiles, product_of, refuse_tiles
from crosstie.backends.generator.dialects import Target
from crosstie.backends.generator.sheets import Axis, count, merged, nearest, walk
from crosstie.backends.ops import Contract


def _refuse(node: Node, target: Target) -> Refusal | None:
    op, (a, b, _) = Contract.of(node)
    if not op.zeros:
        return Refusal("its factors are not 8-bit integers")
    if len(node.views) + 3 > target.dialect.max_arguments:
        return Refusal(f"a kernel takes at most {target.dialect.max_arguments} arrays")
    if max(a.size, b.size) >= NARROW_LIMIT // 16:
        return Refusal("a copy of its factors would be too large")
    return refuse_tiles(tilings.FULL_PRECISION, node, target)


def _with_dense(axes: Sequence[Axis], **innermost: int) -> list[Axis]:
    """The axes, along which each named argument now lies densely, with that stride for the last."""
    return [
        Axis(length, {**strides, **{name: step * count(axes[i + 1 :]) for name, step in innermost.items()}})
        for i, (length, strides) in enumerate(axes)
    ]


def _pack(name: str, product: Product, lines: Sequence[Axis], packed: View, totals: View, target: Target) -> Launch:
    k, along_depth = Builder(target), nearest(name, product.depth) < nearest(name, lines)
    k.read("codes", product.factors[name])
    k.write("packed_bytes", packed)
    k.write("totals", totals)
    lanes = 32 if along_depth else 8
    return k.launch(
        "pack_bytes",
        ceil_div(totals.size, k.threads // lanes),
        lanes=lanes,
        along_depth=along_depth,
        depth=count(product.depth),
        of_line=walk(k, *merged(name, [*product.batch, *lines])),
        along_line=walk(k, *merged(name, product.depth), often=True),
    )


def _build(node: Node, target: Target) -> list[Launch]:
    (op, (a, b, operands)), scratch = Contract.of(node), Scratch()
    # The sums of a's lines and of b's become two more operands.
    places, depth = {"x": len(operands), "w": len(operands) + 1}, const(product_of(node).counts.depth, i32)
    moves = (-128 if a.dtype is u8 else 0, -128 if b.dtype is u8 else 0)
    sums = {total(1, i32): arg(places["x"], i32), total(2, i32): arg(places["w"], i32), total(3, i32): depth}
    product = product_of(node, op.epilogue(i32).substitute({-1: op.less_zeros(moves).replace(sums)}))

    words, batch = 4 * ceil_div(count(product.depth), 16), product.batch
    factors, finishing, sides, launches = {}, dict(product.finishing), [], []
    for name, lines in zip(product.factors, (product.rows, product.columns), strict=True):
        of_totals, size = f"a{places[name]}", count(product.batch) * count(lines)
        factors[name], finishing[of_totals] = scratch.take((size, words), i32), scratch.take((size,), i32)
        launches.append(_pack(name, product, lines, factors[name], finishing[of_totals], target))
        axes = _with_dense([*batch, *lines], **{name: words, of_totals: 1})
        batch = axes[: len(batch)]
        sides.append(axes[len(batch) :])
    along = Axis(words, dict.fromkeys(factors, 1))
    packed = Product(factors, finishing, product.formula, product.sums, batch, sides[0], sides[1], [along])
    return launches + in_tiles(packed, tilings.FULL_PRECISION, target, scratch)


VARIANTS = [Variant("byte_tiles", Contract, _refuse, _build, every_type=True)]
