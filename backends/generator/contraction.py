"""`Matmul`, `Contract` and `Linear` in tiles, with no operand rounded (see `product.kernel`)."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from crosstie.backends import Node, Refusal, View, ceil_div, power_of_two
from crosstie.backends.dtypes import bf16, f16, f32
from crosstie.backends.expr import Expr
from crosstie.backends.generator import tilings
from crosstie.backends.generator.builder import NARROW_LIMIT, Builder, Launch, Scratch, Variant
from crosstie.backends.generator.dialects import FOLDER, Target
from crosstie.backends.generator.expressions import TYPES, Rendered, converted, render
from crosstie.backends.generator.glsl import Glsl
from crosstie.backends.generator.matrices import MatrixUnit
from crosstie.backends.generator.matvec import readable, refuse_operands
from crosstie.backends.generator.planes import UNIT, Planes
from crosstie.backends.generator.rows import norm
from crosstie.backends.generator.sheets import (
    Axis,
    Extent,
    Sheet,
    axes_of,
    count,
    in_whole_runs,
    merged,
    nearest,
    sheet,
)
from crosstie.backends.generator.tiles import refuse_few
from crosstie.backends.generator.tilings import Counts, Tiling
from crosstie.backends.ops import Contract, Linear, Matmul, RmsNorm

_NARROWEST, _WIDEST_AT_LEAST = 4, 32
_MOST_WEIGHTS = 8


class Product(NamedTuple):
    """x[batch, rows, depth] times each of some weights[batch, columns, depth], and a formula of their sums."""

    factors: Mapping[str, View]
    """That of the rows, then the weights. They are floats, or words of four signed bytes."""
    finishing: Mapping[str, View]
    """y, then the formula's operands."""
    formula: Expr
    sums: Mapping[int, str]
    """For each argument of the formula that is a sum, the name of its weights. Argument i is otherwise `a{i}`."""
    batch: Sequence[Axis]
    rows: Sequence[Axis]
    columns: Sequence[Axis]
    depth: Sequence[Axis]
    planes: Mapping[str, Planes] = {}

    @property
    def counts(self) -> Counts:
        return Counts(*map(count, (self.batch, self.rows, self.columns, self.depth)))


class Factor(NamedTuple):
    name: str
    first_line: int
    """Among those of all the factors in a tile."""
    along_depth: bool
    """Whether the rows of its sheet run along the depth."""
    sheet: Sheet | None
    planes: Planes | None


def _in_order(name: str, axes: Sequence[Axis]) -> list[Axis]:
    """With those last along which an argument's elements are nearest."""
    return sorted(axes, key=lambda axis: -nearest(name, [axis]))


def product_of(node: Node, formula: Expr | None = None) -> Product:
    """A `Matmul` or a `Contract`, with a as x and b as w. `formula` takes the place of its epilogue."""
    (op, (a, b, operands)), (y,) = Contract.of(node), node.outputs
    formula, kept = formula or op.epilogue(a.dtype), len(y.shape)
    finishing = {"y": y} | {f"a{i}": operands[i] for i in formula.reads if 0 <= i < len(operands)}
    views = {"x": op.over_output(a, 0, y.shape), "w": op.over_output(b, 1, y.shape)} | finishing
    batch, of_a, of_b = list[Axis](), list[Axis](), list[Axis]()
    for place in range(kept):
        for axis in axes_of(y.shape[place : place + 1], **{n: v.element_strides[place:] for n, v in views.items()}):
            if place >= op.batch:
                (of_a if place < len(a.shape) - op.depth else of_b).append(axis)
            else:
                # Where one factor is the same all along an axis, the other only has more lines.
                (of_a if not axis.stride("w") else of_b if not axis.stride("x") else batch).append(axis)
    steps = {name: view.element_strides[len(view.shape) - op.depth :] for name, view in (("x", a), ("w", b))}
    depth = axes_of(a.shape[len(a.shape) - op.depth :], **steps)
    depth = _in_order("x" if count(of_a) > count(of_b) else "w", depth)
    # Threads store adjacent columns, so the output decides which factor gives those.
    sides = [("x", a, of_a), ("w", b, of_b)]
    (left, x, rows), (right, w, columns) = sides[::-1] if nearest("y", of_a) < nearest("y", of_b) else sides
    sums, factors = {i: right for i in formula.reads if i < 0}, {left: x, right: w}
    return Product(factors, finishing, formula, sums, batch, _in_order(left, rows), _in_order("y", columns), depth)


def _along_depth(name: str, view: View, run: int, lines: Sequence[Axis], product: Product) -> bool:
    """Whether adjacent threads had better read a factor along its depth than across its lines."""
    if in_whole_runs(name, view, run, product.depth, [*product.batch, *lines]):
        return True
    lengths, strides = merged(name, product.depth)
    return lengths[-1] >= 8 and 0 < abs(strides[-1]) < nearest(name, lines[-1:])


def _in_words(product: Product, target: Target) -> bool:
    """Whether shared memory is declared as words, or else as vectors of four, which are only written whole.

    Compilers of C join reads of adjacent words, and schedule the loop better so. Those of GLSL do best with vectors.
    """
    return bool(product.planes) or not isinstance(target.dialect, Glsl)


def _factors(k: Builder, product: Product, tiling: Tiling, width: int) -> list[Factor]:
    depth, run, factors = Extent(product.depth, "depth", tiling.depth, often=True), 8 if tiling.unit else 4, []
    for place, (name, view) in enumerate(product.factors.items()):
        k.read(name, view)
        lines = Extent(product.columns, "columns", width) if place else Extent(product.rows, "rows", tiling.rows)
        first_line = tiling.rows + (place - 1) * width if place else 0
        if name in product.planes:
            factors.append(Factor(name, first_line, True, None, product.planes[name]))
            continue
        along_depth = _along_depth(name, view, run, lines.axes, product)
        extents = (lines, depth) if along_depth else (depth, lines)
        # To turn a tile on end and write whole vectors, a thread needs blocks of 4 by 4.
        together = 4 if along_depth and not (tiling.unit or _in_words(product, k.target)) else 1
        seen = sheet(k, name, view, run, product.batch, *extents)._replace(together=together)
        factors.append(Factor(name, first_line, along_depth, seen, None))
    return factors


def _finishing(k: Builder, product: Product, tiling: Tiling, width: int) -> dict[str, Any]:
    """What `product_parts.kernel` needs for the epilogue."""
    extents = Extent(product.rows, "rows", tiling.rows), Extent(product.columns, "columns", width)
    sheets = []
    for name, view in product.finishing.items():
        (k.write if name == "y" else k.read)(name, view)
        run = 4 if name == "y" and view.dtype in (f32, f16, bf16) else 1
        sheets.append(sheet(k, name, view, run, product.batch, *extents))
    reads = {i: f"GET(a{i}, a{i}_line + a{i}_places[e])" for i in product.formula.reads}
    statements, value = render(product.formula, reads | {i: f"{name}_sums[e]" for i, name in product.sums.items()})
    dtype = product.finishing["y"].dtype
    epilogue = Rendered(statements, converted(value, product.formula.dtype, dtype))
    return {"finishing": sheets, "epilogue": epilogue, "value_type": TYPES[dtype.compute]}


def in_tiles(product: Product, offered: Sequence[Tiling], target: Target, scratch: Scratch) -> list[Launch]:
    weights, counts = list(product.factors)[1:], product.counts
    # A tile has the same columns of each weight, side by side.
    beside = power_of_two(len(weights))
    side_by_side = counts._replace(columns=counts.columns * beside)
    offered = [each for each in offered if each.fits(target) and each.columns >= 4 * beside]
    offered = [each for each in offered if each.depth == UNIT or not product.planes]
    tiling, span = tilings.choose(offered, side_by_side, target)
    tiles, parts, width = tiling.tiles(side_by_side), ceil_div(counts.depth, span), tiling.columns // beside
    common: dict[str, Any] = {"t": tiling, "counts": counts, "width": width, "weights": weights}
    common["kind"] = next(iter(product.factors.values())).dtype

    k = Builder(target, tiling.threads)
    context = common | {"factors": _factors(k, product, tiling, width), "span": span, "unit": tiling.unit}
    context["in_words"] = _in_words(product, target)
    template, folder = ("matrix_tiles", tiling.unit.folder) if tiling.unit else ("tiles", FOLDER / "templates")
    if parts == 1:
        return [k.launch(template, tiles, folder, **context, **_finishing(k, product, tiling, width))]
    join = Builder(target, min(tiling.rows * width // 4, 128))
    k.write("partials", join.read("partials", scratch.take((parts, tiles, tiling.rows, tiling.columns), f32)))
    joining = tiles * tiling.rows * width // 4 // join.threads
    return [
        k.launch(template, tiles * parts, folder, **context),
        join.launch("product_join", joining, **common, **_finishing(join, product, tiling, width)),
    ]


def _offered(unit: MatrixUnit | None) -> Sequence[Tiling]:
    return [each.on(unit) for each in tilings.ON_MATRICES] if unit else tilings.FULL_PRECISION


def refuse_tiles(offered: Sequence[Tiling], node: Node, target: Target) -> Refusal | None:
    """For a `Matmul` or a `Contract`, whatever its types."""
    if node.invariant:
        return Refusal("its rows must keep the bits that they would have alone")
    if target.software or not any(each.fits(target) for each in offered):
        return Refusal("it needs a GPU with groups and shared memory large enough for a tile")
    batch, rows, columns, depth = product_of(node).counts
    if min(rows, columns) < _NARROWEST or max(rows, columns) < _WIDEST_AT_LEAST or not batch * depth:
        return Refusal("it would fill little of a tile")
    if max(rows, columns, depth, batch * ceil_div(rows, 16) * ceil_div(columns, 16)) >= NARROW_LIMIT:
        return Refusal("its lines and tiles cannot be counted in 32 bits")
    return None


def _refuse_contract(unit: MatrixUnit | None, node: Node, target: Target) -> Refusal | None:
    _, (a, b, _) = Contract.of(node)
    if a.dtype.compute is not f32:
        return Refusal("its tiles are for sums in f32")
    if unit and not (a.dtype is b.dtype and a.dtype in unit.dtypes):
        return Refusal(f"its matrices need both factors in {' or both in '.join(map(str, unit.dtypes))}")
    return refuse_tiles(_offered(unit), node, target)


def _contract(unit: MatrixUnit | None, node: Node, target: Target) -> list[Launch]:
    return in_tiles(product_of(node), _offered(unit), target, Scratch())


def _refuse_linear(node: Node, target: Target) -> Refusal | None:
    assert isinstance(node.op, Linear)
    parts = node.op.parts(node)
    quantised = any(view.dtype.quantised for view in parts.weights)
    if quantised and target.integer_dot:
        return Refusal("integer products are faster")
    if any(len(parts.weights_of(result)) > _MOST_WEIGHTS for result in node.op.results):
        return Refusal(f"it joins at most {_MOST_WEIGHTS} products")
    if not parts.x.size or max(length for view in node.views for length in view.shape) >= NARROW_LIMIT:
        return Refusal("it is empty, or its lines cannot be counted in 32 bits")
    smallest = tilings.FULL_PRECISION[-1]
    few = refuse_few(node, parts.x.shape[0], target, smallest.threads, smallest.shared_bytes)
    return few or (refuse_operands(node, target) if quantised else None)


def _linear(node: Node, target: Target) -> list[Launch]:
    assert isinstance(node.op, Linear)
    parts, scratch = node.op.parts(node), Scratch()
    (views, launches), x = readable(target, parts.weights, scratch), parts.x
    if parts.norm is not None:
        assert node.op.eps is not None
        x = scratch.take(x.shape, f32)
        launches += norm(Node(RmsNorm(node.op.eps), (parts.x, parts.norm), (x,)), target)
    for result, y in zip(node.op.results, node.outputs, strict=True):
        used = parts.weights_of(result)
        sums = {i: f"w{i}" for i in used}
        factors = {"x": x} | {sums[i]: views[i] for i in used}
        finishing = {"y": y} | {f"a{i}": view for i, view in parts.operands_of(result).items()}
        planes = {sums[i]: Planes(view.dtype, x.shape[1]) for i, view in used.items() if view.dtype.quantised}
        steps = {name: view.element_strides for name, view in (factors | finishing).items()}
        rows = Axis(y.shape[0], {name: steps[name][0] for name in ("x", *finishing)})
        columns = Axis(y.shape[1], {n: steps[n][0] for n in sums.values()} | {n: steps[n][1] for n in finishing})
        depth = Axis(x.shape[1], {name: steps[name][1] for name in factors})
        if y.size:
            product = Product(factors, finishing, result, sums, [], [rows], [columns], [depth], planes)
            launches += in_tiles(product, tilings.FULL_PRECISION, target, scratch)
    return launches


def on_matrices(unit: MatrixUnit) -> Variant:
    return Variant("matrix_tiles", (Matmul, Contract), partial(_refuse_contract, unit), partial(_contract, unit))


VARIANTS = [
    Variant("tiles", Linear, _refuse_linear, _linear, planes=True),
    Variant("tiles", (Matmul, Contract), partial(_refuse_contract, None), partial(_contract, None)),
]
