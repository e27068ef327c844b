"""The rules of operators that read a shape, or move elements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx.operators.shapes import slices
from crosstie.plugins.onnx.padding.calls import Call, rule
from crosstie.plugins.onnx.padding.varying import (
    Length,
    Members,
    Shape,
    broadcast,
    fixed,
    joined,
    longest,
    of_member,
    on_a_device,
    on_the_host,
    only_if,
    same_for_all,
    shape_of,
    taken,
    true_part,
    typed_like,
    varies,
)
from crosstie.plugins.onnx.values import Value, ints

_ROWS_MOVED = 2**15
"""By one reshape, which needs a table of them for each member."""


@rule("Shape Size length")
def about_the_shape(call: Call, *inputs: Value, **attributes: Any) -> list[Value]:
    return list(map(on_the_host, call.rehearsed()))


def _varying_axes(call: Call, shape: Shape) -> list[tuple[Length, list[int]]]:
    """Each with the size of one of its entries. Arrays that agree in these have their padding in the same places."""
    return [
        (length, list(map(math.prod, call.members.shapes(shape[at + 1 :]))))
        for at, length in enumerate(shape)
        if varies(length)
    ]


def _in_rows(shape: Shape, width: int) -> Shape:
    """Counting rows of this width, which lie after its last axis that varies."""
    end = max(at for at, length in enumerate(shape) if varies(length)) + 1
    return (*shape[:end], math.prod(longest(shape[end:])) // width)


@rule("Reshape Flatten Squeeze Unsqueeze")
def reshape(call: Call, x: Value, *operands: Value, **attributes: Any) -> list[Value]:
    (shape,), members = call.rehearsed_shapes(), call.members
    before, after = _varying_axes(call, shape_of(x)), _varying_axes(call, shape)
    if before == after:
        return call.giving(shape)
    # The padding moves, as when a batch and its tokens become one axis. So each member takes its rows anew.
    only_if(0 not in shape, "it is empty")
    width = math.gcd(*(sizes[0] for _, sizes in (before[-1], after[-1])))
    only_if(math.prod(longest(shape)) <= width * _ROWS_MOVED, "it would move too many rows")
    source, target = _in_rows(shape_of(x), width), _in_rows(shape, width)
    rows = np.arange(math.prod(longest(source)), dtype=np.int32).reshape(longest(source))
    places = [true_part(rows, source, each).reshape(of_member(target, each)) for each in members.numbers]
    array = call.tensor(x)
    moved = ct.take(array.reshape(-1, width), members.chosen(places), 0).reshape(longest(shape))
    return [on_a_device(typed_like(moved, array), shape)]


@rule("Transpose")
def transpose(call: Call, x: Value, *, perm: list[int] | None = None) -> list[Value]:
    shape = shape_of(x)
    return call.giving(shape[::-1] if perm is None else tuple(shape[each] for each in perm))


def _asked(call: Call, lengths: Value) -> Shape:
    return joined(list(map(ints, call.members.known(lengths))))


@rule("Expand")
def expand(call: Call, x: Value, shape: Value) -> list[Value]:
    return call.giving(broadcast(shape_of(x), _asked(call, shape)))


@rule("ConstantOfShape")
def constant_of_shape(call: Call, shape: Value, **attributes: Any) -> list[Value]:
    return call.giving(_asked(call, shape))


def _tiled(length: Length, count: Length) -> Length:
    if isinstance(length, int) and isinstance(count, int):
        return length * count
    only_if(1 in (length, count), "it would repeat the padding")
    return count if length == 1 else length


@rule("Tile")
def tile(call: Call, x: Value, repeats: Value) -> list[Value]:
    return call.giving(tuple(map(_tiled, shape_of(x), _asked(call, repeats))))


@rule("Split")
def split(call: Call, x: Value, lengths: Value = None, *, axis: int = 0, **attributes: Any) -> list[Value]:
    fixed(shape_of(x)[axis])
    same_for_all(lengths)
    return call.giving(*call.rehearsed_shapes())


@rule("Slice")
def sliced(call: Call, x: Value, *bounds: Value, **attributes: Any) -> list[Value]:
    array, members, shapes = call.tensor(x), call.members, call.members.shapes(shape_of(x))
    keys = [slices(*each, **attributes) for each in zip(shapes, *map(members.known, bounds), strict=True)]
    places = [[range(n)[part] for n, part in zip(*each, strict=True)] for each in zip(shapes, keys, strict=True)]
    shape = joined([list(map(len, each)) for each in places])
    for axis, chosen in enumerate(zip(*places, strict=True)):
        # Where all members start alike, and end alike or at their ends, the longest's view serves them all.
        to_the_end = all(
            each.step == 1 and each.stop == whole[axis] for each, whole in zip(chosen, shapes, strict=True)
        )
        if len(set(chosen)) == 1 or (to_the_end and len({each.start for each in chosen}) == 1):
            array = typed_like(array[(*[slice(None)] * axis, keys[0][axis])], array)
        else:
            starts = members.number(each.start for each in chosen)
            steps = members.number(each.step if len(each) > 1 else 0 for each in chosen)
            array = taken(array, starts + steps * members.places(shape[axis]), axis)
    return [on_a_device(array, shape)]


def _past_the_padding(members: Members, parts: Sequence[Sequence[int]], total: Length) -> Tensor:
    """Where the true entries lie when padded parts are joined. Each part is given as its length for each member."""
    wanted = places = members.places(total)
    ends = np.cumsum(parts, axis=0)
    for lengths, end in zip(parts[:-1], ends, strict=False):
        padding = members.number(lengths[0] - each for each in lengths)
        places = ct.where(wanted < members.number(end), places, places + padding)
    return places


@rule("Concat")
def concat(call: Call, *parts: Value, axis: int) -> list[Value]:
    members, shapes = call.members, [list(each) for each in map(shape_of, parts) if 0 not in each]
    only_if(shapes, "all of its parts are empty")
    lengths = [members.lengths(each.pop(axis)) for each in shapes]
    only_if(all(each == shapes[0] for each in shapes), "its parts do not always agree")
    (whole,) = call.apply()
    (total,) = joined([[sum(each)] for each in zip(*lengths, strict=True)])
    if any(len(set(each)) > 1 for each in lengths[:-1]):
        whole = taken(whole, _past_the_padding(members, lengths, total), axis)
    shapes[0].insert(axis % whole.ndim, total)
    return [on_a_device(whole, tuple(shapes[0]))]


def _within(call: Call, indices: Value, length: Length) -> Value:
    """Checked against the true length, from whose end the negative ones count."""
    if isinstance(length, int):
        return indices
    if isinstance(indices, np.ndarray) and np.all((indices >= 0) & (indices < min(length))):
        return indices
    places, end = call.tensor(indices), call.members.number(length)
    call.run.check((places >= -end) & (places < end), "an index is out of range")
    return ct.where(places < 0, places + end, places)


@rule("Gather")
def gather(call: Call, x: Value, indices: Value, *, axis: int = 0) -> list[Value]:
    shape = shape_of(x)
    axis = range(len(shape))[axis]
    (found,) = call.apply(call.tensor(x), _within(call, call.members.array(indices), shape[axis]))
    return [on_a_device(found, (*shape[:axis], *shape_of(indices), *shape[axis + 1 :]))]


@rule("com.microsoft.GatherBlockQuantized")
def gather_blocks(call: Call, table: Value, indices: Value, *factors: Value, **attributes: Any) -> list[Value]:
    fixed(*(length for each in (table, *factors) for length in shape_of(each)))
    (rows,), leading = call.apply(), shape_of(indices)
    return [on_a_device(rows, (*leading, *rows.shape[len(leading) :]))]


@rule("GatherElements")
def gather_elements(call: Call, x: Value, indices: Value, *, axis: int = 0) -> list[Value]:
    source, shape = list(shape_of(x)), list(shape_of(indices))
    places = _within(call, call.tensor(indices), source.pop(axis))
    del shape[axis]
    only_if(shape == source, "it reads part of its source")
    return [on_a_device(call.apply(call.tensor(x), places)[0], shape_of(indices))]


@rule("GatherND")
def gather_nd(call: Call, x: Value, indices: Value, *, batch_dims: int = 0) -> list[Value]:
    source, (*shape, depth) = shape_of(x), shape_of(indices)
    only_if(not batch_dims and not varies(depth), "its indices have a batch, or vary in number")
    columns = [_within(call, *each) for each in zip(ct.unstack(call.tensor(indices), -1), source, strict=False)]
    (found,) = call.apply(call.tensor(x), ct.stack(columns, -1))
    return [on_a_device(found, (*shape, *source[len(columns) :]))]
