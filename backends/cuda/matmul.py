"""Products of many rows (see `kernels/matmul.cu`)."""

from collections.abc import Sequence

from crosstie.backends.cuda import tiles
from crosstie.backends.cuda.builder import MAX_GRID_Y, Builder, Chip, Launch, Setting, Variant, divide_up
from crosstie.backends.cuda.products import Product
from crosstie.core.capabilities import Refusal
from crosstie.core.graph import Node
from crosstie.core.ops import Linear

RUN = 2
_FEWEST_ROWS = 33
RESIDENT = 1


def _depth(product: Product) -> int:
    return max(product.most_products, 2)


def _stage_bytes(product: Product, tokens: int) -> int:
    return tokens * tiles.UNIT * 2 + 4 * _depth(product) * product.unit_bytes


def _refuse(node: Node, chip: Chip) -> Refusal | None:
    product = Product.of(node)
    if node.invariant or product.rows < _FEWEST_ROWS:
        return Refusal("it is for many rows, which need not keep their bits in other batches")
    if refusal := product.refusal():
        return refusal
    if (
        sum(product.blocks(_depth(product), 4)) > MAX_GRID_Y
        or 2 * _stage_bytes(product, 32) > chip.block_shared_bytes()
    ):
        return Refusal("its weights are too large for one launch")
    return None


def _build(node: Node, setting: Setting) -> Sequence[Launch]:
    product, chip, builder = Product.of(node), setting.chip, Builder(setting)
    depth = _depth(product)
    blocks = product.blocks(depth, 4)

    def cost(tokens: int) -> int:
        """Waves of blocks, each of which pays for decoding its weights as for 48 more rows."""
        return divide_up(sum(blocks) * divide_up(product.rows, tokens), chip.multiprocessors) * (tokens + 48)

    fitting = (
        n for n in (128, 64, 32) if 2 * _stage_bytes(product, n) <= chip.block_shared_bytes() and n * depth <= 256
    )
    tokens = min(fitting, key=cost)
    stage = _stage_bytes(product, tokens)
    stages = max(min(chip.block_shared_bytes(RESIDENT) // stage, 4), 2)
    before = product.read_halves(builder, RUN)
    product.describe(builder, blocks)
    builder.define(TOKENS=tokens, DEPTH=depth, STAGES=stages, RESIDENT=RESIDENT)
    return [*before, builder.launch("matmul", (divide_up(product.rows, tokens), sum(blocks)), 256, stages * stage)]


VARIANTS = (Variant("tiled_matmul", Linear, _refuse, _build),)
