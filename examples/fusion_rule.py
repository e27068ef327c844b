"""A rewrite rule: softmax does not change which entry is largest, so an argmax can read the scores themselves."""

import sys

import numpy as np

import crosstie as ct
from crosstie.core.graph import Node
from crosstie.core.ops import Softmax, TopK
from crosstie.core.registry import registry
from crosstie.core.rules import Replace, rule


def likeliest(scores):
    return ct.argmax(ct.softmax(scores), axis=-1)


# The conformance suite runs the example with the rule and without it, on every device.
@rule(TopK, example=lambda rng: (likeliest, [rng.normal(size=(4, 100)).astype(np.float32)]))
def skip_softmax_before_argmax(node, graph):
    (probabilities,), (values, _) = node.inputs, node.outputs
    softmax = graph.producer(probabilities)
    if softmax is None or not isinstance(softmax.op, Softmax) or probabilities != softmax.outputs[0]:
        return None
    if graph.readers(values) or graph.is_output(values):
        return None
    # The planner refuses this when something else reads the probabilities.
    return Replace([softmax, node], [Node(node.op, softmax.inputs, node.outputs)])


@ct.hookimpl
def crosstie_rules():
    return [skip_softmax_before_argmax]


# An installed package names its module in the `crosstie` entry-point group instead.
registry().register(sys.modules[__name__])

scores = np.random.default_rng(0).normal(size=(4, 100))
for rules_off in ([], ["skip_softmax_before_argmax"]):
    run = ct.jit(likeliest, "cpu", rules_off=rules_off)
    np.testing.assert_array_equal(np.asarray(run(scores)), scores.argmax(axis=-1))
    print("without the rule:" if rules_off else "with the rule:", [n.op.name for n in run.plan(scores).graph.nodes])
