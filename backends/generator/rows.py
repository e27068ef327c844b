"""Kernels that work along the last axis. How a row is shared out depends only on its width, never on the other rows."""

from typing import Any

import numpy as np

from crosstie.backends import Node, View, ceil_div
from crosstie.backends.dtypes import f32
from crosstie.backends.generator.builder import Builder, Launch, Scratch, generic
from crosstie.backends.generator.cuts import Cut, cut_rows
from crosstie.backends.generator.dialects import Target
from crosstie.backends.generator.folds import fold_of
from crosstie.backends.generator.reductions import sums_of_parts
from crosstie.backends.ops import CumSum, L2Norm, RmsNorm, Softmax


def _launch(k: Builder, template: str, cut: Cut, rows: dict[str, View], **context: Any) -> Launch:
    strides = {f"{name}_at": view.element_strides[: len(cut.leading)] for name, view in rows.items()}
    return k.launch(template, ceil_div(cut.items, cut.batch), cut=cut, strides=strides, **context)


def _cumsum(node: Node, target: Target) -> list[Launch]:
    (x, y), k, launches = node.views, Builder(target), []
    cut = cut_rows(x.shape, target)
    if cut.parts > 1:
        sums = k.read("sums", Scratch().take((*cut.leading, cut.parts), y.dtype))
        launches.append(sums_of_parts(target, cut, x, sums))
    return [
        *launches,
        _launch(k, "cumsum", cut, {"x": k.read("x", x), "y": k.write("y", y)}, how=fold_of("sum", y.dtype)),
    ]


def _softmax(node: Node, target: Target) -> list[Launch]:
    (x, y), k, launches = node.views, Builder(target), []
    cut = cut_rows(x.shape, target)
    if cut.parts > 1:
        first = Builder(target)
        found = first.write("found", k.read("found", Scratch().take((cut.items, 2), f32)))
        launches.append(_launch(first, "softmax", cut, {"x": first.read("x", x)}, found=found))
    return [*launches, _launch(k, "softmax", cut, {"x": k.read("x", x), "y": k.write("y", y)})]


def norm(node: Node, target: Target) -> list[Launch]:
    assert isinstance(node.op, RmsNorm | L2Norm)
    k = Builder(target)
    x, y = k.read("x", node.inputs[0]), k.write("y", node.outputs[0])
    if len(node.inputs) > 1:
        k.read("weight", node.inputs[1])
    divisor, eps_bits = x.shape[-1] if isinstance(node.op, RmsNorm) else 1, int(np.float32(node.op.eps).view(np.int32))
    return [
        _launch(
            k,
            "norm",
            cut_rows(x.shape, target, whole=x.shape[-1]),
            {"x": x, "y": y},
            divisor=divisor,
            eps_bits=eps_bits,
        )
    ]


VARIANTS = [
    generic(CumSum, _cumsum, every_type=True),
    generic(Softmax, _softmax),
    generic((RmsNorm, L2Norm), norm),
]
