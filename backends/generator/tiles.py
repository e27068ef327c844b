"""Products of many rows, in tiles that pass through shared memory. A row's bits may differ from the mat-vec's."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from crosstie.backends import Node, Refusal, View
from crosstie.backends.dtypes import bf16, f16, f32
from crosstie.backends.generator.builder import Builder, Launch, Scratch, Variant, ceil_div, power_of_two
from crosstie.backends.generator.dialects import Target
from crosstie.backends.generator.expressions import Rendered
from crosstie.backends.generator.matvec import element_at, epilogue, readable, refuse_operands
from crosstie.backends.generator.planes import Planes
from crosstie.backends.generator.products import PRODUCT, transposed
from crosstie.backends.ops import Linear, Matmul

_FEWEST_ROWS = 64
_TILE, _TENSOR_TILE, _TENSOR_DEPTH = 64, 128, 64


class Section(NamedTuple):
    """One result of a product on tensor cores."""

    weights: list[str]
    planes: Planes | None
    pitch: int
    epilogue: Rendered
    output: str
    output_at: str
    width: int
    columns: int
    first_block: int
    last_block: int


def _refuse_few(node: Node, target: Target, threads: int, shared_bytes: int) -> Refusal | None:
    if node.invariant:
        return Refusal("its rows must keep the bits that they would have alone")
    if node.outputs[0].shape[-2] < _FEWEST_ROWS:
        return Refusal(f"it has fewer than {_FEWEST_ROWS} rows")
    if target.software or target.threads < threads or target.shared_bytes < shared_bytes:
        return Refusal(f"it needs a GPU with groups of {threads} threads and {shared_bytes:,} shared bytes")
    return None


def _refuse_matmul(node: Node, target: Target) -> Refusal | None:
    narrow = Refusal("it has few columns") if node.outputs[0].shape[-1] < _TILE // 4 else None
    return _refuse_few(node, target, _TILE, 16 << 10) or narrow


def _refuse_linear(node: Node, target: Target) -> Refusal | None:
    assert isinstance(node.op, Linear)
    quantised = any(view.dtype.quantised for view in node.op.parts(node).weights)
    if quantised and target.integer_dot:
        return Refusal("the mat-vec's integer products are faster")
    return _refuse_few(node, target, _TILE, 16 << 10) or (refuse_operands(node, target) if quantised else None)


def _tiled(
    k: Builder,
    x: View,
    y: View,
    weights: Mapping[str, Planes | View],
    w_at: tuple[int, ...] = (),
    formula: Rendered = PRODUCT,
    eps: float | None = None,
) -> Launch:
    k.read("x", x)
    k.write("y", y)
    columns = _TILE // power_of_two(len(weights))
    groups = math.prod(y.shape[:-2]) * ceil_div(y.shape[-2], _TILE) * ceil_div(y.shape[-1], columns)
    batches = {"x_at": x.element_strides[:-2], "w_at": w_at, "y_at": y.element_strides[:-2]}
    return k.launch("tiles", groups, weights=weights, columns=columns, batches=batches, epilogue=formula, eps=eps)


def _matmul(node: Node, target: Target) -> list[Launch]:
    (a, b, y), k = node.views, Builder(target, _TILE)
    return [_tiled(k, a, y, {"w0": k.read("w0", transposed(b))}, b.element_strides[:-2])]


def _linear(node: Node, target: Target) -> list[Launch]:
    assert isinstance(node.op, Linear)
    parts = node.op.parts(node)
    views, launches = readable(target, parts.weights, Scratch())
    for result, y in zip(node.op.results, node.outputs, strict=True):
        k, weights = Builder(target, _TILE), dict[str, Planes | View]()
        for i in result.reads:
            if i < node.op.products:
                k.read(f"w{i}", views[i])
                dtype = parts.weights[i].dtype
                weights[f"w{i}"] = Planes(dtype, parts.x.shape[1]) if dtype.quantised else views[i]
            else:
                k.read(f"a{i - node.op.products}", parts.operands[i - node.op.products])
        if parts.norm is not None:
            k.read("norm", parts.norm)
        if y.size:
            launches.append(_tiled(k, parts.x, y, weights, (), epilogue(k, result, parts), node.op.eps))
    return launches


def _refuse_tensor(node: Node, target: Target) -> Refusal | None:
    assert isinstance(node.op, Linear)
    weights = node.op.parts(node).weights
    if not target.dialect.tensor_cores:
        return Refusal("it needs NVIDIA's tensor cores")
    if node.inputs[0].shape[1] % _TENSOR_DEPTH:
        return Refusal(f"its rows are not a multiple of {_TENSOR_DEPTH} long")
    if any(view.dtype is f32 or (view.dtype is bf16) != (weights[0].dtype is bf16) for view in weights):
        return Refusal("its weights do not all fit one 16-bit type")
    for result in node.op.results:
        if len({(weights[i].dtype, weights[i].strides) for i in result.reads if i < node.op.products}) != 1:
            return Refusal("the weights of one result are not alike")
    return _refuse_few(node, target, 2 * _TENSOR_TILE, 36 << 10) or refuse_operands(node, target)


def _tensor(node: Node, target: Target) -> list[Launch]:
    assert isinstance(node.op, Linear)
    parts, scratch = node.op.parts(node), Scratch()
    stage, k = Builder(target), Builder(target, 2 * _TENSOR_TILE)
    (rows, depth), kind = stage.read("x", parts.x).shape, bf16 if parts.weights[0].dtype is bf16 else f16
    views, launches = readable(target, parts.weights, scratch)
    if parts.norm is not None:
        stage.read("norm", parts.norm)
    stage.write("halves", k.read("halves", scratch.take((rows, depth), kind)))
    stage.write("factors", k.read("factors", scratch.take((rows,), f32)))
    launches.append(stage.launch("halves", rows, kind=kind, eps=node.op.eps))
    for name, arguments in (("w", views), ("a", parts.operands)):
        for i, view in enumerate(arguments):
            k.read(f"{name}{i}", view)
    sections: list[Section] = []
    for place, (result, y) in enumerate(zip(node.op.results, node.outputs, strict=True)):
        used = [i for i in result.reads if i < node.op.products]
        dtype, columns = parts.weights[used[0]].dtype, _TENSOR_TILE // power_of_two(len(used))
        first = sections[-1].last_block if sections else 0
        sections.append(
            Section(
                weights=[f"w{i}" for i in used],
                planes=Planes(dtype, depth) if dtype.quantised else None,
                pitch=views[used[0]].strides[0],
                epilogue=epilogue(k, result, parts),
                output=f"y{place}",
                output_at=element_at(k, k.write(f"y{place}", y)),
                width=y.shape[1],
                columns=columns,
                first_block=first,
                last_block=first + ceil_div(y.shape[1], columns),
            )
        )
    groups = sections[-1].last_block * ceil_div(rows, _TENSOR_TILE)
    return [*launches, k.launch("tensor_tiles", groups, sections=sections, depth=depth, kind=kind)]


VARIANTS = [
    Variant("tensor_tiles", Linear, _refuse_tensor, _tensor, planes=True),
    Variant("tiles", Linear, _refuse_linear, _linear, planes=True),
    Variant("tiles", Matmul, _refuse_matmul, _matmul),
]
