"""A rewrite rule: adding one number to every score does not change a softmax, so the addition can go."""

import sys

import numpy as np

import crosstie as ct
from crosstie.backends import Node, Replace, ops, rule
from crosstie.core.registry import registry


def shifted(scores):
    return ct.softmax(scores + 3)


# The conformance suite runs the example with the rule and without it, on every device.
@rule(ops.Softmax, example=lambda rng: (shifted, [rng.normal(size=(4, 100)).astype(np.float32)]))
def skip_shift_before_softmax(node, graph):
    shift = graph.producer(node.inputs[0])
    if shift is None or not isinstance(shift.op, ops.Map) or node.inputs != shift.outputs:
        return None
    formula = shift.op.expr
    if [step.op for step in formula.steps] != ["arg", "const", "add"] or shift.inputs[0].dtype is not ct.f32:
        return None
    if not np.isfinite(formula.steps[1].number):
        return None
    # The planner refuses this when something else reads the shifted scores.
    return Replace([shift, node], [Node(node.op, shift.inputs, node.outputs)])


@ct.hookimpl
def crosstie_rules():
    return [skip_shift_before_softmax]


# An installed package names its module in the `crosstie` entry-point group instead.
registry().register(sys.modules[__name__])

scores = np.random.default_rng(0).normal(size=(4, 100))
expected = np.exp(scores) / np.exp(scores).sum(axis=-1, keepdims=True)
for rules_off in ([], ["skip_shift_before_softmax"]):
    run = ct.jit(shifted, "cpu", rules_off=rules_off)
    np.testing.assert_allclose(np.asarray(run(scores)), expected, rtol=1e-5)
    print("without the rule:" if rules_off else "with the rule:", [n.op.name for n in run.plan(scores).graph.nodes])
