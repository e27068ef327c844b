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
_MAX_FOLDED = 8
"""The 16-byte pieces of x that a thread can hold while its block finds their norm."""
_MAX_GROUPED_EXPERTS = 4096
WARPS = 16
TUNE = dict(STREAMING=1)
STEP_BYTES = 10 << 10
FLIGHT_BYTES = 36 << 10
LEAD_BYTES = 40 << 10
SPREAD_BYTES = 1 << 10
MAX_STAGES = 6
_BARRIER_BYTES = 8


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


def _split(product: Product, chip: Chip) -> tuple[int, int]:
    """A block's tiles, and the warps that share each. They set the order of sums, so they never depend on the rows."""
    # Wide types have more bytes for each instruction, so fewer warps keep up, and their stages would be too large.
    warps = WARPS if product.unit_bytes * WARPS * 6 <= chip.shared_bytes else WARPS // 2
    options = range(product.most_products, warps + 1)
    slots = next((n for n in options if sum(product.blocks(n)) <= chip.multiprocessors), warps)
    if product.ids:
        slots = max(slots, warps // 4)
    return slots, min(warps // slots, product.units)


def _build(node: Node, setting: Setting) -> Sequence[Launch]:
    product, chip, builder = Product.of(node), setting.chip, Builder(setting)
    units, (batch, batches) = product.units, _batches(product)
    slots, slices = _split(product, chip)
    held, working, share = min(product.rows, batch), slots * slices, divide_up(units, WARPS)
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

    weights = working * product.unit_bytes
    teams = divide_up(slots, divide_up(slots, divide_up(weights, STEP_BYTES)))
    inputs = held * ((units if folded else slices) * tiles.UNIT * 2 + 64)
    stage = weights + inputs * (not folded) + _BARRIER_BYTES * (2 * teams + 1)
    fixed = held * working * tiles.TILE * 4 + folded * (inputs + held * units * 4) + 8
    # Half of a multiprocessor, so that the next kernel can fill its ring meanwhile, unless that leaves too little.
    resident = (
        2
        if chip.overlaps_launches and held <= 8 and fixed + 2 * stage + SPREAD_BYTES <= chip.block_shared_bytes(2)
        else 1
    )
    stages = min(
        (chip.block_shared_bytes(resident) - SPREAD_BYTES - fixed) // stage, divide_up(units, slices), MAX_STAGES
    )
    window = min(max(round(FLIGHT_BYTES * teams / weights), 2), stages * teams)
    builder.define(BATCH=batch, FOLDED=folded, WARPS=warps, SLOTS=slots, SLICES=slices, TEAMS=teams, STAGES=stages)
    builder.define(WINDOW=window, RESIDENT=resident, EXPERTS=product.experts, GROUPED=grouped)
    builder.define(LEAD=LEAD_BYTES * teams // weights, **TUNE)
    threads = 32 * (warps + 2 - folded)
    launch = builder.launch("matvec", (sum(blocks), batches), threads, fixed + stages * stage)
    if batches == 1 and chip.multiprocessors // 2 < sum(blocks) <= chip.multiprocessors:
        launch = launch._replace(streamed_bytes=sum(weight.nbytes for weight in product.weights))
    return [*before, launch]


VARIANTS = (Variant("tiled_matvec", (Linear, ExpertLinear), _refuse, _build),)
