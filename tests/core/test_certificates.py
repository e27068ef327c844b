import multiprocessing
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import crosstie as ct
from crosstie.backends.reference.device import ReferenceDevice
from crosstie.core.contract import certificates
from crosstie.core.contract.certificates import Certificate, CertificateError, Check, Feature, Finding, Identity, Result

FINDING = Finding("disabled", "dtype:bf16 op:map", "a case failed", ("cast",))
CERTIFICATE = Certificate(
    Identity("reference", "a card"),
    "reference:0",
    results={"cast": Result("cast", "map", "wrong", checks=(Check(FINDING.tags, "wrong"),))},
    disabled=(FINDING,),
    features=(Feature("map", "Primitives", "partial", (FINDING,), 1.5, "GB/s"),),
)
TEXT = certificates.dumps(CERTIFICATE).encode()


@pytest.fixture
def device(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSTIE_CACHE", str(tmp_path))
    return ReferenceDevice()


@given(st.text())
def test_any_text_survives(text):
    certificate = replace(CERTIFICATE, identity=Identity(text, '{"case": ' + text))
    assert certificates.loads(certificates.dumps(certificate)) == certificate


@given(st.integers(0, len(TEXT) - 1), st.binary(max_size=2), st.integers(0, 3))
def test_damage_never_gives_another_certificate(place, new, removed):
    try:
        found = certificates.loads(TEXT[:place] + new + TEXT[place + removed :])
    except CertificateError:
        return
    assert found == CERTIFICATE


def test_a_byte_order_mark_and_other_line_ends_change_nothing():
    assert certificates.loads(b"\xef\xbb\xbf" + TEXT.replace(b"\n", b"\r\n")) == CERTIFICATE


def test_failures_follow_a_device_to_a_new_driver_but_not_to_a_wrapper(device):
    class Wrapper(ReferenceDevice):
        pass

    certificates.update(device, lambda earlier: CERTIFICATE)
    device.info = replace(device.info, driver="newer")
    assert certificates.disabled_on(device) == (ct.Disabled(frozenset({"dtype:bf16", "op:map"}), "a case failed"),)
    assert certificates.disabled_on(Wrapper()) == ()


def test_a_failed_basic_copy_disqualifies(device):
    certificates.update(
        device, lambda earlier: replace(CERTIFICATE, disabled=(FINDING._replace(tags="device:basics"),))
    )
    with pytest.raises(ct.DeviceUnavailable, match="disqualified: a case failed.*crosstie conform"):
        certificates.disabled_on(device)


def test_a_name_cannot_lead_out_of_the_cache(device, tmp_path):
    device.backend = "../../x"
    assert certificates.path_of(device).resolve().parents[1] == tmp_path / "certificates"


def test_the_list_kept_by_hand_may_be_edited(device):
    certificates.set_by_hand(device, "op:map", True)
    (path,) = certificates.path_of(device).parent.glob("*.txt")
    path.write_text(path.read_text() + "\n  op:linear  dtype:Q4_0 \n", "utf-8-sig", newline="\r\n")
    assert certificates.by_hand(device) == ["op:map", "dtype:Q4_0 op:linear"]
    path.write_text("op:map\n")
    with pytest.raises(CertificateError, match="version 1"):
        certificates.disabled_on(device)


def _add_results(writer):
    for count in range(20):
        more = {f"{writer}-{count}": Result(f"{writer}-{count}", "map", "pass")}
        certificates.update(ReferenceDevice(), lambda old, more=more: replace(old, results={**old.results, **more}))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_that_store_together_lose_nothing(device):
    certificates.update(device, lambda earlier: CERTIFICATE)
    writers = [multiprocessing.get_context("fork").Process(target=_add_results, args=(each,)) for each in range(3)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert len(certificates.load(device).results) == 61
