"""Top-k of long rows, and the norm of short ones (see their files in `kernels/`)."""

import itertools
from collections.abc import Sequence

from crosstie.backends import Node, Refusal, View
from crosstie.backends.cuda.builder import Builder, Chip, Launch, Scratch, Setting, Variant
from crosstie.backends.cuda.ops import parts_of
from crosstie.backends.generator import ceil_div
from crosstie.backends.ops import RmsNorm, TopK

_THREADS, _MAX_SHARE, _MAX_K = 256, 16, 256
_SHORTEST_RANKED, _LONGEST_NORMED = 128, 512


def _as_rows(views: Sequence[View]) -> list[View]:
    """Those of the views that can have just two axes."""
    return [rows for view in views if (rows := view.reshaped((view.size // view.shape[-1], view.shape[-1])))]


def _refuse_top_k(node: Node, chip: Chip) -> Refusal | None:
    if node.outputs[0].shape[-1] > _MAX_K or node.inputs[0].shape[-1] < _SHORTEST_RANKED:
        return Refusal(f"it keeps up to {_MAX_K} of at least {_SHORTEST_RANKED} values")
    return None if len(_as_rows(node.views)) == 3 else Refusal("its rows are not evenly spaced")


def _top_k(node: Node, setting: Setting) -> Sequence[Launch]:
    x, values, indices = _as_rows(node.views)
    (rows, length), k = x.shape, values.shape[1]
    launches: list[Launch] = []
    entries = None
    for turn in itertools.count():
        share = min(ceil_div(length, _THREADS), _MAX_SHARE)
        parts = ceil_div(length, _THREADS * share)
        builder = Builder(setting)
        builder.define(THREADS=_THREADS, K=k, LENGTH=length, SHARE=share, PARTS=parts, FIRST=entries is None)
        builder.views(x=x, values=values, indices=indices)
        if entries:
            builder.pointer("entries", "const u64", entries)
        if parts > 1:
            entries, length = Scratch(f"entries {turn % 2}", rows * parts * k * 8), parts * k
            builder.pointer("kept", "u64", entries)
        launches.append(builder.launch("top_k", (rows * parts,), _THREADS, 8 * (_THREADS + k * share + 2)))
        if parts == 1:
            break
    return launches


def _refuse_norm(node: Node, chip: Chip) -> Refusal | None:
    x, *weight = parts_of(node).inputs
    if not weight or len(x.shape) > 4 or x.shape[-1] > _LONGEST_NORMED:
        return Refusal(f"it takes a weight, and rows of up to {_LONGEST_NORMED} on up to three axes")
    return None


def _with_four_axes(view: View) -> View:
    more = 4 - len(view.shape)
    return view._replace(shape=(1,) * more + view.shape, strides=(0,) * more + view.strides)


def _norm(node: Node, setting: Setting) -> Sequence[Launch]:
    op, (x, weight), result, operands = parts_of(node)
    assert isinstance(op, RmsNorm)
    x, builder, warps = _with_four_axes(x), Builder(setting), 4
    _, middle, inner, size = x.shape
    builder.define(WARPS=warps, ROWS=x.size // size, MIDDLE=middle, INNER=inner, SIZE=size, EPS=float(op.eps))
    builder.views(x=x)
    builder.views(weight=weight, early=True)
    builder.epilogue(result, [*map(_with_four_axes, operands)], _with_four_axes(node.outputs[0]))
    return [builder.launch("short_norm", (ceil_div(x.size // size, warps),), 32 * warps)]


VARIANTS = (
    Variant("bounded_top_k", TopK, _refuse_top_k, _top_k),
    Variant("short_norm", RmsNorm, _refuse_norm, _norm),
)
