"""Products on any strides and any weight type, as the file holds it, with full-precision activations."""

from collections.abc import Mapping
from typing import Any

from crosstie.backends import Node, Shape, View
from crosstie.backends.dtypes import f32
from crosstie.backends.generator.builder import Builder, Launch, ceil_div, generic
from crosstie.backends.generator.dialects import Target
from crosstie.backends.generator.elementwise import decode
from crosstie.backends.generator.expressions import Rendered, render
from crosstie.backends.generator.folds import fold_of
from crosstie.backends.generator.rows import items_per_group
from crosstie.backends.ops import ExpertLinear, Linear, Matmul

PRODUCT = Rendered("", "w0_product")
_DEEP = 2**18
"""Past this depth, a whole group shares each output."""


def transposed(view: View) -> View:
    *shape, rows, columns = view.shape
    *strides, row_stride, column_stride = view.strides
    return view._replace(shape=(*shape, columns, rows), strides=(*strides, column_stride, row_stride))


def _dot(
    k: Builder,
    x: View,
    y: View,
    weights: Mapping[str, View],
    strides: Mapping[str, Shape],
    epilogue: Rendered = PRODUCT,
    eps: float | None = None,
) -> Launch:
    k.read("x", x)
    for name, view in weights.items():
        k.read(name, view)
    strides = {"x_at": (*x.element_strides[:-1], 0), "y_at": k.write("y", y).element_strides, **strides}
    depth, along = x.shape[-1], all(view.rows_contiguous for view in weights.values())
    shared = depth > 4096 or (depth >= 64 and along and not k.target.software)
    lanes = k.threads if depth > _DEEP else min(k.threads, 32) if shared else 1
    batch = items_per_group(k, lanes, depth)
    context: dict[str, Any] = {
        "weights": weights,
        "strides": strides,
        "epilogue": epilogue,
        "eps": eps,
        "decode": decode,
    }
    return k.launch("dot", ceil_div(y.size, batch), lanes=lanes, batch=batch, **context)


def _matmul(node: Node, target: Target) -> list[Launch]:
    a, b, y = node.views
    k, (*batch, _, column) = Builder(target), b.element_strides
    if y.dtype is f32:
        return [_dot(k, a, y, {"w0": transposed(b)}, {"w0_at": (*batch, 0, column)})]
    k.read("a", a)
    k.read("b", b)
    strides = {
        "a_at": (*a.element_strides[:-1], 0),
        "b_at": (*batch, 0, column),
        "y_at": k.write("y", y).element_strides,
    }
    lanes = min(k.threads, 32) if a.shape[-1] > 4096 else 1
    items, how = items_per_group(k, lanes, a.shape[-1]), fold_of("sum", y.dtype)
    return [k.launch("typed_dot", ceil_div(y.size, items), lanes=lanes, batch=items, strides=strides, how=how)]


def _linear(node: Node, target: Target) -> list[Launch]:
    assert isinstance(node.op, Linear)
    parts, launches = node.op.parts(node), []
    for result, y in zip(node.op.results, node.outputs, strict=True):
        k, weights, strides, reads = Builder(target), dict[str, View](), dict[str, Shape](), dict[int, str]()
        if parts.norm is not None:
            k.read("norm", parts.norm)
        for i in result.reads:
            if i < node.op.products:
                name = f"w{len(weights)}"
                weights[name], reads[i] = parts.weights[i], f"{name}_product"
                strides[f"{name}_at"] = (0, parts.weights[i].raw.element_strides[0])
            else:
                strides[f"a{i}_at"] = k.read(f"a{i}", parts.operands[i - node.op.products]).element_strides
                reads[i] = f"GET(a{i}, a{i}_at)"
        if y.size:
            launches.append(_dot(k, parts.x, y, weights, strides, render(result, reads), node.op.eps))
    return launches


def _expert_linear(node: Node, target: Target) -> list[Launch]:
    (x, weights, ids, y), k = node.views, Builder(target)
    strides = {"w0_at": (0, 0, weights.raw.element_strides[1]), "ids_at": (*k.read("ids", ids).element_strides, 0)}
    return [_dot(k, x, y, {"w0": weights}, strides)]


VARIANTS = [generic(Matmul, _matmul, every_type=True), generic(Linear, _linear), generic(ExpertLinear, _expert_linear)]
