"""Products of integer matrices, as exact products of f32 ones.

An integer is a sum of digits from -128 to 127, in base 256. A product of two digits has at most 14 bits, so a sum of
1,024 of them is exact in f32. The sums for each pair of digits are shifted and added in the integer type.
"""

from collections.abc import Iterator

from crosstie.core.graph import Node, View, views
from crosstie.core.graph.dtypes import f32, i32
from crosstie.core.graph.expr import arg, cast, const
from crosstie.core.graph.primitives import Map, Matmul, Reduce
from crosstie.core.planning.emulation.nodes import computed
from crosstie.core.tracing.trace import Trace

_EXACT_DEPTH = 1024
_HALVED_FROM = 2**20
"""A result of more bytes is made in two halves, so that the work in hand takes no more memory than the operands."""


def _digits(trace: Trace, x: View, place: int) -> View:
    """Adding 128 to every byte carries just as the digits borrow."""
    stored = x._replace(shape=tuple(n if stride else 1 for n, stride in zip(x.shape, x.strides, strict=True)))
    raised = arg(0, x.dtype) + int.from_bytes(b"\x80" * x.dtype.itemsize)
    digit = (cast(raised >> 8 * place, i32) & 255) - 128
    return views.broadcast(computed(trace, Map(cast(digit, f32)), [stored], f32), x.shape)


def _stacked(x: View, count: int, stride: int) -> View:
    return x._replace(shape=(count, *x.shape), strides=(stride, *x.strides))


def _slabs(a: View, b: View, result: View) -> Iterator[tuple[View, View]]:
    """The operands in runs of exact depth, along a new first axis. A slab's products take no more room than they do."""
    depth, start = a.shape[-1], 0
    while start < depth:
        run = min(depth - start, _EXACT_DEPTH)
        runs = min((depth - start) // run, max((a.size + b.size) // result.size, 1))
        first = slice(start, start + run)
        rows, columns = views.indexed(a, (..., first)), views.indexed(b, (..., first, slice(None)))
        yield _stacked(rows, runs, run * a.strides[-1]), _stacked(columns, runs, run * b.strides[-2])
        start += runs * run


def _product(trace: Trace, a: View, b: View, result: View) -> None:
    dtype, slabs = result.dtype, list(_slabs(a, b, result))
    places = dtype.itemsize
    # Each term is added from one of the two totals into the other, and the last lands in the result.
    totals = [result, View.temporary(result.shape, dtype)]
    left = len(slabs) * places * (places + 1) // 2
    earlier: list[View] = []
    for rows, columns in slabs:
        for i in range(places):
            row_digits = _digits(trace, rows, i)
            for j in range(places - i):
                sums = View.temporary((rows.shape[0], *result.shape), f32)
                trace.add(Matmul(), [row_digits, _digits(trace, columns, j)], [sums])
                whole = cast(cast(arg(0), i32), dtype)
                if sums.shape[0] > 1:
                    by_run = computed(trace, Map(whole), [views.permuted(sums, [*range(1, len(sums.shape)), 0])], dtype)
                    sums, whole = computed(trace, Reduce("sum"), [by_run], dtype), arg(0, dtype)
                else:
                    sums = views.indexed(sums, 0)
                term, left = whole << 8 * (i + j), left - 1
                trace.add(Map(term + arg(1, dtype) if earlier else term), [sums, *earlier], [totals[left % 2]])
                earlier = [totals[left % 2]]


def in_float_products(node: Node, trace: Trace) -> bool:
    """Record an integer `Matmul` in a few times the memory of its operands. False for any other node."""
    if not isinstance(node.op, Matmul) or not node.outputs[0].dtype.integer:
        return False
    a, b, result = node.views
    if not a.size:
        trace.add(Map(const(0, result.dtype)), [], [result])
        return True
    height = result.shape[-2]
    step = (height + 1) // 2 if result.nbytes > _HALVED_FROM else height
    for start in range(0, height, step):
        rows = (..., slice(start, start + step), slice(None))
        _product(trace, views.indexed(a, rows), b, views.indexed(result, rows))
    return True
