"""One kernel for a `MapReduce`, and for the ops that are cases of it: reductions, layer norms and plain products."""

import functools
import itertools
import math
from typing import Any

from crosstie.backends import Node, View, ceil_div, power_of_two
from crosstie.backends.expr import COSTLY_FUNCTIONS, Expr, arg
from crosstie.backends.generator.builder import Builder, Launch, Scratch, generic
from crosstie.backends.generator.cuts import SHORT_ROW, WHOLE_ROW, Cut, cut_rows, items_per_group
from crosstie.backends.generator.dialects import Target
from crosstie.backends.generator.elementwise import each as each_element
from crosstie.backends.generator.elementwise import mapped
from crosstie.backends.generator.expressions import TYPES, Rendered, converted, render
from crosstie.backends.generator.folded_rows import Rows, in_stages, is_of_windows, plain, rows_of, split_fold
from crosstie.backends.generator.folds import fold_of
from crosstie.backends.generator.odometer import odometer
from crosstie.backends.ops import LayerNorm, MapReduce, Reduce

_BLOCK = 1024
"""The adjacent rows that C folds together."""
_WHOLE_ROW_ACROSS = 1024
_ENOUGH_ROWS = 2**14
"""To fill a GPU with a thread for each."""


def _launch(target: Target, rows: Rows, cut: Cut, across: bool = False, part_step: int = 0) -> Launch:
    k = Builder(target)
    views = rows.declared(k, cut.parts, part_step)
    folds = [fold_of(kind, term.dtype) for kind, term in zip(rows.kinds, rows.terms, strict=True)]
    reads = {i: f"GET(x{i}, x{i}_i)" for i in rows.used}
    reads |= {-1 - j: f"{f.to_value}(total{j})" for j, f in enumerate(folds)}
    saved = None if across or target.dialect.grouped else _worth_saving(rows)
    spare = len(rows.operands)

    def spelled(formula: Expr, place: int) -> Rendered:
        if saved is not None and place > saved:
            formula = formula.replace({rows.terms[saved]: arg(spare, rows.terms[saved].dtype)})
        return render(formula, reads | {spare: "saved[i]"}, parameter=k.number)

    stores: dict[bool, list[str]] = {True: [], False: []}
    for place, (view, formula, per_row) in enumerate(rows.outputs):
        statements, value = spelled(formula, 0 if per_row else len(folds))
        at = f"y{place}_i + part * {k.number(part_step)}" if per_row else f"y{place}_i"
        stores[per_row].append(
            f"{{\n{statements}\nSET(y{place}, {at}, {converted(value, formula.dtype, view.dtype)});\n}}"
        )
    steps = {name: view.element_strides for name, view in views.items()}
    leading, lines = rows.kept - across, None
    if len(rows.row) > 1:
        length = k.number(rows.row[-1])
        outer = {f"{name}_line": own[rows.kept : -1] for name, own in steps.items()}
        lines = length, odometer(k, "line", f"first / {length}", rows.row[:-1], **outer)
    context: dict[str, Any] = {
        "cut": cut,
        "strides": {f"{name}_at": own[:leading] for name, own in steps.items()},
        "steps": {name: (k.number if across else k.step)(own[-1]) for name, own in steps.items()},
        "lines": lines,
        "folds": [(how, spelled(term, j)) for j, (how, term) in enumerate(zip(folds, rows.terms, strict=True))],
        "saved": saved,
        "saved_array": None if saved is None else f"{TYPES[rows.terms[saved].dtype]} saved[{WHOLE_ROW}];",
        "per_row": "\n".join(stores[True]),
        "per_cell": "\n".join(stores[False]),
    }
    if not across:
        return k.launch("reduce", ceil_div(cut.items, cut.batch), **context)
    columns = rows.shape[leading]
    items = cut.items // columns * ceil_div(columns, _BLOCK)
    batch = items_per_group(k, 1, cut.span * min(columns, _BLOCK))
    sideways = {name: k.step(own[leading]) for name, own in steps.items()}
    context |= {"items": items, "batch": batch, "block": _BLOCK, "sideways": sideways}
    return k.launch("reduce_across", ceil_div(items, batch), **context)


def _worth_saving(rows: Rows) -> int | None:
    """The fold whose costly term a later pass needs again. C keeps that for the row."""
    later = [*rows.terms, *(each.formula for each in rows.outputs if not each.per_row)]
    for place, term in enumerate(rows.terms if len(rows.row) == 1 and rows.row[0] <= WHOLE_ROW else ()):
        if term.functions & COSTLY_FUNCTIONS and any(term in each.steps for each in later[place + 1 :]):
            return place
    return None


def _over_windows(target: Target, rows: Rows) -> Launch:
    """One fold, as a map in which every cell of the window is spelled out."""
    k, how, term = Builder(target), fold_of(rows.kinds[0], rows.terms[0].dtype), rows.terms[0]
    views = rows.declared(k, 1, 0)
    steps = {i: [k.step(step) for step in rows.operands[i].element_strides[rows.kept :]] for i in term.reads}
    body = [f"{how.word} total = {how.start};"]
    for tap in itertools.product(*map(range, rows.row)):
        places = {i: " + ".join(f"{n} * {step}" for n, step in zip(tap, own, strict=True)) for i, own in steps.items()}
        statements, value = render(term, {i: f"GET(x{i}, x{i}_at + {place})" for i, place in places.items()})
        body.append(f"{{\n{statements}\ntotal = {how.pair}({how.kind}, total, {how.to_bits}({value}));\n}}")
    reads = {i: f"GET(x{i}, x{i}_at)" for i in rows.used} | {-1: f"{how.to_value}(total)"}
    for place, (view, formula, _) in enumerate(rows.outputs):
        statements, value = render(formula, reads)
        body.append(f"{{\n{statements}\nSET(y{place}, y{place}_at, {converted(value, formula.dtype, view.dtype)});\n}}")
    strides = {f"{name}_at": view.element_strides[: rows.kept] for name, view in views.items()}
    return each_element(k, "\n".join(body), rows.shape[: rows.kept], True, **strides)


def _in_parts(target: Target, cut: Cut, across: bool, rows: Rows, scratch: Scratch) -> list[Launch]:
    """One fold, with results for each row."""
    if cut.parts == 1:
        return [_launch(target, rows, cut, across)]
    first, part_step, second = split_fold(rows, cut.parts, across, scratch)
    return [
        _launch(target, first, cut, across, part_step),
        _launch(target, second, cut_rows(second.shape, target), across),
    ]


def reduced(target: Target, rows: Rows, free: bool, whole: int = WHOLE_ROW, lanes: int | None = None) -> list[Launch]:
    """With `free`, how a row is shared out may depend on the other rows. At most `lanes` threads share one."""
    rows = rows.in_order(target)
    (*leading, width), across = rows.flat, free and rows.goes_across()
    one_pass = len(rows.terms) == 1 and all(each.per_row for each in rows.outputs)
    apart = False
    if target.dialect.grouped:
        if lanes is None and free and (width <= SHORT_ROW or (across and math.prod(leading) >= _ENOUGH_ROWS)):
            lanes = 1
        # Lanes that share a strided row would also write it, where a map writes adjacent cells.
        apart, across = across and lanes != 1 and not one_pass, False
        if len(rows.row) > 1:
            lanes = min(lanes or target.threads, power_of_two(rows.row[-1]))
    elif across and one_pass and is_of_windows(rows):
        return [_over_windows(target, rows)]
    elif across and one_pass and math.prod(leading) < _ENOUGH_ROWS:
        whole = _WHOLE_ROW_ACROSS  # Few rows make few blocks, and parts give the threads more to share.
    cut = cut_rows(rows.flat, target, whole, lanes)
    if not apart and cut.parts == 1:
        return [_launch(target, rows, cut, across)]
    return in_stages(
        rows, Scratch(), functools.partial(_in_parts, target, cut, across), functools.partial(mapped, target)
    )


def sums_of_parts(target: Target, cut: Cut, x: View, sums: View) -> Launch:
    """The sum of each part of each row of x, into sums[..., parts]."""
    firsts = sums._replace(shape=sums.shape[:-1], strides=sums.strides[:-1])
    return _launch(target, plain("sum", x, firsts), cut, part_step=1)


def _reduction(node: Node, target: Target) -> list[Launch]:
    held_to_order = node.invariant or (target.dialect.grouped and isinstance(node.op, Reduce))
    return reduced(target, rows_of(node), not held_to_order)


VARIANTS = [generic((Reduce, MapReduce), _reduction, every_type=True), generic(LayerNorm, _reduction)]
