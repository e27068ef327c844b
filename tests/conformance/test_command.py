import gzip
import json
import shlex
from unittest.mock import Mock
from xml.etree import ElementTree

import numpy as np
import pytest

import crosstie as ct
from crosstie.core.contract import certificates
from crosstie.core.errors import OutOfMemory
from tests.conformance.planted_plugin import DESCRIPTION

SCANS = ("--device", "planted", "--quick", "-k", "cumsum/", "--in-process")
FAULT = "cumsum_takes_strides_as_unsigned"


def scan_plan(device):
    return ct.jit(lambda x: ct.cumulative_sum(x[:, ::-1], -1), device).plan(np.ones((2, 9)))


def test_a_good_device_passes_and_its_name_stays_text(planted, conform, tmp_path):
    planted()
    status, out, _ = conform(*SCANS, "--junit", tmp_path / "r.xml", "--out", tmp_path / "c.json")
    assert status == 0 and "<b>[red]Card[/] &" in out and "\x1b" not in out
    assert ElementTree.parse(tmp_path / "r.xml").find("testsuite").get("failures") == "0"
    assert certificates.read(tmp_path / "c.json").identity.description == DESCRIPTION


def test_a_failure_is_shrunk_repeatable_reported_and_cited_by_the_plan(planted, conform, tmp_path):
    device = planted(FAULT)
    status, out, _ = conform(*SCANS, "--json", "--junit", tmp_path / "r.xml")
    (report,) = json.loads(out)
    assert status == 1 and report["device"] == "planted:0" and report["counts"]["wrong"] == 1
    assert report["disabled"][0]["tags"] == ["kernel:plain", "layout:reversed", "op:cumsum"]
    repeat = report["failures"][0]["repeat"]
    assert repeat.endswith("--case cumsum/layout=reversed,rows=1,n=2")
    assert ElementTree.parse(tmp_path / "r.xml").find(".//failure").text == repeat
    assert "the case cumsum/layout=reversed failed" in scan_plan(device).explain()
    status, _, err = conform(*shlex.split(repeat)[2:], "--in-process")
    assert status == 1 and "WRONG" in err
    (row,) = [each for each in certificates.load(device).features if each.name == "cumsum"]
    assert row.status == "partial" and "layout:reversed" in row.limits[0].tags


def test_a_failure_outlasts_a_new_driver_until_it_is_retested(planted, conform):
    planted(FAULT)
    conform(*SCANS)
    device = planted(driver="2")
    assert scan_plan(device).fallbacks
    assert conform("--device", "planted", "--case", "softmax", "--in-process")[0] == 0
    results = certificates.load(device).results
    assert [case for case, result in results.items() if not result.stale] == ["softmax"]
    assert scan_plan(device).fallbacks
    assert conform(*SCANS)[0] == 0
    assert not scan_plan(device).fallbacks


def test_a_crash_costs_one_case(planted, conform):
    planted("integer_scan_crashes")
    cases = ["cumsum/n=7", "cumsum/dtype=i32", "cumsum/n=9"]
    status, out, _ = conform(
        "--device", "planted", "--json", "-j1", "--no-shrink", *(f"--case={each}" for each in cases)
    )
    (report,) = json.loads(out)
    assert status == 1 and report["cases"] == dict(zip(cases, ["native", "crash", "native"], strict=True))
    assert "Segmentation fault" in report["failures"][0]["message"]


def test_a_disqualified_device_fails_until_its_copies_are_retested(planted, conform, monkeypatch, tmp_path):
    device, upload = planted(), ("--device", "planted", "--in-process", "--case", "upload_writes_its_region_alone")
    with monkeypatch.context() as patch:
        patch.setattr(device, "upload", lambda source, target, blocking=True: None)
        assert "DISQUALIFIED" in conform(*upload)[1]
        waiver = 'backend = "planted"\ndevice = "*"\ntags = "device:basics"\nfault = "f"\nreproduction = "r"'
        (tmp_path / "waivers.toml").write_text(f"version = 1\n[[waiver]]\n{waiver}")
        status, out, _ = conform(*upload, "--waivers", tmp_path / "waivers.toml")
        assert status == 1 and "waived" in out
    assert conform(*SCANS)[0] == 1
    assert conform(*upload)[0] == conform(*SCANS)[0] == 0


def test_a_leak_disqualifies_since_no_route_avoids_it(planted, conform, monkeypatch):
    device, kept = planted(), []
    leak = ("--device", "planted", "--in-process", "--case", "memory_dropped_by_another_thread_returns")
    assert conform(*leak)[0] == 0
    allocate = device.allocate
    monkeypatch.setattr(device, "allocate", lambda nbytes: kept.append(allocate(nbytes)) or kept[-1])
    status, out, _ = conform(*leak)
    assert status == 1 and "DISQUALIFIED" in out and "did not return" in out


def test_a_waiver_excuses_only_its_own_fault_and_leaves_it_disabled(planted, conform, tmp_path):
    waivers = tmp_path / "waivers.toml"
    text = """version = 1
[[waiver]]
backend = "planted"
device = "*Card* 1"
tags = "op:cumsum layout:reversed"
fault = "The compiler drops the sign of an index."
reproduction = "Compile a[-i] at -O2."
"""
    waivers.write_text(text, "utf-8-sig", newline="\r\n")
    device = planted(FAULT)
    status, out, _ = conform(*SCANS, "--waivers", waivers)
    assert status == 0 and "waived: The compiler drops" in out and scan_plan(device).fallbacks
    for fault, driver in ((FAULT, "2"), ("scan_forgets_its_carry", "1")):
        planted(fault, driver)
        assert conform(*SCANS, "--waivers", waivers, "--no-shrink")[0] == 1
    waivers.write_text(text.replace("Compile a[-i] at -O2.", ""))
    assert "reproduction" in conform(*SCANS, "--waivers", waivers)[2]


def test_losing_a_kernel_is_worse_than_the_baseline(planted, conform, tmp_path, monkeypatch):
    device = planted()
    softmax = ("--device", "planted", "--case", "softmax", "--in-process")
    (tmp_path / "before.json").write_text(conform(*softmax, "--json", "--out", tmp_path / "certificate.json")[1])
    monkeypatch.setattr(device, "kernels", lambda node: [] if node.op.name == "softmax" else ["plain"])
    for baseline in ("before.json", "certificate.json"):
        status, out, _ = conform(*softmax, "--baseline", tmp_path / baseline)
        assert status == 1 and "worse than the baseline: softmax: native -> decomposed" in out


def test_a_slowdown_fails_only_when_asked_for(planted, conform, tmp_path):
    planted()
    timed, baseline = ("--device", "planted", "--case", "matmul_speed/size=8", "--in-process"), tmp_path / "before.json"
    (record,) = json.loads(conform(*timed, "--json")[1])

    def against(rates, *more):
        baseline.write_text(json.dumps([record | {"rates": rates}]))
        return conform(*timed, "--baseline", baseline, *more)

    (case,) = record["rates"]
    assert against({case: 1e12})[0] == against({case: 1e-12}, "--slowdown", 10)[0] == 0
    status, out, _ = against({case: 1e12}, "--slowdown", 10)
    assert status == 1 and f"worse than the baseline: {case}: 1e+12 ->" in out
    assert "nothing to compare" in against({}, "--slowdown", 10)[1]
    assert "needs --baseline" in conform(*timed, "--slowdown", 10)[2]


def test_a_pass_that_no_longer_runs_is_worse_than_a_compressed_baseline(planted, conform, tmp_path, monkeypatch):
    device, softmax = planted(), ("--device", "planted", "--case", "softmax", "--in-process")
    conform(*softmax, "--out", tmp_path / "c.json")
    (tmp_path / "c.json.gz").write_bytes(gzip.compress((tmp_path / "c.json").read_bytes()))
    monkeypatch.setattr(device, "compile", Mock(side_effect=OutOfMemory("out of resources")))
    status, out, _ = conform(*softmax, "--baseline", tmp_path / "c.json.gz")
    assert status == 1 and "softmax: native -> not run" in out


def test_each_device_of_a_backend_has_its_own_baseline(planted, conform, tmp_path, monkeypatch):
    monkeypatch.setattr(planted(), "kernels", lambda node: [] if node.op.name == "softmax" else ["plain"])
    both = ("--device", "planted:0,planted:1", "--case", "softmax", "--in-process")
    (tmp_path / "before.json").write_text(conform(*both, "--json")[1])
    status, out, _ = conform(*both, "--baseline", tmp_path / "before.json")
    assert status == 0 and "baseline" not in out
    (tmp_path / "before.json").write_text('[{"backend": "planted", "cases": {"softmax": ["native"]}}]')
    assert "neither a certificate" in conform(*both, "--baseline", tmp_path / "before.json")[2]


def test_a_case_that_no_device_runs_is_reported(cache, conform):
    status, _, err = conform("--device", "reference", "--case", "event_completes_a_download", "--in-process")
    assert status == 0 and "No device here ran 1 of the cases: event_completes_a_download" in err


def test_disabling_by_hand(planted, conform):
    device = planted()
    assert conform("--device", "planted", "--disable", "op:cumsum, LAYOUT:reversed")[0] == 0
    assert conform(*SCANS)[0] == 0
    assert "disabled by hand" in scan_plan(device).explain()
    assert conform("--device", "planted", "--enable", "layout:reversed op:cumsum")[0] == 0
    assert not scan_plan(device).fallbacks


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["--disable", "op:cumsun"], "op:cumsum"),
        (["--disable", "op:linear op:map"], "each class by itself"),
        (["--disable", ""], "give one"),
        (["--enable", "op:map"], "not among"),
        (["-k", "no such thing"], "no case matches"),
        (["--baseline", "missing.json"], "cannot read the baseline"),
        (["--baseline", __file__], "neither a certificate"),
        (["--junit", "missing/report.xml"], "folder does not exist"),
        (["--model", "missing.gguf"], "missing.gguf"),
        (["--model", "m.gguf", "--quick"], "leave out"),
        (["--explore", "5", "--shard", "1/2"], "leave out"),
        (["--explore", "0"], "above 0"),
        (["--explore", "nan"], "above 0"),
        (["--seed", "1"], "for --explore"),
        (["--shard", "0/2"], "from 1 to N"),
        (["--shard", "half"], "as in 2/8"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(arguments, words, planted, conform, cache):
    status, _, err = conform("--device", "planted", *arguments)
    assert status == 1 and words in err and not certificates.stored()


def test_results_that_cannot_be_stored_are_still_printed(planted, conform, cache):
    planted()
    cache.write_text("a file where the folder should be")
    status, out, err = conform(*SCANS)
    assert status == 1 and "pass" in out and "set CROSSTIE_CACHE to a writable folder" in err


@pytest.mark.slow
def test_a_model_names_its_first_departing_node(planted, conform, tmp_path):
    from crosstie.plugins.architectures.tiny import write_tiny

    model = write_tiny(tmp_path / "tiny.gguf", "llama", "Q8_0", layers=1)
    planted()
    status, out, _ = conform("--device", "planted", "--model", model, "--in-process")
    assert status == 0 and "nodes agree with the reference" in out
    planted("fused_norm_forgets_its_weight")
    status, out, _ = conform("--device", "planted", "--model", model, "--in-process")
    assert status == 1 and "the first departure is at node" in out and "blk.0.attn_q.weight" in out
