"""Products of many rows (see `kernels/matmul.cu`)."""

from collections.abc import Sequence
from typing import NamedTuple

from crosstie.backends import Node, Refusal
from crosstie.backends.cuda import tiles
from crosstie.backends.cuda.builder import MAX_GRID_Y, Builder, Chip, Launch, Setting, Variant, divide_up
from crosstie.backends.cuda.products import Product
from crosstie.backends.ops import Linear

RUN = 2
_FEWEST_ROWS = 33
_MAX_STAGES = 5


class _Shape(NamedTuple):
    """Of a block."""

    warpgroups: bool
    depth: int
    tokens: int

    @property
    def columns(self) -> int:
        return 8 if self.warpgroups else 4

    def stage_bytes(self, product: Product) -> int:
        return self.tokens * tiles.UNIT * 2 + self.columns * self.depth * product.unit_bytes

    def fits(self, product: Product, chip: Chip) -> bool:
        blocks, fewest_stages = sum(product.blocks(self.depth, self.columns)), 3 if self.warpgroups else 2
        return blocks <= MAX_GRID_Y and fewest_stages * self.stage_bytes(product) <= chip.block_shared_bytes()

    def cost(self, product: Product, chip: Chip) -> float:
        """Waves of blocks, times a unit's work. Decoding a tile costs what 48 more rows would."""
        blocks = sum(product.blocks(self.depth, self.columns)) * divide_up(product.rows, self.tokens)
        work = self.columns * self.depth * (self.tokens + 48) * (1 if self.warpgroups else 1.5)
        return divide_up(blocks, chip.multiprocessors) * (work + self.stage_bytes(product) / 128)


def _shapes(product: Product, chip: Chip) -> list[_Shape]:
    depth = max(product.most_products, 2)
    shapes = [_Shape(False, depth, tokens) for tokens in (128, 64, 32) if tokens * depth <= 256]
    if chip.capability == 90:
        shapes += [_Shape(True, depth, tokens) for depth in range(product.most_products, 3) for tokens in (128, 64)]
    return [shape for shape in shapes if shape.fits(product, chip)]


def _refuse(node: Node, chip: Chip) -> Refusal | None:
    product = Product.of(node)
    if node.invariant or product.rows < _FEWEST_ROWS:
        return Refusal("it is for many rows, which need not keep their bits in other batches")
    return product.refusal() or (None if _shapes(product, chip) else Refusal("its weights are too large for a launch"))


def _build(node: Node, setting: Setting) -> Sequence[Launch]:
    product, chip, builder = Product.of(node), setting.chip, Builder(setting)
    shape = min(_shapes(product, chip), key=lambda shape: shape.cost(product, chip))
    blocks, stage = product.blocks(shape.depth, shape.columns), shape.stage_bytes(product)
    stages = min(chip.block_shared_bytes() // stage, _MAX_STAGES)
    before = product.read_halves(builder, RUN)
    product.describe(builder, blocks)
    builder.define(WARPGROUPS=shape.warpgroups, TOKENS=shape.tokens, DEPTH=shape.depth, STAGES=stages)
    grid = (divide_up(product.rows, shape.tokens), sum(blocks))
    return [*before, builder.launch("matmul", grid, 256, stages * stage)]


VARIANTS = (Variant("tiled_matmul", Linear, _refuse, _build),)
