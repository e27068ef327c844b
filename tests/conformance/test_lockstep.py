import numpy as np

import crosstie as ct
from crosstie.conformance.harness.driven import Rig
from crosstie.conformance.harness.lockstep import Lockstep
from tests.conformance.planted import Good


def test_it_runs_what_the_device_would(monkeypatch):
    def program(x, filters):
        y = ct.conv(ct.relu(ct.conv(x, filters, padding=1)).astype(ct.f16), filters).astype(ct.f16)
        return ct.attention(y, y, y).astype(ct.f16)

    device, rng, compiled = Good(), np.random.default_rng(0), []
    rig, compile_alone = Rig(device, rng, (), lambda tags: None), device.compile
    arrays = [rng.normal(size=shape).astype(np.float16) / 4 for shape in ((1, 8, 6, 6), (8, 8, 3, 3))]

    def nodes_run_by(runner):
        compiled.clear()
        rig.jit(program, [runner])(*arrays)
        return [(node.op.name, [(view.dtype, view.strides) for view in node.views]) for node in compiled]

    monkeypatch.setattr(device, "compile", lambda part: compiled.extend(part.nodes) or compile_alone(part))
    assert nodes_run_by(Lockstep(rig)) == nodes_run_by(device)
