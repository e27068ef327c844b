"""Steps for kernels/blocked.c."""

import functools
import hashlib
import struct
from collections.abc import Sequence

from crosstie.backends import PLAIN, Node, View, merge_axes
from crosstie.backends.cpu import tiles
from crosstie.backends.cpu.compiler import Symbol
from crosstie.backends.cpu.products import MAX_ROWS, Axes, Factor, Product, axes_of, can_be_tiled
from crosstie.backends.cpu.steps import Binding, Field, Step, Within
from crosstie.backends.cpu.variant import Variant
from crosstie.backends.dtypes import DType, bf16, f16, f32, i8, i32, u8
from crosstie.backends.expr import Expr, arg, total
from crosstie.backends.generator import TYPES, ceil_div, converted, element_name, render, round_up
from crosstie.backends.ops import Contract, Linear, Matmul

MAX_AXES, MAX_COLUMNS, MAX_DEPTH, MAX_OPERANDS = 6, 512, 256, 12
TILE_ROWS = 6
_BLOCK_BYTES = 1 << 16
_SUMS = 72 * 1024
"""How many are in hand at once. They share the second-level cache with a stretch of their rows."""
_IN_PLACE_ROWS = 64
"""With no more rows than this, a copy of the columns costs more than it saves."""
_CROWDING_STRIDE = 4096
"""Lines this far apart share a few sets of a cache, and so are worth copying for more rows."""
_FEWEST_LINEAR_ROWS = 16
_NATIVE, _TYPES = 3, {f32: 0, f16: 1, bf16: 2, u8: 4, i8: 5}
_AXES = struct.Struct(f"{1 + 2 * MAX_AXES}q")


@functools.lru_cache(4096)
def _packed(*groups: Axes) -> bytes:
    flat = ([number for axis in reversed(axes) for number in axis] for axes in groups)
    return b"".join(_AXES.pack(len(each) // 2, *each, *[0] * (2 * MAX_AXES - len(each))) for each in flat)


def _less_zeros(op: Contract, rows: Factor, columns: Factor, turned: bool) -> Expr:
    """The kernel makes rows unsigned and columns signed, and gives the sums of lines before those of cells."""
    moves = {rows.side: 128 if rows.dtype is i8 else 0, columns.side: -128 if columns.dtype is u8 else 0}
    formula = op.less_zeros((moves[0], moves[1]))
    return formula.substitute({-2: total(2, i32), -3: total(1, i32)}) if (columns if turned else rows).side else formula


@functools.lru_cache(1024)
def _epilogue(formula: Expr, sums: DType, operands: tuple[tuple[DType, int | None], ...], prelude: str) -> Symbol:
    """An `Epilogue` of the kernel. Each operand has a type, and a step if that is 0 or 1. The output comes last."""
    before, starts = [], []
    reads = {-1: "sums[line * pitch + i]", -2: "line_total", -3: "cell_totals[i]", -4: "I32(depth)"}
    for i, (dtype, step) in enumerate(operands):
        before.append(
            f"char *const data{i} = data[{i}];\nconst wide_t step{i} = {f'steps[{i}]' if step is None else step};"
        )
        starts.append(f"char *const x{i} = data{i} + offsets[{i * MAX_ROWS} + line];")
        reads[i] = f"LOAD_{element_name(dtype)}(x{i}, i * step{i})"
        if step == 0 and i in formula.reads:
            starts.append(f"const {TYPES[dtype.compute]} same{i} = LOAD_{element_name(dtype)}(x{i}, 0);")
            reads[i] = f"same{i}"
    if -2 in formula.reads:
        starts.append("const int line_total = line_totals[line];")
    (statements, value), last, dtype = render(formula, reads), len(operands) - 1, operands[-1][0]
    store = f"STORE_{element_name(dtype)}(x{last}, i * step{last}, {converted(value, formula.dtype, dtype)});"
    loops = ["for (wide_t line = 0; line < lines; line++) {", *starts, "VECTORS for (wide_t i = 0; i < cells; i++) {"]
    rest = "\n".join(
        [
            f"(const {TYPES[sums]} *sums, wide_t pitch, wide_t lines, wide_t cells, char *const *data,",
            "const wide_t *offsets, const wide_t *steps, const int *line_totals, const int *cell_totals,",
            "wide_t depth) {",
            *(*before, *loops, statements, store, "}}}"),
        ]
    )
    name = f"epilogue_{hashlib.sha256(rest.encode()).hexdigest()[:16]}"
    return Symbol(name, prelude, f"void {name}{rest}")


def _factor(view: View, factor: Factor, lanes: int) -> Within:
    code = _TYPES.get(view.dtype, _NATIVE)
    if view.storage.layout == PLAIN:
        return Within(
            view.storage, view.offset, struct.pack("q", code) + _packed(factor.batch, factor.own, factor.depth)
        )
    code = _NATIVE if view.dtype.itemsize == 1 else code
    return Within(view.storage, 0, struct.pack("q", code) + _packed(*tiles.tiled_axes(factor, lanes)))


def _band(shape: tuple[int, int, int], panels: int, threads: int) -> int:
    """Rows are cut into equal bands, and into more of them where the threads would have too few items."""
    batches, rows, _ = shape
    wanted = ceil_div(4 * threads, batches * panels) if threads > 1 else 1
    bands = max(ceil_div(rows, MAX_ROWS), min(wanted, ceil_div(rows, 4 * TILE_ROWS)))
    return min(round_up(ceil_div(rows, bands), 8 * TILE_ROWS if rows > 8 * MAX_ROWS else TILE_ROWS), MAX_ROWS)


def _contract(node: Node, binding: Binding) -> list[Step]:
    (op, (a, b, operands)), product, lanes = Contract.of(node), Product.of(node), binding.lanes
    tiled = [side for side, view in enumerate((a, b)) if view.storage.layout != PLAIN]
    side = tiled[0] if tiled else product.columns((False, False), lanes)
    rows, columns = product.factors[1 - side], product.factors[side]
    turned, sums, finishing = product.nearest in rows.places, a.dtype.compute, (*operands, *node.outputs)
    lines, cells = (columns.places, rows.places) if turned else (rows.places, columns.places)
    runs, steps = merge_axes(
        *(
            tuple(each[axis] for axis in cells)
            for each in (node.outputs[0].shape, *(v.element_strides for v in finishing))
        )
    )
    last_steps = [each[-1] if runs else 0 for each in steps]
    formula = op.epilogue(sums)
    if op.zeros:
        formula = formula.substitute({-1: _less_zeros(op, rows, columns, turned)})
    kinds = tuple(
        (view.dtype, step if step in (0, 1) else None) for view, step in zip(finishing, last_steps, strict=True)
    )
    arguments: list[Field] = [_factor((a, b)[each.side], each, lanes) for each in (rows, columns)]
    arguments.append(_epilogue(formula, sums, kinds, binding.prelude))
    for view, step in zip(finishing, last_steps, strict=True):
        axes = _packed(*(axes_of(view, places) for places in (product.batch, lines, cells)))
        arguments.append(Within(view.storage, view.offset, struct.pack("q", step) + axes))
    (batches, height, depth), width = rows.shape, columns.shape[1]
    panel = binding.tile_vectors * lanes * 4 // sums.itemsize
    panels = ceil_div(width, panel)
    band = _band(rows.shape, panels, binding.threads)
    together = min(_SUMS // band, MAX_COLUMNS) // panel
    in_place = bool(tiled) or height <= _IN_PLACE_ROWS or columns.depth[-1][1] % _CROWDING_STRIDE != 0
    parameters = [height, width, depth, band, together, in_place, bool(tiled), turned, runs[-1] if runs else 1]
    numbers = (panel + MAX_ROWS + 1) * MAX_DEPTH + (band + 16) * (together + 1) * panel
    kernel = Symbol("contract", f'#define SUM_IN_{"BYTES" if op.zeros else sums.name.upper()}\n#include "blocked.c"')
    items, cost = batches * ceil_div(height, band) * panels, batches * height * width * depth // 16
    scratch = _BLOCK_BYTES + numbers * sums.itemsize
    return [Step(kernel, arguments, [*parameters, len(finishing)], items, cost, scratch)]


def _fits(node: Node) -> bool:
    """Each group of axes is bounded by the rank, since merging only makes it smaller."""
    product = Product.of(node)
    groups = [product.batch, *(axes for each in product.factors for axes in (each.places, each.depth))]
    return node.inputs[0].size > 0 and len(node.views) - 2 <= MAX_OPERANDS and max(map(len, groups)) <= MAX_AXES


def is_thin(node: Node) -> bool:
    """Whether each value of the larger factor is used only once, so that tiles gain nothing over a reduction."""
    if node.invariant or not isinstance(node.op, Matmul | Contract):
        return False
    small, large = sorted(Product.of(node).factors, key=lambda factor: factor.shape[1])
    return small.shape[1] == 1 and not (node.inputs[large.side].whole_constant and large.shape[1] > 1)


def layout(node: Node, index: int, lanes: int) -> str:
    """Tiles for a constant that goes across the lanes."""
    if index > 1:
        return PLAIN
    (_, (a, b, _)), product = Contract.of(node), Product.of(node)
    repackable = tuple(
        view.storage.constant is not None
        and (isinstance(node.op, Contract) or node.inputs[factor.side].whole_constant)
        and can_be_tiled(view.dtype)
        and tiles.tiles_tightly(factor, view.storage.nbytes, lanes)
        for view, factor in zip((a, b), product.factors, strict=True)
    )
    if not repackable[index] or product.columns(repackable, lanes) != index:
        return PLAIN
    return tiles.layout_of((a, b)[index], product.factors[index], lanes)


def _products(node: Node) -> Sequence[Node]:
    """Each result of a `Linear` as a contraction."""
    assert isinstance(node.op, Linear)
    parts, nodes = node.op.parts(node), []
    for result, output in zip(node.op.results, node.outputs, strict=True):
        ((place, weight),), operands = parts.weights_of(result).items(), parts.operands_of(result)
        reads = {place: total()} | {old: arg(new, operands[old].dtype) for new, old in enumerate(operands)}
        op = Contract(0, 1, result.substitute(reads))
        nodes.append(Node(op, (parts.x, weight, *operands.values()), (output,)))
    return nodes


def _is_plain_linear(node: Node) -> bool:
    """Decoding and the other weight types stay with kernels/linear.c, which reads the same tiles."""
    assert isinstance(node.op, Linear)
    parts = node.op.parts(node)
    return (
        not node.invariant
        and parts.norm is None
        and parts.x.shape[0] >= _FEWEST_LINEAR_ROWS
        and all(view.dtype is f32 and view.size for view in parts.weights)
        and all(len(parts.weights_of(result)) == 1 for result in node.op.results)
        and all(map(_fits, _products(node)))
    )


def _linear(node: Node, binding: Binding) -> list[Step]:
    return [step for each in _products(node) for step in _contract(each, binding)]


VARIANTS = (
    Variant("blocked", (Matmul, Contract), _contract, _fits, every_type=True),
    Variant("blocked", Linear, _linear, _is_plain_linear),
)
