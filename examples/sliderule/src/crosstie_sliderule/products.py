"""A product for drivers that run on the processor, in which a thread keeps a block of sums in vector registers."""

from pathlib import Path

from crosstie.backends import Node, Refusal, dtypes, ops
from crosstie.backends.generator import Builder, Launch, Target, Variant, ceil_div, render

ROWS, COLUMNS = 8, 16
DEEPEST = 4096


def refuse(node: Node, target: Target) -> Refusal | None:
    op, (a, b, _) = ops.Contract.of(node)
    if not target.software:
        return Refusal("a GPU has too few registers for it")
    if a.dtype is not dtypes.f32 or b.dtype is not dtypes.f32:
        return Refusal("its factors are f32")
    if op.depth != 1 or not len(a.shape) == len(b.shape) == op.batch + 2:
        return Refusal("it takes one axis each of rows, columns and depth")
    if b.shape[-2] % COLUMNS or b.element_strides[-2] != 1:
        return Refusal(f"it reads {COLUMNS} adjacent columns at a time")
    if a.shape[-1] > DEEPEST:
        return Refusal(f"a serial sum of over {DEEPEST} terms loses too much precision")
    return None


def build(node: Node, target: Target) -> list[Launch]:
    (op, (a, b, operands)), k = ops.Contract.of(node), Builder(target, threads=1)
    views = {"a": k.read("a", a), "b": k.read("b", b), "y": k.write("y", node.outputs[0])}
    views |= {f"x{i}": k.read(f"x{i}", view) for i, view in enumerate(operands)}
    # In the epilogue, argument i is operand i, and argument -1 is the sum.
    reads = {i: f"GET(x{i}, AT(x{i}))" for i in range(len(operands))} | {-1: "sums[r][c]"}
    *batch, rows, columns = views["y"].shape
    blocks = ceil_div(rows, ROWS), columns // COLUMNS
    context = {
        "views": views,
        "blocks": blocks,
        "starts": k.offsets("matrix", tuple(batch), **{f"{n}_at": v.element_strides[:-2] for n, v in views.items()}),
        "epilogue": render(op.epilogue(a.dtype), reads),
    }
    groups = views["y"].size // (rows * columns) * blocks[0] * blocks[1]
    return [k.launch("blocks", groups, Path(__file__).parent, ROWS=ROWS, COLUMNS=COLUMNS, **context)]


BLOCKS = Variant("blocks", (ops.Matmul, ops.Contract), refuse, build)
