"""Products on any strides and any weight type, as the file holds it, with full-precision activations."""

from collections.abc import Mapping
from typing import Any

from crosstie.backends import Node, Shape, View, ceil_div, merge_axes
from crosstie.backends.dtypes import f32
from crosstie.backends.expr import arg
from crosstie.backends.generator.builder import Builder, Launch, generic
from crosstie.backends.generator.cuts import items_per_group
from crosstie.backends.generator.dialects import Target
from crosstie.backends.generator.elementwise import decode
from crosstie.backends.generator.expressions import Rendered, render
from crosstie.backends.generator.folded_rows import Output, Rows, repeated
from crosstie.backends.generator.reductions import reduced
from crosstie.backends.ops import Contract, ExpertLinear, Linear, Matmul

PRODUCT = Rendered("", "w0_product")
_SUMMED_AT_ONCE = 2**15
_DEEP = 2**18
"""Past this depth, a whole group shares each output."""


def transposed(view: View) -> View:
    *shape, rows, columns = view.shape
    *strides, row_stride, column_stride = view.strides
    return view._replace(shape=(*shape, columns, rows), strides=(*strides, column_stride, row_stride))


def _lanes(k: Builder, depth: int, along: bool) -> int:
    """The threads that share one output. `along` says that the weights' cells are adjacent along the depth."""
    shared = depth > 4096 or (depth >= 64 and along and not k.target.software)
    return k.threads if depth > _DEEP else min(k.threads, 32) if shared else 1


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
    lanes = _lanes(k, depth, along)
    batch = items_per_group(k, lanes, depth)
    context: dict[str, Any] = {
        "weights": weights,
        "strides": strides,
        "epilogue": epilogue,
        "eps": eps,
        "decode": decode,
    }
    return k.launch("dot", ceil_div(y.size, batch), lanes=lanes, batch=batch, **context)


def _contract(node: Node, target: Target) -> list[Launch]:
    """As a reduction of the products of a and b, each repeated along the other's own axes."""
    (op, (a, b, operands)), (y,) = Contract.of(node), node.outputs
    kept, depth = len(y.shape), a.shape[len(a.shape) - op.depth :]
    shape, factors, values = y.shape + depth, [], []
    for side, view in enumerate((a, b)):
        strides = op.over_output(view, side, y.shape).strides + view.strides[len(view.shape) - op.depth :]
        factors.append(view._replace(shape=shape, strides=strides))
        value = arg(len(operands) + side, view.dtype)
        values.append(value - op.zeros[side] if op.zeros else value)
    inputs = [*(repeated(view, kept, shape) for view in operands), *factors]
    output = Output(repeated(y, kept, shape), op.epilogue(a.dtype), True)
    along = merge_axes(depth, factors[1].element_strides[kept:])[1] == ((1,),)
    rows = Rows(shape, kept, inputs, ["sum"], [values[0] * values[1]], [output])
    return reduced(target, rows, not node.invariant, _SUMMED_AT_ONCE, _lanes(Builder(target), rows.flat[-1], along))


def _matmul(node: Node, target: Target) -> list[Launch]:
    a, b, y = node.views
    if y.dtype is not f32 or not target.dialect.grouped:
        return _contract(node, target)
    *batch, _, column = b.element_strides
    return [_dot(Builder(target), a, y, {"w0": transposed(b)}, {"w0_at": (*batch, 0, column)})]


def _linear(node: Node, target: Target) -> list[Launch]:
    assert isinstance(node.op, Linear)
    parts, launches = node.op.parts(node), []
    for result, y in zip(node.op.results, node.outputs, strict=True):
        k, weights, strides, reads = Builder(target), dict[str, View](), dict[str, Shape](), dict[int, str]()
        if parts.norm is not None:
            k.read("norm", parts.norm)
        for i, view in parts.weights_of(result).items():
            name = f"w{len(weights)}"
            weights[name], reads[i] = view, f"{name}_product"
            strides[f"{name}_at"] = (0, view.raw.element_strides[0])
        for i, view in parts.operands_of(result).items():
            strides[f"a{i}_at"], reads[i] = k.read(f"a{i}", view).element_strides, f"GET(a{i}, a{i}_at)"
        if y.size:
            launches.append(_dot(k, parts.x, y, weights, strides, render(result, reads), node.op.eps))
    return launches


def _expert_linear(node: Node, target: Target) -> list[Launch]:
    (x, weights, ids, y), k = node.views, Builder(target)
    strides = {"w0_at": (0, 0, weights.raw.element_strides[1]), "ids_at": (*k.read("ids", ids).element_strides, 0)}
    return [_dot(k, x, y, {"w0": weights}, strides)]


VARIANTS = [
    generic(Matmul, _matmul, every_type=True),
    generic(Contract, _contract, every_type=True),
    generic(Linear, _linear),
    generic(ExpertLinear, _expert_linear),
]
