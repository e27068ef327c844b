"""Products of a few rows, and of chosen experts (see `kernels/matvec.cu`)."""

from collections.abc import Sequence

from crosstie.backends.cuda import tiles
from crosstie.backends.cuda.builder import (
    MAX_GRID_Y,
    Builder,
    Chip,
    Launch,
    Scratch,
    Setting,
    Stream,
    Variant,
    divide_up,
)
from crosstie.backends.cuda.products import Product
from crosstie.core.capabilities import Refusal
from crosstie.core.graph import Node, View
from crosstie.core.ops import ExpertLinear, Linear

RUN = 8
MAX_ROWS = 16
"""What a block takes at once."""
RING_BYTES = 76 << 10
"""The weights that a block keeps in flight."""
_MAX_FOLDED = 8
"""The 16-byte pieces of x that a thread can hold while its block finds their norm."""
_MAX_GROUPED_EXPERTS = 4096
WARPS = 16
TUNE = dict(COPY="start_streaming_copy", LATE=0, LEAD=2)


def _refuse(node: Node, chip: Chip) -> Refusal | None:
    product = Product.of(node)
    if _batches(product)[1] > MAX_GRID_Y:
        return Refusal("it has too many rows for one launch")
    return product.refusal()


def _batches(product: Product) -> tuple[int, int]:
    """The most rows that a block takes, and the blocks that all rows need. A block's rows have one expert."""
    if not product.ids:
        return MAX_ROWS, divide_up(product.rows, MAX_ROWS)
    if product.rows < max(2 * product.experts, MAX_ROWS) or product.experts > _MAX_GROUPED_EXPERTS:
        return 1, product.rows
    return MAX_ROWS, product.rows // MAX_ROWS + product.experts


def _group_rows(ids: View, experts: int, batches: Scratch, count: int, setting: Setting) -> Launch:
    builder, threads = Builder(setting), 512
    builder.define(THREADS=threads, ROWS=ids.size, INNER=ids.shape[1], EXPERTS=experts, BATCH=MAX_ROWS, BATCHES=count)
    builder.views(ids=ids)
    builder.pointer("batches", "int", batches)
    return builder.launch("group_rows", (1,), threads, 8 * experts + 4)


def _split(product: Product, chip: Chip, warps: int) -> tuple[int, int]:
    """A block's tiles, and the warps that share each. They set the order of sums, so they never depend on the rows."""
    options = range(product.most_products, warps + 1)
    slots = next((n for n in options if sum(product.blocks(n)) <= chip.multiprocessors), warps)
    if product.ids:
        slots = max(slots, warps // 4)
    return slots, min(warps // slots, product.units)


def _build(node: Node, setting: Setting) -> Sequence[Launch]:
    product, chip, builder = Product.of(node), setting.chip, Builder(setting)
    units, (batch, batches) = product.units, _batches(product)
    # Wide types need more registers than 16 warps can have while two blocks share a multiprocessor.
    most_warps = WARPS if product.unit_bytes < 4096 else 8
    slots, slices = _split(product, chip, most_warps)
    held, working, share = min(product.rows, batch), slots * slices, divide_up(units, most_warps)
    folded = product.x.storage not in setting.narrowed and held * share <= _MAX_FOLDED
    warps = max(working, divide_up(units, share)) if folded else working
    before = []
    if folded:
        product.read_floats(builder)
    else:
        before = product.read_halves(builder, RUN)
    blocks = product.blocks(slots)
    product.describe(builder, blocks)
    grouped = bool(product.ids) and batch > 1
    if product.ids and grouped:
        records = Scratch("batches", batches * (2 + batch) * 4)
        builder.pointer("batches", "const int", records)
        before.append(_group_rows(product.ids, product.experts, records, batches, setting))
    elif product.ids:
        builder.views(ids=product.ids)

    fixed = held * (working * tiles.TILE * 4 + folded * ((units * tiles.UNIT + 32) * 2 + units * 4))
    room, stage = chip.block_shared_bytes(2) - fixed, working * product.unit_bytes
    run = divide_up(units, slices)
    stages = run if run * stage <= min(room, RING_BYTES * 1.25) else max(min(room, RING_BYTES) // stage, 1)
    builder.define(BATCH=batch, FOLDED=folded, WARPS=warps, SLOTS=slots, SLICES=slices, STAGES=stages)
    builder.define(RESIDENT=2 if held <= 8 else 1, EXPERTS=product.experts, GROUPED=grouped, **TUNE)
    streams = [
        Stream(
            weight,
            tiles.count(weight.shape[0]) * slices,
            tiles.tile_bytes(weight.dtype, weight.shape[1]) // slices // 16 * 16,
            stages * tiles.unit_bytes(weight.dtype),
        )
        for weight in (() if product.ids else product.weights)
    ]
    grid = (sum(blocks), batches)
    return [*before, builder.launch("matvec", grid, 32 * warps, fixed + stages * stage, streams, not product.ids)]


VARIANTS = (Variant("tiled_matvec", (Linear, ExpertLinear), _refuse, _build),)
