"""Where a token's keys and values go in the pool."""

import numpy as np
import pytest

import crosstie as ct
from crosstie.plugins.architectures.paged import Paged


@pytest.mark.parametrize("tokens", [9, 5000])
@pytest.mark.parametrize("seed", range(6))
def test_a_position_lies_in_its_page_and_padding_in_none(seed, tokens):
    rng = np.random.default_rng(seed)
    slot_count, page_count, page = rng.integers(1, 5, 3).tolist()
    table = rng.permutation(slot_count * page_count).reshape(slot_count, page_count).astype(np.int32)
    table[0, -1] = -1
    slots, span = rng.permutation(slot_count).astype(np.int32), int(rng.integers(page_count * page)) + 1
    positions = rng.integers(-1, span, (slot_count, tokens), np.int32)
    cache = Paged(ct.zeros((table.size, page, 1, 8), ct.f16), ct.asarray(table))
    found = ct.jit(lambda *where: cache.rows(*where, span), batch_invariant=bool(seed % 2))(slots, positions)
    pages = table[slots[:, None], positions // page]
    expected = np.where((positions >= 0) & (pages >= 0), pages * page + positions % page, -1)
    np.testing.assert_array_equal(np.maximum(np.asarray(found), -1), expected)
