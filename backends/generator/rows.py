"""Kernels that work along the last axis. How a row is shared out depends only on its width, never on the other rows."""

import math
from typing import Any, NamedTuple

import numpy as np

from crosstie.backends import Node, Shape, View
from crosstie.backends.dtypes import f32
from crosstie.backends.generator.builder import Builder, Launch, Scratch, ceil_div, generic
from crosstie.backends.generator.dialects import Target
from crosstie.backends.generator.folds import fold_of
from crosstie.backends.ops import CumSum, L2Norm, Reduce, RmsNorm, Softmax

_WORK_PER_CALL = 1 << 14
_WHOLE_ROW = 8192
_SHORT_ROW = 32
"""Where barriers are dear, one thread takes a row up to this length by itself."""
_SPAN, _MOST_PARTS = 2048, 4096


def items_per_group(k: Builder, lanes: int, work: int) -> int:
    """For the macro `each_item`, given the steps that an item takes."""
    return k.threads // lanes if k.target.dialect.grouped else ceil_div(_WORK_PER_CALL, max(work, 1))


class Cut(NamedTuple):
    """Rows of `width` elements, each in `parts` of `span`. A part is an item, which `lanes` threads share."""

    leading: Shape
    width: int
    parts: int
    span: int
    lanes: int
    items: int
    batch: int


def _cut(shape: Shape, target: Target, split: bool = True) -> Cut:
    k, width = Builder(target), shape[-1]
    span = max(_SPAN, ceil_div(width, _MOST_PARTS)) if split and width > _WHOLE_ROW else max(width, 1)
    parts, lanes = max(ceil_div(width, span), 1), min(k.threads, 32) if span <= 256 else k.threads
    if target.software and span <= _SHORT_ROW:
        lanes = 1
    return Cut(shape[:-1], width, parts, span, lanes, math.prod(shape[:-1]) * parts, items_per_group(k, lanes, span))


def _launch(k: Builder, template: str, cut: Cut, rows: dict[str, View], **context: Any) -> Launch:
    strides = {f"{name}_at": view.element_strides[: len(cut.leading)] for name, view in rows.items()}
    return k.launch(template, ceil_div(cut.items, cut.batch), cut=cut, strides=strides, **context)


def _folded(target: Target, kind: str, cut: Cut, x: View, y: View) -> Launch:
    k = Builder(target)
    return _launch(k, "reduce", cut, {"x": k.read("x", x), "y": k.write("y", y)}, how=fold_of(kind, y.dtype))


def _reduce(node: Node, target: Target) -> list[Launch]:
    assert isinstance(node.op, Reduce)
    (x, y), kind = node.views, node.op.kind
    cut = _cut(x.shape, target)
    if cut.parts == 1:
        return [_folded(target, kind, cut, x, y)]
    partial = Scratch().take((*cut.leading, cut.parts), y.dtype)
    return [_folded(target, kind, cut, x, partial), _folded(target, kind, _cut(partial.shape, target), partial, y)]


def _cumsum(node: Node, target: Target) -> list[Launch]:
    (x, y), k, launches = node.views, Builder(target), []
    cut = _cut(x.shape, target)
    if cut.parts > 1:
        sums = k.read("sums", Scratch().take((*cut.leading, cut.parts), y.dtype))
        launches.append(_folded(target, "sum", cut, x, sums))
    return [
        *launches,
        _launch(k, "cumsum", cut, {"x": k.read("x", x), "y": k.write("y", y)}, how=fold_of("sum", y.dtype)),
    ]


def _softmax(node: Node, target: Target) -> list[Launch]:
    (x, y), k, launches = node.views, Builder(target), []
    cut = _cut(x.shape, target)
    if cut.parts > 1:
        first = Builder(target)
        found = first.write("found", k.read("found", Scratch().take((cut.items, 2), f32)))
        launches.append(_launch(first, "softmax", cut, {"x": first.read("x", x)}, found=found))
    return [*launches, _launch(k, "softmax", cut, {"x": k.read("x", x), "y": k.write("y", y)})]


def _norm(node: Node, target: Target) -> list[Launch]:
    assert isinstance(node.op, RmsNorm | L2Norm)
    k = Builder(target)
    x, y = k.read("x", node.inputs[0]), k.write("y", node.outputs[0])
    if node.inputs[1:]:
        k.read("weight", node.inputs[1])
    divisor, eps_bits = x.shape[-1] if isinstance(node.op, RmsNorm) else 1, int(np.float32(node.op.eps).view(np.int32))
    return [
        _launch(k, "norm", _cut(x.shape, target, split=False), {"x": x, "y": y}, divisor=divisor, eps_bits=eps_bits)
    ]


VARIANTS = [
    generic(Reduce, _reduce, every_type=True),
    generic(CumSum, _cumsum, every_type=True),
    generic(Softmax, _softmax),
    generic((RmsNorm, L2Norm), _norm),
]
