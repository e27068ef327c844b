"""Sums of long rows. OpenVINO adds one term after another, and so loses the digits of the later ones."""

from crosstie.backends.openvino.library import Value, integers, op, reshape, shape_of, zeros

_BLOCK = 256
LONGEST_ROW = 1024
_DEEPEST_PRODUCT = 2**14


def _in_blocks(x: Value, block: int, axis: int = -1) -> Value:
    """An axis as two, of which the second has `block` elements. Zeros fill the last block."""
    shape = shape_of(x)
    axis %= len(shape)
    before, after = shape[:axis], shape[axis + 1 :]
    if spare := -shape[axis] % block:
        x = op.concat([x, zeros((*before, spare, *after), x.get_element_type())], axis)
    return reshape(x, (*before, (shape[axis] + spare) // block, block, *after))


def total(x: Value) -> Value:
    """The sum of each row of floats, as a row of one."""
    leading = shape_of(x)[:-1]
    while shape_of(x)[-1] > LONGEST_ROW:
        # Two reductions in a row would be joined into one, but not with a reshape between them.
        x = op.reduce_sum(_in_blocks(x, _BLOCK), integers([-1]), True)
        x = reshape(x, (*leading, shape_of(x)[-2]))
    return op.reduce_sum(x, integers([-1]), True)


def running(x: Value) -> Value:
    """The running sums of each row of a matrix of floats."""
    rows, length = shape_of(x)
    if length <= LONGEST_ROW:
        return op.cum_sum(x, integers(1))
    within = op.cum_sum(_in_blocks(x, _BLOCK), integers(2))
    ends = running(op.gather(within, integers(_BLOCK - 1), integers(2)))
    starts = op.concat([zeros((rows, 1), x.get_element_type()), _first(ends, shape_of(ends)[1] - 1)], 1)
    return _first(reshape(op.add(within, reshape(starts, (rows, -1, 1))), (rows, -1)), length)


def _first(x: Value, columns: int) -> Value:
    return op.slice(x, integers([0]), integers([columns]), integers([1]), integers([1]))


def product(a: Value, b: Value, a_flipped: bool, b_flipped: bool) -> Value:
    """As `op.matmul`. A long depth is cut into blocks, which are multiplied as a batch."""
    if shape_of(a)[-2 if a_flipped else -1] <= _DEEPEST_PRODUCT:
        return op.matmul(a, b, a_flipped, b_flipped)

    def batched(x: Value, depth_is_last: bool) -> Value:
        blocks = _in_blocks(x, LONGEST_ROW, -1 if depth_is_last else -2)
        return _moved(blocks, -2, -3) if depth_is_last else blocks

    parts = op.matmul(batched(a, not a_flipped), batched(b, b_flipped), a_flipped, b_flipped)
    sums = total(_moved(parts, -3, -1))
    return reshape(sums, shape_of(sums)[:-1])


def _moved(x: Value, axis: int, place: int) -> Value:
    """Both count from the end."""
    order = list(range(len(shape_of(x))))
    moving = order.pop(axis)
    order.insert(len(order) + 1 + place, moving)
    return op.transpose(x, integers(order))
