"""Products of a few rows, and of chosen experts (see `kernels/matvec.cu`)."""

from collections.abc import Sequence
from typing import NamedTuple

from crosstie.backends import Node, Refusal
from crosstie.backends.cuda import tiles
from crosstie.backends.cuda.builder import MAX_GRID_Y, Builder, Chip, Launch, Setting, Variant
from crosstie.backends.cuda.products import PRODUCTS, Product
from crosstie.backends.generator import ceil_div

RUN = 8
_WARPS, _MAX_ROWS, _MAX_STAGES = 16, 16, 6
_MAX_FOLDED = 8
"""The 16-byte pieces of x that a thread can hold while its block finds their norm."""
_BARRIER_BYTES = _PADDING_BYTES = 8
_SHARED_GRAIN = 1 << 10

# A block's weights: what it asks for at once, what it keeps in flight, and what is left when the next kernel may start.
_STEP_BYTES, _FLIGHT_BYTES, _LEAD_BYTES = 20 << 10, 44 << 10, 56 << 10


class _Block(NamedTuple):
    slots: int
    slices: int
    held: int
    """Its rows."""
    folded: bool
    """Whether it narrows x itself."""


def _refuse(node: Node, chip: Chip) -> Refusal | None:
    product = Product.of(node)
    if _batches(product)[1] > MAX_GRID_Y:
        return Refusal("it has too many rows for one launch")
    return product.refusal()


def _batches(product: Product) -> tuple[int, int]:
    """The most rows that a block takes, and the blocks that all rows need. A block's rows have one expert."""
    return (1, product.rows) if product.ids else (_MAX_ROWS, ceil_div(product.rows, _MAX_ROWS))


def _split(product: Product, chip: Chip) -> tuple[int, int]:
    """A block's tiles, and the warps that share each. Those set the order of sums, so they never depend on the rows."""
    # Wide types have more bytes for each instruction, so fewer warps keep up, and their stages would be too large.
    warps = _WARPS if product.unit_bytes * _WARPS * _MAX_STAGES <= chip.shared_bytes else _WARPS // 2
    options, uses = range(product.most_products, warps + 1), product.rows if product.ids else 1
    slots = next((n for n in options if sum(product.blocks(n)) * uses <= chip.multiprocessors), warps)
    return slots, 1 if product.ids else min(warps // slots, product.units)


def slices(product: Product, chip: Chip) -> int:
    """Each sums every so-manyth unit from zero, and they are then added in order."""
    return _split(product, chip)[1]


def _ring(builder: Builder, product: Product, block: _Block, one_wave: bool) -> int:
    """Define the ring of weights, and give the shared memory that a block asks for."""
    (slots, slices, held, folded), chip = block, builder.setting.chip
    weights, rounds = slots * slices * product.unit_bytes, ceil_div(product.units, slices)
    teams = ceil_div(slots, ceil_div(slots, ceil_div(weights, _STEP_BYTES)))
    inputs = held * ((product.units if folded else slices) * tiles.UNIT * 2 + 64)
    stage = weights + inputs * (not folded) + _BARRIER_BYTES * (2 * teams + 1)
    fixed = held * slots * slices * tiles.TILE * 4 + folded * (inputs + held * product.units * 4) + _PADDING_BYTES

    # Half of a multiprocessor, so that a neighbouring kernel can overlap this one, unless that leaves too little.
    half = chip.block_shared_bytes(2)
    shares = chip.overlaps_launches and held <= 8 and fixed + 2 * stage <= half - _SHARED_GRAIN
    room = half - _SHARED_GRAIN if shares else chip.block_shared_bytes()
    stages = min((room - fixed) // stage, rounds, _MAX_STAGES)
    window = min(max(round(_FLIGHT_BYTES * teams / weights), 2), stages * teams)
    builder.define(TEAMS=teams, STAGES=stages, WINDOW=window, LEAD=_LEAD_BYTES * teams // weights, RESIDENT=1 + shares)

    # A kernel that starts early finds room here and there, and two of its blocks on one multiprocessor take half as
    # long again as the rest. Where that would cost more than the overlap saves, each takes just over half.
    apart = shares and one_wave and rounds > stages
    return half + _SHARED_GRAIN if apart else fixed + stages * stage


def _build(node: Node, setting: Setting) -> Sequence[Launch]:
    product, builder = Product.of(node), Builder(setting)
    (slots, slices), (batch, batches) = _split(product, setting.chip), _batches(product)
    held, share, blocks = min(product.rows, batch), ceil_div(product.units, _WARPS), product.blocks(slots)
    folded = product.x.storage not in setting.narrowed and held * share <= _MAX_FOLDED
    warps = max(slots * slices, ceil_div(product.units, share) * folded)

    before = []
    if folded:
        product.read_floats(builder)
    else:
        before = product.read_halves(builder, RUN)
    # Experts that each have an x of their own usually follow others with the same ids, which are then long known.
    early_ids = bool(product.ids) and product.x.strides[1] != 0
    if product.ids:
        builder.views(ids=product.ids, early=early_ids)
    product.describe(builder, blocks)
    builder.define(BATCH=batch, FOLDED=folded, EARLY_IDS=early_ids)
    builder.define(WARPS=warps, SLOTS=slots, SLICES=slices)
    one_wave = sum(blocks) * batches <= setting.chip.multiprocessors
    shared_bytes = _ring(builder, product, _Block(slots, slices, held, folded), one_wave)
    return [*before, builder.launch("matvec", (sum(blocks), batches), 32 * (warps + 2 - folded), shared_bytes)]


VARIANTS = (Variant("tiled_matvec", PRODUCTS, _refuse, _build),)
