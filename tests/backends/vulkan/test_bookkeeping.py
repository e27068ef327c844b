"""The parts of the backend that need no driver."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crosstie.backends.generator.glsl import MAX_GROUPS, Glsl
from crosstie.backends.vulkan.ranges import Gaps, Hazards

spans = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 6)).map(lambda s: (s[0], s[0] + s[1])), max_size=2)


def cells(ranges):
    return {byte for start, end in ranges for byte in range(start, end)}


def clash(first, second):
    return cells(first[1]) & cells(second[0] + second[1]) or cells(second[1]) & cells(first[0])


@given(st.lists(st.tuples(spans, spans), max_size=12))
def test_a_barrier_comes_exactly_where_a_command_clashes_with_one_since_the_last(commands):
    hazards, together = Hazards(), []
    for command in commands:
        needed = any(clash(earlier, command) for earlier in together)
        assert hazards.need_barrier(*command) == needed
        together = [command] if needed else [*together, command]


@given(st.lists(st.integers(-8, 40), max_size=40))
def test_a_block_never_hands_out_a_byte_twice_and_gets_all_back(actions):
    gaps, held = Gaps(128), []
    for size in actions:
        if size > 0 and (start := gaps.take(size)) is not None:
            held.append((start, size))
        elif size > 0:
            assert all(end - start < size for start, end in gaps.ranges)
        elif held:
            gaps.give(*held.pop(size % len(held)))
        pieces = sorted([*gaps.ranges, *((start, start + size) for start, size in held)])
        assert (pieces[0][0], pieces[-1][1]) == (0, 128)
        assert all(before[1] == after[0] for before, after in itertools.pairwise(pieces))
    for piece in held:
        gaps.give(*piece)
    assert gaps.ranges == [(0, 128)]


@pytest.mark.parametrize("groups", [1, MAX_GROUPS, MAX_GROUPS + 1, 7 * MAX_GROUPS + 3, 2**31 - 2**20])
def test_a_grid_covers_its_groups_within_the_limit_of_each_axis(groups):
    x, y, z = Glsl().grid(groups)
    assert max(x, y) <= MAX_GROUPS and z == 1
    assert groups <= x * y < groups + y
