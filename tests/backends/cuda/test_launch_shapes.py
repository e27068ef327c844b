"""What the tuned kernels ask of a chip, for any shape. This needs no CUDA library."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import crosstie as ct
from crosstie.backends.cuda import attention, matmul, matvec, tiles
from crosstie.backends.cuda.builder import Chip, Setting
from crosstie.backends.cuda.ops import AttentionStep
from crosstie.core.graph import Node, View
from crosstie.core.graph.expr import arg
from crosstie.core.ops import CachedAttention, Linear

CHIPS = st.sampled_from([Chip(90, 132, 228 << 10), Chip(80, 108, 164 << 10), Chip(89, 24, 100 << 10)])
WEIGHTS = st.lists(st.tuples(st.sampled_from(tiles.TYPES), st.integers(1, 3000)), min_size=1, max_size=4)


def launches(variant, node, chip):
    assert variant.refuse(node, chip) is None
    built = variant.build(node, Setting(chip, ""))
    for launch in built:
        assert 0 < launch.threads <= 1024 and min(launch.grid) > 0 and max(launch.grid[1:]) < 2**16
        assert launch.shared_bytes <= chip.block_shared_bytes()
    return built


def defined(launch, *names):
    return [int(re.search(rf"#define {name} (\d+)", launch.source)[1]) for name in names]


def linear(rows, columns, weights, combined):
    sizes = [weights[0][1] if combined else size for _, size in weights]
    matrices = [ct.lazy_constant(None, (n, columns), dtype).view for n, (dtype, _) in zip(sizes, weights, strict=True)]
    products = [arg(index) for index in range(len(weights))]
    results = (sum(products[1:], products[0]),) if combined else tuple(products)
    outputs = tuple(View.temporary((rows, n), ct.f32) for n in sizes[: len(results)])
    return Node(Linear(None, len(weights), results), (View.temporary((rows, columns), ct.f32), *matrices), outputs)


@settings(max_examples=150)
@given(CHIPS, st.integers(2, 40), st.integers(1, 80), WEIGHTS, st.booleans())
def test_a_mat_vec_fits_and_sums_in_one_order(chip, rows, blocks, weights, combined):
    alone, among = (
        launches(*matvec.VARIANTS, linear(count, 256 * blocks, weights, combined), chip)[-1] for count in (1, rows)
    )
    assert defined(alone, "SLICES") == defined(among, "SLICES")
    slots, teams, stages, window = defined(among, "SLOTS", "TEAMS", "STAGES", "WINDOW")
    assert 0 < window <= stages * teams
    assert (teams - 1) * -(-slots // teams) < slots, "a team has no slot"


@given(CHIPS, st.integers(17, 256), st.integers(1, 80), WEIGHTS, st.booleans())
def test_a_wide_product_fits_and_can_sum_in_the_order_of_the_mat_vec(chip, rows, blocks, weights, combined):
    node = linear(rows, 256 * blocks, weights, combined)
    free, kept = (
        next(launch for launch in launches(*matmul.VARIANTS, each, chip) if launch.name == "matmul")
        for each in (node, replace(node, invariant=True))
    )
    warpgroups, stages = defined(free, "WARPGROUPS", "STAGES")
    assert stages >= 2 and (chip.capability == 90 or not warpgroups)
    assert defined(kept, "SPLITS") == defined(launches(*matvec.VARIANTS, node, chip)[-1], "SLICES")


def test_a_wide_product_leaves_no_wave_half_empty():
    node = linear(512, 4096, [(tiles.TYPES[2], 14336)] * 2, combined=True)
    _, large, rest = launches(*matmul.VARIANTS, node, Chip(90, 132, 228 << 10))
    assert large.grid[0] * large.grid[1] == 3 * 132 and rest.grid[0] * rest.grid[1] <= 132
    (large_slots, _), (slots, first) = (defined(each, "SLOTS", "FIRST_BLOCK") for each in (large, rest))
    assert first * slots == large.grid[1] * large_slots and (first + rest.grid[1]) * slots * tiles.TILE == 2 * 14336


@pytest.mark.parametrize("variant", attention.VARIANTS, ids=lambda variant: variant.name)
@given(CHIPS, st.integers(17, 40), st.sampled_from([16, 64, 80, 128, 144, 256]), st.integers(1, 9))
def test_attention_fits(variant, chip, tokens, size, group):
    def floats(*shape):
        return View.temporary(shape, ct.f32)

    q, new, cache = floats(1, tokens, 2 * group, size), floats(tokens, 2, size), (1, 4096, 2, size)
    slots, positions, cells = (View.temporary(shape, ct.i32) for shape in ((1,), (1, tokens), (tokens,)))
    caches = [View.temporary(cache, ct.f16) for _ in range(2)]
    inputs = (q, *caches, slots, positions, floats(4096, 8, 2), cells, cells, new, new)
    node = Node(AttentionStep(CachedAttention(1.0), False, None), inputs, (floats(*q.shape), *caches))
    if variant.name == "attend_warpgroups" and (chip.capability != 90 or size not in (64, 128)):
        assert variant.refuse(node, chip)
        return
    assert launches(variant, node, chip)[-1].name == variant.name
