"""What a backend can do with the public names alone."""

import re
from pathlib import Path

import numpy as np
import pytest

import crosstie as ct
from crosstie.backends import CONTRACT_VERSION, Backend, expr, fuse, generator, ops, rule
from crosstie.backends.reference.device import ReferenceDevice
from crosstie.core.registry import Registry
from tests.backends.generator.hosted import HostedC


def total_of_exp(x):
    return ct.sum(ct.exp(x), axis=-1)


@rule(ops.Reduce, example=lambda rng: (total_of_exp, [rng.normal(size=(3, 8)).astype(np.float32)]))
def map_into_sum(node, graph):
    source = graph.producer(node.inputs[0])
    if source and isinstance(source.op, ops.Map) and source.outputs == node.inputs and node.op.kind == "sum":
        return fuse("map_sum", [source, node], graph)


class Fusing(ReferenceDevice):
    rules = (map_into_sum,)

    def kernels(self, node):
        return ["one_pass"] if isinstance(node.op, ops.Fused) else super().kernels(node)

    def bind(self, node, partition):
        if not isinstance(node.op, ops.Fused):
            return super().bind(node, partition)
        (mapping, summing), kept = node.body, {view: partition.numpy(view) for view in node.views}

        def launch():
            values = expr.evaluate(mapping.op.expr, *(kept[view] for view in mapping.inputs))
            for view in node.outputs:
                kept[view][...] = values.sum(-1) if view in summing.outputs else values

        return launch


@pytest.mark.parametrize("shows_terms", [False, True])
def test_a_fused_node_gives_out_only_what_is_used_outside_it(shows_terms):
    def function(x):
        terms = ct.exp(x)
        return [ct.sum(terms, axis=-1), terms][: 1 + shows_terms]

    x, run = np.arange(12, dtype=np.float32).reshape(3, 4) / 8, ct.jit(function, Fusing("fusing"), strict=True)
    for found, expected in zip(run(x), [np.exp(x).sum(-1), np.exp(x)], strict=False):
        np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-6)
    (node,) = run.plan(x).graph.nodes
    assert (node.op, node.kernel, len(node.outputs)) == (ops.Fused("map_sum"), "one_pass", 1 + shows_terms)


@pytest.mark.parametrize("contract", [0, *range(1, CONTRACT_VERSION + 2), "1"])
def test_every_contract_up_to_the_current_one_opens(contract):
    device = ReferenceDevice()
    opened = Registry().open(Backend("old", lambda: [device], contract))
    if contract in range(1, CONTRACT_VERSION + 1):
        assert opened == (device,)
    else:
        assert f"contract {contract!r}, but this crosstie has contracts 1 to {CONTRACT_VERSION}" in opened


def test_the_guide_s_kernel_runs(tmp_path):
    guide = (Path(__file__).parents[2] / "docs/generator.md").read_text()
    *_, build, template = re.findall(r"```\w+\n(.*?)```", guide, re.S)
    (tmp_path / "double.kernel").write_text(template)
    names = vars(generator) | {"Path": Path, "__file__": str(tmp_path / "backend.py")}
    exec(build, names)
    device, doubling = HostedC(), generator.Variant("double", ops.Map, lambda node, target: None, names["build"])
    device.generator = generator.Generator(device, device.generator.target, variants=[doubling])
    run, x = ct.jit(lambda x: x + x, device, strict=True), np.arange(5, dtype=np.float32)
    assert np.asarray(run(x)).tolist() == [0, 2, 4, 6, 8]
    assert [node.kernel for node in run.plan(x).graph.nodes] == ["double"]
