"""Products and convolutions of 16-bit factors, on tensor cores (see `kernels/contract.cu`)."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from crosstie.backends import PLAIN, Node, Refusal, View
from crosstie.backends.cuda.builder import Builder, Chip, Launch, Scratch, Setting, Variant
from crosstie.backends.cuda.factors import CHUNK, LINE_BYTES, STEP, Axes, Factor, within_reach
from crosstie.backends.cuda.ops import Siblings
from crosstie.backends.dtypes import bf16, boolean, f16, f32, i32, u8
from crosstie.backends.expr import Expr
from crosstie.backends.generator import TYPES, ceil_div, converted, render
from crosstie.backends.ops import Contract, Matmul

_STORED = {f32: "float", f16: "u16", bf16: "u16", i32: "int", u8: "u8", boolean: "u8"}
_WIDENED = {f16: "half_to_float({})", bf16: "bfloat_low({})"}
_NARROWED = {f16: "float_to_half({})", bf16: "float_to_bfloat({})"}
_TILES = (64, 32), (64, 64), (128, 64), (64, 128), (128, 128), (128, 192), (128, 256)
_FEWEST_SUMS = 1 << 10
_MAX_STAGES = 6
_MAX_SPLITS = 32
_MAX_SHARE = 1 << 8
"""The steps of one running sum. Tensor cores round toward zero, which a longer sum would show."""
_MAX_PARTIAL_BYTES = 1 << 28


class _Problem(NamedTuple):
    """One sibling. The output's adjacent cells lie along the right factor's columns."""

    left: Factor
    right: Factor
    swapped: bool
    """Whether the left factor is the node's second."""
    formula: Expr
    operands: tuple[View, ...]
    out: View
    axes: tuple[Sequence[int], Sequence[int], Sequence[int]]
    """Those of the output that count batches, rows and columns."""

    @staticmethod
    def of(node: Node) -> "_Problem":
        (op, (a, b, operands)), (out,) = Contract.of(node), node.outputs
        cut = len(a.shape) - op.depth
        # Where one factor repeats, as a convolution's filters do, the batch is just more rows of the other.
        by_a = [axis for axis in range(op.batch) if not b.strides[axis]]
        by_b = [axis for axis in range(op.batch) if not a.strides[axis] and axis not in by_a]
        batch = [axis for axis in range(op.batch) if axis not in by_a + by_b]
        lead = min(a, b, key=lambda view: (view.storage.constant is not None, -view.size))
        depth = sorted(range(-op.depth, 0), key=lambda axis: -abs(lead.strides[axis]))
        sides = []
        for view, joined, first, last in ((a, by_a, op.batch, cut), (b, by_b, cut, len(out.shape))):
            own = sorted([*joined, *range(first, last)], key=lambda axis: -abs(out.strides[axis]))
            factor = Factor.of(
                view, batch, [axis if axis in joined else axis - first + op.batch for axis in own], depth
            )
            repacked = bool(view.storage.constant) and not factor.chunks and not isinstance(node.op, Matmul)
            sides.append((factor._replace(repacked=repacked), own))
        swapped = Axes.of(out, sides[0][1]).gap < Axes.of(out, sides[1][1]).gap
        (left, rows), (right, columns) = sides[::-1] if swapped else sides
        return _Problem(left, right, swapped, op.epilogue(a.dtype), operands, out, (batch, rows, columns))

    @property
    def steps(self) -> int:
        return ceil_div(self.left.depth.size, STEP)

    def in_runs(self, view: View, run: int) -> bool:
        batch, rows, columns = (Axes.of(view, axes) for axes in self.axes)
        starts = view.offset % (run * view.dtype.itemsize) == 0 and batch.steps_by(run) and rows.steps_by(run)
        return run == 1 or (starts and columns.in_runs(run))

    def spread(self, view: View, run: int) -> str:
        axes = ", ".join(str(Axes.of(view, each)) for each in self.axes)
        return f"Spread<{_STORED[view.dtype]}, {axes}, {+self.in_runs(view, run)}>"


class _Shape(NamedTuple):
    """Of a block."""

    height: int
    width: int
    splits: int

    def tiles(self, problem: _Problem) -> int:
        down, along = ceil_div(problem.left.own.size, self.height), ceil_div(problem.right.own.size, self.width)
        return problem.left.batch.size * down * along

    def share(self, problem: _Problem) -> int:
        return ceil_div(problem.steps, self.splits)

    def partial_bytes(self, problem: _Problem) -> int:
        return self.tiles(problem) * self.splits * self.height * self.width * 4 * (self.splits > 1)

    @property
    def stage_bytes(self) -> int:
        return (self.height + self.width) * LINE_BYTES

    @property
    def sum_bytes(self) -> int:
        return self.height * (self.width + 8) * 4

    def fits(self, chip: Chip, resident: int = 1) -> bool:
        return max(3 * self.stage_bytes, self.sum_bytes) <= chip.block_shared_bytes(resident)

    def resident(self, chip: Chip) -> int:
        """Two blocks share a multiprocessor if they can, so that one multiplies while the other finishes."""
        return 1 + self.fits(chip, 2)

    def stages(self, problem: _Problem, chip: Chip) -> int:
        return min(chip.block_shared_bytes(self.resident(chip)) // self.stage_bytes, _MAX_STAGES, self.share(problem))

    def cycles(self, problem: _Problem, siblings: int, chip: Chip) -> float:
        """A rough time, fitted to 100 timings on an H100. Reading L2 bounds a step more than multiplying does."""
        area, blocks = self.height * self.width, self.tiles(problem) * self.splits * siblings
        lines = self.height * (1 if problem.left.chunks else 4) + self.width * (1 if problem.right.chunks else 4)
        waves = ceil_div(blocks, chip.multiprocessors)
        overlapped = waves > 1 and self.resident(chip) > 1
        finishing = area * (0.3 + 0.01 * len(problem.formula.steps)) * (0.8 if overlapped else 1)
        joining = 3200 + self.splits * area / 17 if self.splits > 1 else 0
        # In a model the weights are not in L2, and a block with many steps keeps waiting for them.
        fetching = 100 * self.share(problem)
        return waves * (self.share(problem) * (2.4 * lines + area / 300) + finishing) + joining + fetching


def _shapes(problem: _Problem, siblings: int, chip: Chip) -> Iterator[_Shape]:
    fewest = ceil_div(problem.steps, _MAX_SHARE)
    for tile, splits in itertools.product(_TILES, range(fewest, max(fewest, min(_MAX_SPLITS, problem.steps)) + 1)):
        shape = _Shape(*tile, splits)
        none_idle = ceil_div(problem.steps, shape.share(problem)) == splits
        whole_lines = shape.width % STEP == 0 or not problem.right.across
        if (
            none_idle
            and whole_lines
            and shape.fits(chip)
            and siblings * shape.partial_bytes(problem) <= _MAX_PARTIAL_BYTES
        ):
            yield shape


def _siblings(node: Node) -> list[_Problem]:
    return [_Problem.of(each) for each in Siblings.of(node)]


def _refuse(node: Node, chip: Chip) -> Refusal | None:
    a, b = node.inputs[:2]
    if a.dtype not in (f16, bf16) or b.dtype is not a.dtype:
        return Refusal("tensor cores take two factors of one 16-bit float type")
    if node.invariant or not a.size or node.outputs[0].size < _FEWEST_SUMS:
        return Refusal("it is for many sums, which need not keep their bits in other batches")
    problem, *others = _siblings(node)
    if min(problem.left.own.size, problem.right.own.size) < CHUNK:
        return Refusal("it has few rows or few columns")
    if not within_reach(node.views) or not next(_shapes(problem, 1 + len(others), chip), None):
        return Refusal("it is too large for one launch")
    return None


def layout(node: Node, index: int) -> str:
    if isinstance(node.op, Siblings):
        return PLAIN
    problem = _Problem.of(node)
    factor = problem.left if index == problem.swapped else problem.right
    return factor.layout if index < 2 and factor.repacked else PLAIN


def _epilogue(builder: Builder, siblings: Sequence[_Problem]) -> None:
    """Define `operands_of` and `finish`, which work on a run of columns."""
    problem = siblings[0]
    run = next(n for n in (8, 4, 2, 1) if n * problem.out.dtype.itemsize <= 16 and problem.in_runs(problem.out, n))
    builder.define(RUN=run)
    builder.pointers("out", [each.out for each in siblings])
    builder.code(f'#include "runs.cuh"\nusing Out = {problem.spread(problem.out, run)};')
    members, loads, reads = [], [], {-1: "sums.of[i]"}
    for index in (each for each in problem.formula.reads if each >= 0):
        name, view = f"operand{index}", problem.operands[index]
        builder.pointers(name, [each.operands[index] for each in siblings])
        members.append(f"Run<{_STORED[view.dtype]}, RUN> {name};")
        loads.append(f"{problem.spread(view, run)}::load(a.{name}, place)")
        reads[index] = _WIDENED.get(view.dtype, f"({TYPES[view.dtype.compute]}){{}}").format(f"operands.{name}.of[i]")
    statements, value = render(problem.formula, reads)
    value = _NARROWED.get(problem.out.dtype, "{}").format(converted(value, problem.formula.dtype, problem.out.dtype))
    builder.code(f"struct Operands {{ {' '.join(members)} }};")
    builder.code(f"DEVICE Operands operands_of(const Arguments& a, Place place) {{ return {{{', '.join(loads)}}}; }}")
    builder.code("DEVICE void finish(const Arguments& a, Place place, Run<float, RUN> sums, Operands operands) {")
    builder.code("Out::Values results;")
    builder.code(f"UNROLL for (int i = 0; i < RUN; i++) {{\n{statements}\nresults.of[i] = {value};\n}}")
    builder.code("Out::store(a.out, place, results);\n}")


def _build(node: Node, setting: Setting) -> Sequence[Launch]:
    siblings, chip, builder = _siblings(node), setting.chip, Builder(setting)
    problem, count = siblings[0], len(siblings)
    shape = min(_shapes(problem, count, chip), key=lambda shape: shape.cycles(problem, count, chip))
    stages, tiles = shape.stages(problem, chip), shape.tiles(problem)
    builder.define(ROWS=problem.left.own.size, COLUMNS=problem.right.own.size, DEPTH=problem.left.depth.size)
    builder.define(HEIGHT=shape.height, WIDTH=shape.width, SPLITS=shape.splits, STAGES=stages, SIBLINGS=count)
    builder.define(RESIDENT=shape.resident(chip), BFLOAT=problem.left.view.dtype is bf16)
    _epilogue(builder, siblings)
    for name, factors in (("left", [each.left for each in siblings]), ("right", [each.right for each in siblings])):
        constant = all(each.view.storage.constant for each in factors)
        views = [View.dense(each.view.storage, (1,), u8) if each.repacked else each.view for each in factors]
        builder.pointers(name, views, early=constant)
        builder.define(**{f"{name.upper()}_CONSTANT": constant})
        builder.code(f"using {name.title()} = {factors[0]};")
    if shape.splits > 1:
        builder.pointer("partials", "float4", Scratch("partials", count * shape.partial_bytes(problem)))
        builder.pointer("arrivals", "u32", Scratch("arrivals", count * tiles * 4))
    shared_bytes = max(stages * shape.stage_bytes, shape.sum_bytes)
    return [builder.launch("contract", (tiles, shape.splits, count), 2 * shape.height, shared_bytes)]


VARIANT = Variant("tensor_contract", (Matmul, Contract, Siblings), _refuse, _build)
