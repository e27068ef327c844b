import pytest

from crosstie.conformance.certify import Options, run_suite
from crosstie.conformance.errors import UsageError
from crosstie.conformance.first_use.contract_cases import CONTRACT_CASES, PEER_CASES
from crosstie.conformance.harness.catalogue import catalogue, families, matching, parse
from crosstie.conformance.harness.traced import Bench
from crosstie.core import ops
from crosstie.core.contract.capabilities import FIXED_TAGS, tags_of
from crosstie.core.fusion.shared import SHARED_RULES
from crosstie.core.graph import Op
from crosstie.core.graph.dtypes import ELEMENT_TYPES, WEIGHT_TYPES
from crosstie.core.graph.expr import FUNCTIONS
from tests.conformance.planted import Good
from tests.support.effort import WHOLE


def test_there_are_two_thousand_cases_and_each_id_gives_its_case_back():
    cases = catalogue(Good())
    assert len(cases) >= 2000
    assert all(parse(each.id).parameters == each.parameters for each in cases)
    assert {*CONTRACT_CASES, *PEER_CASES} <= {each.id for each in catalogue(Good(), quick=True)}


def test_the_quick_cases_reach_every_op_function_type_layout_and_rule():
    device, tags = Good(), set()
    cases = catalogue(device, quick=True)
    for each in (each for each in cases if each.family.traced):
        graph = Bench(device, each.rng()).record(each.family.function, **each.parameters)
        tags.update(tag for node in graph.nodes for tag in tags_of(node, ""))
    kinds = [kind for kind in vars(ops).values() if isinstance(kind, type) and issubclass(kind, Op)]
    wanted = {f"op:{kind.name}" for kind in kinds if kind not in (ops.Fused, ops.MapReduce)}
    wanted |= {f"function:{name}" for name in FUNCTIONS} | {f"dtype:{each}" for each in (*ELEMENT_TYPES, *WEIGHT_TYPES)}
    wanted |= set(FIXED_TAGS) - {"size:huge", "size:empty", "mode:invariant", "extent:over_16M", "depth:over_16M"}
    assert wanted - tags == set()
    assert {rule.name for rule in SHARED_RULES} <= {each.feature for each in cases}


def test_a_case_is_seeded_by_its_id():
    first, again, other = (parse(each).rng().random() for each in ("softmax/n=5", "softmax/rows=4,n=5", "softmax/n=6"))
    assert first == again != other


def test_patterns_need_all_their_words():
    found = [
        each.id for each in matching(catalogue(Good(), quick=True), ["LINEAR q4_k !expert !fused", "steady top*k"])
    ]
    assert "linear/dtype=Q4_K" in found and "steady/op=top_k" in found
    assert not [each for each in found if "expert" in each or "Q4_0" in each]


@pytest.mark.parametrize(
    "case, words",
    [
        ("nothing", "no case 'nothing'"),
        ("softmax/m=1", "no parameter 'm'"),
        ("softmax/n=-1", "whole number"),
        ("softmax/layout=odd", "no layout 'odd'"),
        ("softmax/n=0", "nothing to compute"),
        ("softmax/n=99999999999", "too large"),
        ("linear/dtype=Q4_K,k=100", "whole blocks"),
        ("shaped/shape=2xx3", "a shape is"),
        ("shaped/op=matmul,shape=2x3", "no matmul"),
        ("shaped/shape=99999x99999x999", "too large"),
        ("top_k/k=100", "not a valid case"),
    ],
)
def test_a_bad_id_is_refused_with_its_cause_and_disables_nothing(case, words, cache):
    with pytest.raises(UsageError, match=words):
        run_suite(Good(), Options(cases=(case,)))
    assert not list(cache.glob("certificates/*/*.json"))


@pytest.mark.slow
def test_no_case_is_dead(planted):
    """A device that declares nearly everything runs every case, and passes. The full run on `cpu` has all the ops."""
    device = planted()
    cases = catalogue(device)
    if not WHOLE:
        one_of_each = {key: each for each in reversed(cases) for key in (each.family, each.feature)}
        cases = [each for each in cases if not each.family.traced or each in one_of_each.values()]
    run = run_suite(device, Options(cases=tuple(each.id for each in catalogue(device, True) + cases), supervised=False))
    skipped = {result.case.partition("/")[0] for result in run.results if result.outcome != "pass"}
    assert skipped == {
        "launch_is_one_call",
        "rebound_executable_follows_its_regions",
        "buffer_that_claims_zeros_holds_them",
    }
    assert {result.case.partition("/")[0] for result in run.results} == families().keys() - {
        "node",
        "own_model",
        "onnx_node",
    }
    assert {feature.status for feature in run.certificate.features} == {"native", "unsupported"}
