"""Each primitive but `Matmul`, on the words and bytes of its operands."""

from collections.abc import Sequence

from crosstie.core.contract.capabilities import dtypes_in
from crosstie.core.graph import Node, Op, View, views
from crosstie.core.graph.dtypes import BASIC_TYPES, DType, f64, i32, u8
from crosstie.core.graph.expr import Expr, apply, arg, cast, const, where
from crosstie.core.graph.primitives import Copy, CumSum, Gather, Map, Reduce, Scatter
from crosstie.core.planning.emulation.formulas import Words, computes_f64, in_words, wrapped
from crosstie.core.planning.emulation.pairs import SIGN, below
from crosstie.core.tracing.trace import Trace


def computed(trace: Trace, op: Op, inputs: Sequence[View], dtype: DType = i32) -> View:
    """A new temporary that holds a `Map`, a `CumSum` or a `Reduce` of the inputs."""
    result = View.temporary(inputs[0].shape[:-1] if isinstance(op, Reduce) else inputs[0].shape, dtype)
    trace.add(op, inputs, [result])
    return result


def _parts(view: View) -> list[View]:
    """One view of a basic type for each word or byte of the elements."""
    if view.dtype in BASIC_TYPES:
        return [view]
    unit = i32 if view.dtype.bits >= 32 else u8
    return [view._replace(dtype=unit, offset=view.offset + at) for at in range(0, view.dtype.itemsize, unit.itemsize)]


def _with_axis_of_parts(view: View) -> View:
    first, *others = _parts(view)
    if not others:
        return first
    return first._replace(shape=(*view.shape, 1 + len(others)), strides=(*view.strides, first.dtype.itemsize))


def _loaded(view: View, operands: list[View]) -> Words:
    """The view's value, whose parts join `operands`."""
    words = tuple(arg(len(operands) + place, part.dtype) for place, part in enumerate(_parts(view)))
    operands += _parts(view)
    if view.dtype in BASIC_TYPES or view.dtype.bits >= 32:
        return words
    return (wrapped(words[0] | words[1] << 8 if len(words) == 2 else words[0], view.dtype),)


def _map(node: Node, formula: Expr, trace: Trace) -> bool:
    (target,) = node.outputs
    if formula.dtype is not target.dtype.compute:
        formula = cast(formula, target.dtype)
    if computes_f64(formula):
        return False
    operands: list[View] = []
    words = in_words(formula, {index: _loaded(node.inputs[index], operands) for index in formula.reads})
    if target.dtype.integer and target.dtype.bits == 16:
        words = (words[0], words[0] >> 8)
    for word, part in zip(words, _parts(target), strict=True):
        renumbered = {index: arg(place, operands[index].dtype) for place, index in enumerate(word.reads)}
        trace.add(Map(word.substitute(renumbered)), [operands[index] for index in word.reads], [part])
    return True


def _sum(op: Op, source: list[View], target: list[View], trace: Trace) -> None:
    """The running sum of the low words falls below the word that was just added exactly where that addition carried."""
    if len(source) == 2:
        running = computed(trace, CumSum(), source[:1])
        carried = arg(2, i32) + cast(below(arg(0, i32), arg(1, i32)), i32)
        source = [source[0], computed(trace, Map(carried), [running, *source])]
    for words, total in zip(source, target, strict=True):
        trace.add(op, [words], [total])


def _extreme(op: Reduce, source: list[View], target: list[View], signed: bool, trace: Trace) -> None:
    """The top word decides, and then the low one among its equals. Flipping the sign orders unsigned words as i32."""
    flipped = arg(0, i32) ^ SIGN
    top = arg(0, i32) if signed else flipped
    tops = computed(trace, Map(top), source[-1:])
    best = computed(trace, op, [tops])
    trace.add(Map(top), [best], target[-1:])
    if len(source) == 2:
        beside = views.broadcast(views.indexed(best, (..., None)), tops.shape)
        lows = where(apply("eq", arg(1, i32), arg(2, i32)), flipped, SIGN if op.kind == "max" else ~SIGN)
        candidates = computed(trace, Map(lows), [source[0], tops, beside])
        trace.add(Map(flipped), [computed(trace, op, [candidates])], target[:1])


def _along_rows(node: Node, trace: Trace) -> bool:
    (source,), (target,) = node.inputs, node.outputs
    if source.dtype is f64:
        return False
    if not source.size:
        trace.add(Map(const(0, target.dtype)), [], [target])
    elif source.dtype.bits < 32:
        trace.add(node.op, [computed(trace, Map(arg(0, i32)), [source])], [target])
    elif isinstance(node.op, Reduce) and node.op.kind != "sum":
        _extreme(node.op, _parts(source), _parts(target), source.dtype.kind == "int", trace)
    else:
        _sum(node.op, _parts(source), _parts(target), trace)
    return True


def in_basic_types(node: Node, trace: Trace) -> bool:
    """Record the node in basic types. False where it has no others, is no primitive, or computes in f64."""
    if dtypes_in(node) <= set(BASIC_TYPES):
        return False
    if isinstance(node.op, Map):
        return _map(node, node.op.expr, trace)
    if isinstance(node.op, Reduce | CumSum):
        return _along_rows(node, trace)
    if isinstance(node.op, Copy | Gather | Scatter) and node.inputs[0].dtype is node.outputs[0].dtype:
        trace.add(node.op, [*map(_with_axis_of_parts, node.inputs)], [*map(_with_axis_of_parts, node.outputs)])
        return True
    return False
