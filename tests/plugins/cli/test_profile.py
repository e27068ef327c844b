import json

import numpy as np
import pytest

import crosstie as ct
from crosstie.backends import Node, View, ops
from crosstie.backends.dtypes import f32, i32
from crosstie.core.runtime import work
from crosstie.plugins.cli import peak, profile, ranking
from crosstie.plugins.cli.options import ModelOptions


def by_op(outcome):
    return {row["op"]: row for row in outcome.json["ops"]}


def test_a_decomposed_op_is_charged_with_its_parts(crosstie, model):
    arguments = ("profile", model, "--device", "reference", "-n", 2, "--no-limits", "--json")
    whole = by_op(crosstie(*arguments))
    assert whole["paged_attention"]["route"] == "native"
    rows = by_op(crosstie(*arguments, "--disable", "op:cached_attention"))
    assert rows["paged_attention"]["route"] == "as its decomposition"
    assert rows["paged_attention"]["launches"] > whole["paged_attention"]["launches"]
    seconds = [row["seconds"] for row in rows.values()]
    assert seconds == sorted(seconds, reverse=True)


def test_variants_end_with_the_decomposition(crosstie, model):
    arguments = ("profile", model, "--device", "reference", "-n", 1, "--no-limits", "--variants")
    rows = crosstie(*arguments, "paged_attention", "--json").json["ops"]
    assert [row["route"] for row in rows] == ["native", "as its decomposition"]
    assert "paged_attention" in crosstie(*arguments, "nothing").err


def test_variants_of_an_op_that_a_rule_makes_end_with_its_last_kernel():
    def workload(options):
        run = ct.jit(lambda a, b: ct.relu(a @ b), "cpu", **options.jit_options())
        return lambda: run(np.ones((8, 32), "f4"), np.ones((32, 16), "f4"))

    rows = list(profile._variants(workload, ModelOptions("", no_check=True), "contract"))
    assert [list(row.kernels) for row in rows] == [["contract/blocked"], ["contract/generic"]]


def test_a_timeline_of_any_program_gives_its_bytes_and_products(crosstie, tmp_path, monkeypatch):
    with ct.timeline(tmp_path / "trace.json"):
        ct.jit(lambda a, b: a @ b, device="cpu")(np.ones((3, 5), "f4"), np.ones((5, 7), "f4"))
    (product,) = (row for row in crosstie("profile", tmp_path / "trace.json", "--json").json["ops"] if row["flops"])
    assert (product["flops"], product["bytes"]) == (2 * 3 * 5 * 7, 4 * (15 + 35 + 21))
    monkeypatch.setattr(peak, "_STREAMED_BYTES", 2**16)
    monkeypatch.setattr(peak, "_PRODUCT_SIZE", 32)
    shown = crosstie("profile", tmp_path / "trace.json", "--device", "cpu").out
    assert "cpu:0 reaches" in shown and "of limit" in shown
    assert "already run" in crosstie("profile", tmp_path / "trace.json", "--strict").err


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{", "not a timeline"), ("[]", "not a timeline"), (json.dumps({"otherData": {"version": 9}}), "upgrade")],
)
def test_another_json_file_is_refused(crosstie, tmp_path, text, cause):
    (tmp_path / "other.json").write_text(text)
    assert cause in crosstie("profile", tmp_path / "other.json").err


def test_a_fused_write_counts_only_the_rows_that_it_writes():
    rows, ids, cache = View.temporary((2, 8), f32), View.temporary((2,), i32), View.temporary((1000, 8), f32)
    write = Node(ops.Scatter(), (rows, ids), (cache,))
    fused = Node(ops.Fused("write"), write.inputs, write.outputs, body=(write,))
    assert work.bytes_moved(fused) == work.bytes_moved(write) == 64 + 8 + 64


def test_the_share_is_of_the_nearer_limit():
    row = ranking.Row("cpu:0", "matmul", "native", seconds=2, bytes=10, flops=300)
    assert row.share_of(peak.Peak(bytes=100, flops=600)) == 0.25
    assert row.share_of(peak.Peak(bytes=10, flops=600)) == 0.5
