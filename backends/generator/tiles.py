"""A `Linear` of many rows with rounded activations, in tiles. A row's bits may differ from the mat-vec's."""

from typing import NamedTuple

from crosstie.backends import Node, Refusal, ceil_div, power_of_two
from crosstie.backends.dtypes import bf16, f16, f32
from crosstie.backends.generator.builder import Builder, Launch, Scratch, Variant
from crosstie.backends.generator.dialects import Target
from crosstie.backends.generator.expressions import Rendered
from crosstie.backends.generator.matvec import element_at, epilogue, readable, refuse_operands, staged
from crosstie.backends.generator.planes import Planes
from crosstie.backends.ops import Linear

_FEWEST_ROWS = 64
_TILE, _TENSOR_TILE, _TENSOR_DEPTH = 64, 128, 64
_INTEGER_THREADS = 128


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


def refuse_few(node: Node, rows: int, target: Target, threads: int, shared_bytes: int) -> Refusal | None:
    if node.invariant:
        return Refusal("its rows must keep the bits that they would have alone")
    if rows < _FEWEST_ROWS:
        return Refusal(f"it has fewer than {_FEWEST_ROWS} rows")
    if target.software or target.threads < threads or target.shared_bytes < shared_bytes:
        return Refusal(f"it needs a GPU with groups of {threads} threads and {shared_bytes:,} shared bytes")
    return None


def _refuse_integer(node: Node, target: Target) -> Refusal | None:
    assert isinstance(node.op, Linear)
    parts = node.op.parts(node)
    if not target.integer_dot or not all(view.dtype.quantised for view in parts.weights):
        return Refusal("it needs quantised weights, and a dot product of bytes")
    if any(not 0 < len(parts.weights_of(result)) <= 2 for result in node.op.results):
        return Refusal("it joins at most two products")
    return refuse_few(node, parts.x.shape[0], target, _INTEGER_THREADS, 16 << 10) or refuse_operands(node, target)


def _integer(node: Node, target: Target) -> list[Launch]:
    assert isinstance(node.op, Linear)
    parts, scratch = node.op.parts(node), Scratch()
    views, launches = readable(target, parts.weights, scratch)
    staging, made = staged(target, parts, node.op.eps, scratch)
    launches.append(staging)
    for result, y in zip(node.op.results, node.outputs, strict=True):
        k, used = Builder(target, _INTEGER_THREADS), parts.weights_of(result)
        operands = {f"a{i - len(parts.weights)}": view for i, view in parts.operands_of(result).items()}
        for name, view in (made | {f"w{i}": views[i] for i in used} | operands).items():
            k.read(name, view)
        weights = {f"w{i}": Planes(view.dtype, view.shape[1]) for i, view in used.items()}
        columns, y_at, formula = _TILE // len(used), element_at(k, k.write("y", y)), epilogue(k, result, parts)
        groups = ceil_div(y.shape[0], _TILE) * ceil_div(y.shape[1], columns)
        launches.append(
            k.launch("integer_tiles", groups, weights=weights, columns=columns, y_at=y_at, epilogue=formula)
        )
    return launches


def _refuse_tensor(node: Node, target: Target) -> Refusal | None:
    assert isinstance(node.op, Linear)
    parts = node.op.parts(node)
    weights = parts.weights
    if not target.dialect.tensor_cores:
        return Refusal("it needs NVIDIA's tensor cores")
    if node.inputs[0].shape[1] % _TENSOR_DEPTH:
        return Refusal(f"its rows are not a multiple of {_TENSOR_DEPTH} long")
    if any(view.dtype is f32 or (view.dtype is bf16) != (weights[0].dtype is bf16) for view in weights):
        return Refusal("its weights do not all fit one 16-bit type")
    for result in node.op.results:
        if len({(view.dtype, view.strides) for view in parts.weights_of(result).values()}) != 1:
            return Refusal("the weights of one result are not alike")
    few = refuse_few(node, node.inputs[0].shape[0], target, 2 * _TENSOR_TILE, 36 << 10)
    return few or refuse_operands(node, target)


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
        used = list(parts.weights_of(result))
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
    Variant("integer_tiles", Linear, _refuse_integer, _integer, planes=True),
]
