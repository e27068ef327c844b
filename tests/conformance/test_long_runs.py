"""What a vendor's CI needs: shards, resuming, stopping, expected failures and exploring."""

import itertools
import json
import os
import random
import signal
from xml.etree import ElementTree

import pytest

from crosstie.conformance import exploring
from crosstie.conformance.running.execution import Execution
from crosstie.core.contract import certificates

PLANTED = ("--device", "planted", "--in-process")
EXPECTED = """version = 1
[[expected]]
backend = "planted"
device = "*"
case = "cumsum/n=64,layout=reversed"
fault = "Tracked upstream."
"""


def test_shards_share_the_cases_out(planted, conform):
    planted()
    whole = conform(*PLANTED, "--list")[1].split()
    shards = [conform(*PLANTED, "--list", "--shard", f"{index}/3")[1].split() for index in (1, 2, 3)]
    assert sorted(sum(shards, [])) == sorted(whole)
    assert all(len(each) > len(whole) / 4 for each in shards)


def test_sigterm_keeps_the_results_and_the_reports_and_resuming_runs_only_the_rest(
    planted, conform, monkeypatch, tmp_path
):
    device, ran, keep_promise = planted(), [], Execution._keep_promise

    def stopping_at_the_third(execution, case):
        ran.append(case.id)
        if len(ran) == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        return keep_promise(execution, case)

    monkeypatch.setattr(Execution, "_keep_promise", stopping_at_the_third)
    handler, uploads = signal.getsignal(signal.SIGTERM), (*PLANTED, "--quick", "-k", "upload_writes", "--json")
    status, out, _ = conform(*uploads, "--junit", tmp_path / "r.xml")
    (report,) = json.loads(out)
    assert status == 143 and report["interrupted"] and (report["counts"]["pass"], report["counts"]["not run"]) == (2, 2)
    suite = ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("skipped")) == ("4", "2")
    assert certificates.load(device).counts["pass"] == 2 and signal.getsignal(signal.SIGTERM) is handler
    status, out, _ = conform(*uploads, "--resume")
    assert status == 0 and json.loads(out)[0]["counts"]["pass"] == 4 and len(ran) == 5
    planted(driver="2")
    assert conform(*uploads, "--resume")[0] == 0 and len(ran) == 9


def test_an_expected_failure_is_excused_stays_disabled_and_fails_once_it_passes(planted, conform, tmp_path):
    (tmp_path / "known.toml").write_text(EXPECTED)
    known = (*PLANTED, "--waivers", tmp_path / "known.toml", "--case", "cumsum/layout=reversed")
    device = planted("cumsum_takes_strides_as_unsigned")
    assert conform(*known)[0] == 0 and certificates.disabled_on(device)
    assert conform(*known, "--case", "cumsum/layout=reversed,n=9")[0] == 1
    planted()
    status, out, _ = conform(*known, "--junit", tmp_path / "r.xml")
    assert status == 1 and "it passes, but is listed as an expected failure" in out
    assert ElementTree.parse(tmp_path / "r.xml").find("testsuite").get("failures") == "1"
    (tmp_path / "known.toml").write_text(EXPECTED.replace("cumsum/", "cumsun/"))
    assert "there is no case" in conform(*known)[2]


@pytest.fixture
def batches(monkeypatch):
    """Makes a second of exploring one batch, of small cases."""
    clock, draw = itertools.count(), exploring.draw
    monkeypatch.setattr(exploring, "time", type("Clock", (), {"monotonic": staticmethod(lambda: next(clock))}))
    monkeypatch.setattr(exploring, "draw", lambda rng: [each for each in draw(rng) if each.id.count("x") > 2])


@pytest.mark.slow
def test_exploring_shrinks_what_fails_and_adds_it_to_the_suite(planted, conform, batches):
    device = planted("sixth_axis_is_not_walked")
    status, out, err = conform(*PLANTED, "--explore", 12, "--seed", 1)
    assert status == 1 and "--seed 1" in err and "op:map" in out
    (found,) = certificates.found_cases(device)
    assert found.count("x") == 5 and found.count("1") >= 5
    planted()
    assert conform(*PLANTED, "-k", "shaped/shape", "--quick")[0] == 0 and not certificates.disabled_on(device)
    assert found in conform(*PLANTED, "--quick", "--list")[1].split()


def test_exploring_a_good_device_stores_no_passes(planted, conform, batches):
    device = planted()
    status, out, _ = conform(*PLANTED, "--explore", 3, "--seed", 2, "--json")
    assert status == 0 and json.loads(out)[0]["counts"]["pass"] > 2 and not certificates.load(device).results


def test_a_seed_fixes_the_cases():
    first, again, other = ([each.id for each in exploring.draw(random.Random(seed))] for seed in (1, 1, 2))
    assert first == again != other
