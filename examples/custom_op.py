"""A new op that runs everywhere through its decomposition, and a device that has a kernel for it."""

from dataclasses import dataclass

import numpy as np

import crosstie as ct
from crosstie.backends.reference.device import ReferenceDevice


@dataclass(frozen=True)
class SoftCap(ct.Op):
    """(f32 x) -> limit * tanh(x / limit)."""

    name = "soft_cap"
    limit: float

    def decompose(self, x):
        return self.limit * ct.tanh(x / self.limit)


def soft_cap(x, limit):
    return ct.emit(SoftCap(limit), [x.astype(ct.f32)], x.shape, ct.f32)


class CappingDevice(ReferenceDevice):
    def kernels(self, node):
        return ["one_pass"] if isinstance(node.op, SoftCap) else super().kernels(node)

    def bind(self, node, partition):
        if not isinstance(node.op, SoftCap):
            return super().bind(node, partition)
        x, result = map(partition.numpy, node.views)
        return lambda: np.multiply(np.tanh(x / node.op.limit), node.op.limit, out=result)


scores = np.linspace(-100, 100, 9)
for device in (ct.find_device(), CappingDevice("capping")):
    run = ct.jit(lambda x: soft_cap(x, 30.0), device, strict=True)
    np.testing.assert_allclose(np.asarray(run(scores)), 30 * np.tanh(scores / 30), rtol=1e-5)
    print(device, "runs it as", [f"{node.op.name} [{node.kernel}]" for node in run.plan(scores).graph.nodes])
