import itertools

from hypothesis import given
from hypothesis import strategies as st

from crosstie.conformance.evidence.diagnosis import diagnose
from crosstie.core.contract.certificates import Check, Result

AXES = (("dtype:f32", "dtype:f16", "dtype:bf16"), ("layout:dense", "layout:strided", "layout:transposed"))
AXES += (("size:small", "size:medium", "size:large"), ("", "size:ragged"))
EVERY = [{"op:map", "kernel:a", *filter(None, tags)} for tags in itertools.product(*AXES)]


def classes(fails, outcome="wrong", checks=EVERY):
    results = [
        Result(f"case{place}", "map", seen, checks=(Check(" ".join(sorted(tags)), seen),))
        for place, tags in enumerate(checks)
        for seen in [outcome if fails(tags) else "pass"]
    ]
    return {finding.tags.replace("kernel:a ", "").replace("op:map", "").strip() for finding in diagnose(results)}


def test_one_cause():
    assert classes(lambda tags: "dtype:bf16" in tags) == {"dtype:bf16"}


def test_two_causes_together():
    assert classes(lambda tags: {"dtype:f16", "layout:strided"} <= tags) == {"dtype:f16 layout:strided"}


def test_either_of_two_causes():
    assert classes(lambda tags: {"dtype:f16", "layout:strided"} & tags) == {"dtype:f16", "layout:strided"}


def test_scattered_failures_take_the_whole_kernel():
    assert classes(lambda tags: EVERY.index(tags) % 5 == 0) == {""}


def test_passes_do_not_narrow_a_flaky_kernel():
    assert classes(lambda tags: "dtype:bf16" in tags, "flaky") == {""}


def test_unusual_values_say_nothing_about_size_or_layout():
    odd = {"op:map", "kernel:a", "dtype:f32", "layout:reversed", "size:empty", "values:special"}
    assert classes(lambda tags: tags is odd, checks=[*EVERY, odd]) == {""}


def test_what_fails_when_large_is_not_trusted_when_huge():
    assert classes(lambda tags: "size:large" in tags) == {"size:large", "size:huge"}


@given(st.sets(st.integers(0, len(EVERY) - 1)))
def test_every_failure_is_inside_a_class(failing):
    found = [set(tags.split()) for tags in classes(lambda tags: EVERY.index(tags) in failing)]
    assert all(any(tags <= EVERY[place] for tags in found) for place in failing)
    assert bool(found) == bool(failing)


def test_a_flaky_kernel_takes_the_blame_for_a_program_that_it_is_in():
    def failing(case, *tags):
        return Result(case, "", "flaky", checks=tuple(Check(each, "flaky") for each in tags))

    program = failing("program", "kernel:plain op:copy", "kernel:plain op:reduce")
    alone = failing("sum", "dtype:f32 kernel:plain op:reduce")
    assert [each.tags for each in diagnose([program])] == ["kernel:plain op:copy", "kernel:plain op:reduce"]
    assert [each.tags for each in diagnose([program, alone])] == ["kernel:plain op:reduce"]
