"""PyTorch's own samples for its operators. CROSSTIE_WHOLE=1 runs all that are in f32."""

import dataclasses
import os
import random

import hypothesis
import pytest
import torch

from crosstie.plugins.torch import rewrites, schemas, table
from crosstie.plugins.torch.recording import ON_THE_HOST, decomposition_table
from tests.plugins.torch.support import compiled

pytestmark = pytest.mark.slow
WHOLE = os.environ.get("CROSSTIE_WHOLE") == "1"
COARSER_IN_EAGER = {"nn.functional.soft_margin_loss", "nn.functional.grid_sample", "grid_sampler_2d"}
"""In f16 eager PyTorch rounds or overflows at each step of these, where its decompositions compute in f32."""


@pytest.fixture(scope="module")
def opinfo():
    """Imported late, since that takes seconds. It also loads PyTorch's own settings for hypothesis."""
    pytest.importorskip("expecttest")
    from tests.plugins.torch import opinfo

    hypothesis.settings.load_profile("repeatable")
    return opinfo


def test_no_f32_sample_is_wrong_and_most_run_strictly(opinfo):
    found = opinfo.tally(opinfo.samples(torch.float32, None if WHOLE else 2), "reference")
    assert not found["wrong"]
    assert len(found["strict"]) >= 0.6 * sum(map(len, found.values()))


@pytest.mark.parametrize("dtype", [torch.int64, torch.float16, torch.bool], ids=str)
def test_no_sample_of_another_type_is_wrong(opinfo, dtype):
    names = random.Random(str(dtype)).sample(sorted({op.name for op in opinfo.op_db} - COARSER_IN_EAGER), 120)
    found = opinfo.tally(opinfo.samples(dtype, 1, names), "reference")
    assert found["strict"] and not found["wrong"]


def test_samples_agree_through_torch_compile(opinfo):
    names = "addmm", "gather", "split", "var_mean", "nn.functional.conv_transpose2d", "nn.functional.pad", "topk"
    for op, sample in opinfo.samples(torch.float32, 1, names):
        function, tensors = opinfo.as_function(op, sample)
        torch.compiler.reset()
        torch.testing.assert_close(compiled(function, "cpu")(*tensors), function(*tensors), rtol=1e-4, atol=1e-3)


def test_a_wrong_operator_is_noticed(opinfo, monkeypatch):
    monkeypatch.setitem(table._table, "sin", dataclasses.replace(table._table["sin"], function=lambda x: x))
    assert opinfo.tally(opinfo.samples(torch.float32, 1, ["sin"]), "reference")["wrong"]


def test_core_aten_is_covered():
    names = [name[6:].partition(".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    ops = [getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in names]
    core = [op for op in ops if torch.Tag.core in op.tags and "backward" not in op.name()]
    ways = table.find, rewrites.rewrite_for, schemas.is_composite, schemas.only_describes, schemas.functional_twin
    covered = [op for op in core if op in decomposition_table or any(way(op) for way in ways)]
    rest = {table.names_of(op)[1] for op in core if op not in covered} - ON_THE_HOST
    assert len(covered) > 170 and rest <= {"_fft_r2c", "_fft_c2r", "resize_"}
