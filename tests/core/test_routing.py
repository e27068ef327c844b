import numpy as np
import pytest

import crosstie as ct
from crosstie.core.ops import Linear

X = np.random.default_rng(0).normal(size=(4, 64)).astype(np.float32)


def off(*tags):
    return [ct.Disabled(frozenset(tags), "a test says so")]


def routes(step, *arguments):
    return {(each["op"], each["route"]) for each in step.plan(*arguments).summary()["fallbacks"]}


def test_a_disabled_composite_runs_as_its_decomposition_on_the_device():
    step = ct.jit(ct.softmax, "cpu", strict=True, disable=off("op:softmax"))
    assert routes(step, X) == {("softmax", "as its decomposition")}
    assert "because a test says so" in step.plan(X).explain()
    np.testing.assert_allclose(step.submit(X).result(), np.exp(X) / np.exp(X).sum(-1, keepdims=True), rtol=1e-5)


def test_a_disabled_layout_costs_a_copy_and_leaves_the_op_on():
    step = ct.jit(lambda x: ct.sum(x.T, axis=1), "cpu", strict=True, disable=off("op:reduce", "layout:transposed"))
    assert routes(step, X) == {("reduce", "on contiguous copies of its operands")}
    np.testing.assert_allclose(step.submit(X).result(), X.sum(0), atol=1e-5)


def test_a_disabled_primitive_leaves_the_device_unless_strict():
    def function(x):
        return ct.cumulative_sum(x + 1, axis=1) * 2

    step = ct.jit(function, "cpu", disable=off("op:cumsum"))
    assert step.plan(X).summary()["devices"] == ["cpu:0", "reference:0", "cpu:0"]
    np.testing.assert_allclose(step.submit(X).result(), np.cumsum(X + 1, axis=1) * 2, atol=1e-4)
    with pytest.raises(ct.PlanError, match="cpu:0 cannot run cumsum.*a test says so.*Without strict"):
        ct.jit(function, "cpu", strict=True, disable=off("op:cumsum"))(X)


def test_a_rule_can_be_switched_off():
    def launches(**options):
        return ct.jit(lambda x: ct.exp(x + 1) * 2, "cpu", **options).plan(X).summary()["launches"]

    assert (launches(), launches(rules_off=["fuse_maps"])) == (1, 3)
    with pytest.raises(ct.PlanError, match="no rule 'fuse_map'.*fuse_maps"):
        launches(rules_off=["fuse_map"])


def test_a_fusion_keeps_a_value_that_another_device_reads():
    def function(x, w):
        normed = ct.rms_norm(x)
        scaled = normed * w
        with ct.on("reference"):
            return scaled, normed + 1

    scaled, shifted = ct.jit(function, ["cpu", "reference"]).submit(X, X[0]).result()
    normed = X / np.sqrt((X * X).mean(-1, keepdims=True) + 1e-6)
    np.testing.assert_allclose(scaled, normed * X[0], atol=1e-5)
    np.testing.assert_allclose(shifted, normed + 1, atol=1e-5)


def test_each_node_of_a_replacement_stands_for_its_own_work_alone():
    weights = [ct.constant(X * n) for n in (1, 2)]
    norm = ct.constant(X[0])

    def function(x):
        normed = ct.rms_norm(x, norm)
        return [ct.linear(normed, weight) for weight in weights]

    nodes = ct.jit(function, "cpu", rules_off=["merge_linears"]).plan(X).graph.nodes
    assert [[part.op.name for part in node.body] for node in nodes] == [["rms_norm", Linear.name]] * 2


def test_a_bare_tag_is_refused_as_a_disabled_class():
    with pytest.raises(ct.PlanError, match="disable takes entries.*not 'op:softmax'"):
        ct.jit(ct.softmax, device="reference", disable=["op:softmax"])(np.ones(2))
