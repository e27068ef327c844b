"""Products of many rows, and of experts that have several each (see `kernels/matmul.cu`)."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from crosstie.backends import Node, Op, Refusal, Storage, View, ceil_div, round_up
from crosstie.backends.cuda import matvec, tiles
from crosstie.backends.cuda.builder import MAX_GRID_Y, Builder, Chip, Launch, Scratch, Setting, Variant
from crosstie.backends.cuda.products import PRODUCTS, Product

RUN = 2
_FEWEST_ROWS = 17
_FEWEST_FOR_AN_EXPERT = 1
_MAX_EXPERTS = 4096
_MAX_STAGES = 8
_MAX_PARTIAL_BYTES = 72 << 20
_BARRIER_BYTES = 16
_JOINING_WARPS = 4
_DECODING_CYCLES = 112
"""For a unit of one quantised tile, however few rows it meets."""
_LAUNCH_CYCLES = 3000
_NO_MEMORY = Storage(0)


class _Shape(NamedTuple):
    """Of a block."""

    slots: int
    tokens: int
    splits: int
    resident: int
    first: int = 0
    end: int | None = None
    """With `first`, the blocks of columns that its launch takes."""

    def blocks(self, product: Product) -> int:
        return (self.end or sum(product.blocks(self.slots))) - self.first

    def stage_bytes(self, product: Product) -> int:
        return self.tokens * tiles.UNIT * 2 + self.slots * product.unit_bytes

    def stages(self, product: Product, chip: Chip) -> int:
        room = chip.block_shared_bytes(self.resident) - 4 * self.tokens
        return min(room // (self.stage_bytes(product) + _BARRIER_BYTES), _MAX_STAGES)

    def shared_bytes(self, product: Product, chip: Chip) -> int:
        stages, sums = self.stages(product, chip), self.tokens * (self.slots * tiles.TILE + 4) * 4
        return max(stages * self.stage_bytes(product), sums) + stages * _BARRIER_BYTES + 4 * self.tokens

    def batches(self, product: Product) -> int:
        """The most sets of rows that there can be."""
        if product.ids:
            return min(product.rows // self.tokens + product.experts, product.rows)
        return ceil_div(product.rows, self.tokens)

    def partial_bytes(self, product: Product) -> int:
        tile_count = sum(product.blocks(self.slots)) * self.slots
        return tile_count * self.splits * round_up(product.rows, 8) * tiles.TILE * 4 if self.splits > 1 else 0

    def fits(self, product: Product, chip: Chip) -> bool:
        return (
            (self.batches(product) if product.ids else sum(product.blocks(self.slots))) <= MAX_GRID_Y
            and self.stages(product, chip) >= (3 if chip.capability == 90 else 2)
            and self.shared_bytes(product, chip) <= chip.block_shared_bytes(self.resident)
            and self.partial_bytes(product) <= _MAX_PARTIAL_BYTES
        )

    def cost(self, product: Product, chip: Chip) -> float:
        """In cycles, as fitted on an H100."""
        batches = ceil_div(product.rows, self.tokens)
        if product.ids:
            batches = product.experts * ceil_div(3 * product.rows // 2, self.tokens * product.experts)
        waves = ceil_div(self.blocks(product) * batches * self.splits, chip.multiprocessors)
        turn = self.slots * (self.tokens + 32) + self.stage_bytes(product) / 256
        if product.weights[0].dtype.quantised and not product.ids:
            turn = max(turn, self.slots * _DECODING_CYCLES)
        ends = 3000 + self.slots * self.tokens * 2 if self.resident == 1 else 0
        block = ceil_div(product.units, self.splits) * turn + ends
        return waves * block + (5000 + self.partial_bytes(product) / 2000 if self.splits > 1 else 0)


def _splits(node: Node, product: Product, chip: Chip) -> Sequence[int]:
    """A row keeps its bits if its units are shared out as the mat-vec shares them."""
    if node.invariant or product.ids:
        return [matvec.slices(product, chip)]
    return [splits for splits in (1, 2, 3, 4, 5, 8) if splits <= product.units]


def _candidates(node: Node, product: Product, chip: Chip) -> Iterator[_Shape]:
    for splits in _splits(node, product, chip):
        if chip.capability == 90:
            for slots, tokens in itertools.product((8, 16), range(16, 129, 16)):
                yield _Shape(slots, tokens, splits, 1)
                # Experts' blocks are short, so one should start or finish while another multiplies.
                if product.ids and slots * tokens <= 512:
                    yield _Shape(slots, tokens, splits, 2)
        else:
            yield from (_Shape(8, tokens, splits, 1) for tokens in (32, 64, 96, 128))


def _shape(node: Node, chip: Chip) -> _Shape | None:
    """Memory plays no part in the choice, so one search serves every layer, and the cache holds none."""
    inputs, outputs = (tuple(v._replace(storage=_NO_MEMORY) for v in views) for views in (node.inputs, node.outputs))
    return _cheapest_shape(node.op, inputs, outputs, node.invariant, chip)


@functools.lru_cache(1024)
def _cheapest_shape(
    op: Op, inputs: tuple[View, ...], outputs: tuple[View, ...], invariant: bool, chip: Chip
) -> _Shape | None:
    node = Node(op, inputs, outputs, invariant)
    product = Product.of(node)
    fitting = (shape for shape in _candidates(node, product, chip) if shape.fits(product, chip))
    return min(fitting, key=lambda shape: shape.cost(product, chip), default=None)


def _in_whole_waves(node: Node, product: Product, shape: _Shape, chip: Chip) -> Sequence[_Shape]:
    """Large blocks are the fastest, unless their last wave is half empty. Smaller ones may then take its columns."""
    if product.ids or len(product.results) > 1 or shape.splits > 1:
        return [shape]
    unsplit = [each for each in _candidates(node, product, chip) if each.splits == 1 and each.fits(product, chip)]
    large = max(unsplit, key=lambda each: (each.tokens == shape.tokens, each.slots))
    batches = large.batches(product)
    end = large.blocks(product) * batches // chip.multiprocessors * chip.multiprocessors // batches
    if not 0 < end < large.blocks(product) or large.slots % product.most_products:
        return [shape]
    large = large._replace(end=end)
    others = (each for each in unsplit if large.slots % each.slots == each.slots % product.most_products == 0)
    rests = (each._replace(first=end * large.slots // each.slots) for each in others)
    rest = min(rests, key=lambda each: each.cost(product, chip))
    together = large.cost(product, chip) + _LAUNCH_CYCLES + rest.cost(product, chip)
    return [large, rest] if together < shape.cost(product, chip) else [shape]


def _refuse(node: Node, chip: Chip) -> Refusal | None:
    product = Product.of(node)
    if product.rows < max(_FEWEST_ROWS, _FEWEST_FOR_AN_EXPERT * product.experts) or product.experts > _MAX_EXPERTS:
        return Refusal("it is for many rows of each weight")
    return product.refusal() or (None if _shape(node, chip) else Refusal("it is too large for a launch"))


def _group_rows(ids: View, experts: int, records: Scratch, size: int, count: int, setting: Setting) -> Launch:
    builder, threads = Builder(setting), 1024
    builder.define(THREADS=threads, ROWS=ids.size, INNER=ids.shape[1], EXPERTS=experts, BATCH=size, BATCHES=count)
    builder.views(ids=ids)
    builder.pointer("batches", "int", records)
    return builder.launch("group_rows", (1,), threads, 8 * experts + 4)


def grouped(nodes: Sequence[Node], chip: Chip) -> set[Node]:
    """The products of experts that would sort their rows just as the last one did."""
    found, last = set(), None
    for node in nodes:
        if node.kernel == VARIANTS[0].name and (product := Product.of(node)).ids and (shape := _shape(node, chip)):
            if last == (product.ids, product.experts, shape.tokens):
                found.add(node)
            last = product.ids, product.experts, shape.tokens
        if last and any(view.storage is last[0].storage for view in node.outputs):
            last = None
    return found


def _builder(product: Product, shape: _Shape, setting: Setting) -> Builder:
    """What `slots.cuh` needs."""
    builder = Builder(setting)
    product.describe(builder, product.blocks(shape.slots))
    builder.define(SLOTS=shape.slots, SPLITS=shape.splits)
    if shape.splits > 1:
        builder.pointer("partials", "float4", Scratch("partials", shape.partial_bytes(product)))
    return builder


def _launches(node: Node, product: Product, shape: _Shape, setting: Setting) -> list[Launch]:
    """Those that narrow x come first, and only before the first of the columns."""
    builder, chip = _builder(product, shape, setting), setting.chip
    blocks, batches = shape.blocks(product), shape.batches(product)
    narrowing = product.read_halves(builder, RUN)
    launches = [] if shape.first else narrowing
    if product.ids:
        records = Scratch("batches", batches * (2 + shape.tokens) * 4)
        builder.pointer("batches", "const int", records)
        builder.define(GROUPED_EARLIER=node in setting.grouped)
        if node not in setting.grouped:
            launches.append(_group_rows(product.ids, product.experts, records, shape.tokens, batches, setting))
    warpgroups = chip.capability == 90
    builder.define(WARPGROUPS=warpgroups, DEPTH=shape.slots // (8 if warpgroups else 4), FIRST_BLOCK=shape.first)
    builder.define(TOKENS=shape.tokens, STAGES=shape.stages(product, chip), RESIDENT=shape.resident)
    grid = (blocks, batches) if product.ids else (batches, blocks, shape.splits)
    launches.append(builder.launch("matmul", grid, 384, shape.shared_bytes(product, chip)))
    if shape.splits > 1:
        joining = _builder(product, shape, setting)
        joining.define(WARPS=_JOINING_WARPS)
        grid = (ceil_div(product.rows, 8), blocks, shape.slots // _JOINING_WARPS)
        launches.append(joining.launch("join_splits", grid, 32 * _JOINING_WARPS, chip.spreading_bytes(math.prod(grid))))
    return launches


def _build(node: Node, setting: Setting) -> Sequence[Launch]:
    product, shape = Product.of(node), _shape(node, setting.chip)
    assert shape
    shapes = _in_whole_waves(node, product, shape, setting.chip)
    return [launch for each in shapes for launch in _launches(node, product, each, setting)]


VARIANTS = (Variant("tiled_matmul", PRODUCTS, _refuse, _build),)
