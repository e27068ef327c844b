import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import crosstie as ct
from crosstie.backends import Refusal
from crosstie.backends.reference.device import ReferenceDevice
from crosstie.conformance.certify import Options, certify
from crosstie.core.contract import certificates
from crosstie.core.contract.certificates import Finding
from crosstie.core.contract.limits import Limits
from crosstie.plugins.architectures.tiny import write_tiny
from crosstie.plugins.cli.main import main
from crosstie.plugins.cli.recorded import RecordedDevice
from tests.support.devices import require_device

PUBLISHED = Path(__file__).parents[3] / "docs/certificates"
RELEASED = sorted((Path(__file__).parents[2] / "released/frozen/certificates").rglob("*.json*"))


@pytest.fixture
def plan_as(model, capsys, tmp_path):
    def run(certificate, *flags):
        if not isinstance(certificate, Path):
            certificates.write(certificate, tmp_path / "certificate.json")
            certificate = tmp_path / "certificate.json"
        with pytest.raises(SystemExit) as stop:
            main(["plan", str(model), "--as", str(certificate), *flags])
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in flags and not stop.value.code else out + err

    return run


@pytest.fixture(scope="module")
def card():
    """The H100's results, with the limits of a device that is here."""
    limits = Limits.of(require_device("reference"))._replace(memory_bytes=2**30, synchronous=False)
    return replace(certificates.read(next(PUBLISHED.glob("cuda-*"))), limits=limits, disabled=())


def test_a_model_fits_or_not_by_the_recorded_memory(plan_as, card):
    found = plan_as(card, "--json")
    assert (
        found["fits"] is True and set(found["layers"]) == {"cuda:0"} and found["memory"]["cuda:0"]["capacity"] == 2**30
    )
    small = plan_as(replace(card, limits=card.limits._replace(memory_bytes=10_000)), "--json")
    assert small["fits"] is False and "cuda:0 has room for" in small["reason"]


def test_what_the_certificate_disables_falls_back(plan_as, card):
    assert "cached_attention" not in str(plan_as(card, "--json")["fallbacks"])
    faulty = replace(card, disabled=(Finding("disabled", "op:cached_attention", "it gave wrong scores"),))
    assert "it gave wrong scores" in str(plan_as(faulty, "--json")["fallbacks"])


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.name)
def test_version_1_opens_whole_and_is_kept_whole(path):
    old = certificates.read(path)
    assert old.limits is None and old.results and certificates.loads(certificates.dumps(old)) == old


def test_a_certificate_without_limits_says_what_it_cannot_tell(plan_as, card):
    assert plan_as(replace(card, limits=None), "--json")["fits"] is None
    told = plan_as(replace(card, limits=None))
    assert "cannot tell the device's memory" in told and "is not known" in told and "not fit" not in told


def test_limits_survive_storing_and_give_the_same_capabilities(card):
    stored = certificates.loads(certificates.dumps(card)).limits
    assert stored == card.limits and stored.capabilities() == require_device("reference").capabilities


def test_mistakes_are_named(plan_as, card, tmp_path):
    assert "leave out --device" in plan_as(card, "--device", "cpu")
    assert "cannot read the certificate" in plan_as(tmp_path / "absent.json")


@pytest.mark.parametrize(("backend", "decomposed"), [("cuda", False), ("openvino", True)])
def test_a_compact_certificate_answers_from_its_rows(capsys, tmp_path, backend, decomposed):
    hybrid = write_tiny(tmp_path / "hybrid.gguf", "qwen35", "Q4_0")
    with pytest.raises(SystemExit):
        main(["plan", str(hybrid), "--as", str(next(each for each in RELEASED if backend in each.name)), "--json"])
    fallbacks = str(json.loads(capsys.readouterr().out)["fallbacks"])
    assert ("gated_delta" in fallbacks) == decomposed and "linear" not in fallbacks


def test_a_compact_certificate_knows_a_fused_reduction_by_its_rule(card):
    plan = ct.jit(lambda x: ct.sum(x * x, -1), RecordedDevice(card), check=False).plan(np.ones((4, 96)))
    assert [node.op.name for node in plan.graph.nodes] == ["map_reduce"]


def test_a_record_declines_what_its_device_declined(plan_as, monkeypatch, tmp_path):
    monkeypatch.setenv("CROSSTIE_CACHE", str(tmp_path))

    class Lacking(ReferenceDevice):
        def kernels(self, node):
            return Refusal("it has no turntable") if node.op.name == "rope" else super().kernels(node)

    cases = ("rope", "rms_norm", "linear/dtype=f16", "cached_attention", "embed", "strided_copy")
    certificate = certify(Lacking("lacking"), Options(cases=cases, supervised=False))
    fallbacks = str(plan_as(certificate, "--json")["fallbacks"])
    assert "no turntable" in fallbacks and "rms_norm" not in fallbacks and "linear" not in fallbacks
