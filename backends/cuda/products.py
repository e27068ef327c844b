"""What the product kernels share: a node's weights and results, the code that names them, and its activations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from crosstie.backends import Node, Refusal, View
from crosstie.backends.cuda import tiles
from crosstie.backends.cuda.builder import Builder, Launch, Scratch, Setting, loaded
from crosstie.backends.cuda.ops import ExpertProducts
from crosstie.backends.expr import Expr
from crosstie.backends.generator import aligned, ceil_div, render
from crosstie.backends.ops import PRODUCT, ExpertLinear, Linear

PRODUCTS = (Linear, ExpertLinear, ExpertProducts)


class Result(NamedTuple):
    expr: Expr
    out: View
    products: tuple[int, ...]

    @property
    def columns(self) -> int:
        return self.out.shape[-1]


def _with_leading_axis(view: View) -> View:
    return view._replace(shape=(1, *view.shape), strides=(0, *view.strides))


def distinct_rows(x: View) -> View:
    """Experts are often all given the same row, which is then narrowed only once."""
    return x._replace(shape=(x.shape[0], 1, x.shape[2])) if len(x.shape) == 3 and not x.strides[1] else x


@dataclass(frozen=True)
class Product:
    """One of the `PRODUCTS`. `x` and each result have two axes of rows, which the kernels count through."""

    x: View
    weights: tuple[View, ...]
    results: tuple[Result, ...]
    operands: tuple[View, ...] = ()
    norm: View | None = None
    eps: float | None = None
    ids: View | None = None

    @staticmethod
    def of(node: Node) -> "Product":
        if not isinstance(node.op, Linear):
            op = node.op if isinstance(node.op, ExpertProducts) else ExpertProducts(1, PRODUCT)
            x, *others, ids = node.inputs
            result = Result(op.result, node.outputs[0], tuple(range(op.products)))
            return Product(x, tuple(others[: op.products]), (result,), tuple(others[op.products :]), ids=ids)
        x, norm, matrices, operands = node.op.parts(node)
        results = tuple(
            Result(expr, _with_leading_axis(out), tuple(i for i in expr.reads if i < len(matrices)))
            for expr, out in zip(node.op.results, node.outputs, strict=True)
        )
        operands = tuple(map(_with_leading_axis, operands))
        return Product(_with_leading_axis(x), matrices, results, operands, norm, node.op.eps)

    @property
    def rows(self) -> int:
        return self.x.shape[0] * self.x.shape[1]

    @property
    def experts(self) -> int:
        return self.weights[0].shape[0] if self.ids else 0

    @property
    def units(self) -> int:
        return tiles.units(self.x.shape[2])

    @cached_property
    def unit_bytes(self) -> int:
        """Of the widest weight type."""
        return max(tiles.unit_bytes(weight.dtype) for weight in self.weights)

    @cached_property
    def most_products(self) -> int:
        return max(len(result.products) for result in self.results)

    def refusal(self) -> Refusal | None:
        if not all(result.products for result in self.results):
            return Refusal("a result uses no weight")
        return next(filter(None, map(tiles.refuse_weight, self.weights)), None)

    def blocks(self, slots: int) -> list[int]:
        """For each result, its blocks, when each has so many places for tiles."""
        return [ceil_div(tiles.count(r.columns), slots // len(r.products)) for r in self.results]

    def describe(self, builder: Builder, blocks: Sequence[int]) -> None:
        """Define the functions through which a kernel finds its weights and finishes its results."""
        builder.define(ROWS=self.rows, INNER=self.x.shape[1], K=self.x.shape[2], EXPERTS=self.experts)
        builder.define(MOST_PRODUCTS=self.most_products, STAGE_BYTES=self.unit_bytes)
        # An exact quotient has a branch, so a thread's would run one by one. The products are far rougher than this.
        builder.code("#undef DIV\n#define DIV quotient")
        for index, weight in enumerate(self.weights):
            builder.pointer(f"weight{index}", "const char", weight, early=True)
        builder.views(early=False, **{f"operand{index}": view for index, view in enumerate(self.operands)})
        builder.views(early=False, **{f"out{index}": result.out for index, result in enumerate(self.results)})
        builder.operand_struct(self.operands)
        types = list(dict.fromkeys(weight.dtype for weight in self.weights))
        at, count = "(outer, inner, column)", len(self.weights)
        places, weights, known, fetches, finishes = [], [], [], [], []
        for index, (expr, out, products) in enumerate(self.results):
            chosen, first = f"result == {index}", sum(blocks[:index])
            found = f"Result{{{index}, {len(products)}, {out.shape[-1]}, block - {first}}}"
            places.append((f"block < {first + blocks[index]}", f"return {found};"))
            for place, product in enumerate(products):
                dtype = self.weights[product].dtype
                found = f"Weight{{a.weight{product}, {types.index(dtype)}, {tiles.unit_bytes(dtype)}}}"
                weights.append((f"{chosen} && product == {place}", f"return {found};"))
            shuffled = int(out.storage in builder.setting.narrowed)
            known.append((chosen, f"use(KnownResult<{index}, {len(products)}, {shuffled}>{{}});"))
            used = [read - count for read in expr.reads if read >= count]
            loads = (f"operands.o{i} = {loaded(self.operands[i], f'a.operand{i}{at}')};" for i in used)
            fetches.append((chosen, " ".join(loads)))
            names = {product: f"products[{place}]" for place, product in enumerate(products)}
            statements, value = render(expr, names | {count + i: f"operands.o{i}" for i in used})
            finishes.append((chosen, f"{statements}\na.out{index}{at} = {value};"))
        formats = [(f"format == {i}", f"use({tiles.struct_of(dtype)}{{}});") for i, dtype in enumerate(types)]
        element = "const Arguments& a, int result, int outer, int inner, int column"
        for head, body in (
            ("DEVICE Result result_of(int block)", _switch(places)),
            ("DEVICE Weight weight_of(const Arguments& a, int result, int product)", _switch(weights)),
            ("template <class Use> DEVICE void with_format(int format, Use use)", _switch(formats)),
            ("template <class Use> DEVICE void with_result(int result, Use use)", _switch(known)),
            (
                f"DEVICE Operands operands_of({element})",
                f"Operands operands = {{}};\n{_switch(fetches)}\nreturn operands;",
            ),
            (f"DEVICE void finish({element}, const float* products, const Operands& operands)", _switch(finishes)),
        ):
            builder.code(f"{head} {{\n{body}\n}}")

    def read_floats(self, builder: Builder) -> None:
        """Give a kernel what `activations.cuh` needs to narrow x."""
        builder.define(X_ALIGNED=aligned(self.x), NORMED=bool(self.norm))
        builder.views(x=self.x)
        if self.norm and self.eps is not None:
            builder.define(EPS=float(self.eps), NORM_ALIGNED=aligned(self.norm))
            builder.views(norm=self.norm, early=True)

    def read_halves(self, builder: Builder, run: int) -> list[Launch]:
        """Give a kernel x in its narrow form. The result is the launch that makes that, unless x's writer did."""
        distinct = replace(self, x=distinct_rows(self.x)) if self.ids else self
        builder.define(NORMED=False, USES=self.rows // distinct.rows)
        if self.x.storage in builder.setting.narrowed:
            builder.pointer("halves", "const Half", self.x)
            return []
        halves = Scratch("activations", distinct.rows * self.units * tiles.UNIT * 2)
        builder.pointer("halves", "const Half", halves)
        return [distinct._narrow(builder.setting, halves, run)]

    def _narrow(self, setting: Setting, halves: Scratch, run: int) -> Launch:
        builder, warps = Builder(setting), min(self.units, 16 if self.units > 64 else 8)
        builder.define(WARPS=warps, RUN=run, INNER=self.x.shape[1], K=self.x.shape[2])
        self.read_floats(builder)
        builder.pointer("halves", "Half", halves)
        return builder.launch("narrow", (self.rows,), 32 * warps, 4 * self.units)


def _switch(cases: Sequence[tuple[str, str]]) -> str:
    """The last case takes all that is left."""
    return "".join(f"if ({condition}) {{ {body} }}\nelse " for condition, body in cases[:-1]) + f"{{ {cases[-1][1]} }}"
