"""What keeps a class disabled from one run to the next, and what must never disable one."""

import pytest

from crosstie.conformance.evidence.merging import merged
from crosstie.core.contract import certificates
from crosstie.core.contract.certificates import Check, Result
from crosstie.plugins.architectures.tiny import write_tiny
from tests.conformance.faults import FAULTS
from tests.conformance.planted import Fault, Good

HERE = ("--in-process", "--no-shrink")
EXTREMES = ("--case", "softmax_of_extremes/n=37", *HERE)
UPLOAD = ("--device", "planted", "--case", "upload_writes_its_region_alone", *HERE)


def disabled_ops(device):
    return {tag for each in certificates.disabled_on(device) for tag in each.tags if tag.startswith("op:")}


def scaling(factor, hits):
    def kernel(k):
        k.run()
        k.write(k.result() * factor)

    return Fault("scaling", None, "", hits, kernel)


def test_a_good_card_does_not_clear_its_faulty_twin(cache, install, conform):
    faulty, good = Good(simulation := Good().simulation), Good(simulation)
    faulty.fault = FAULTS["softmax_skips_the_maximum"]
    install(faulty, good)
    assert conform("--device", f"{faulty},{good}", *EXTREMES)[0] == 1
    assert conform("--device", good, *EXTREMES)[0] == 0
    assert disabled_ops(faulty) == {"op:softmax"}
    faulty.fault = None
    assert conform("--device", faulty, *EXTREMES)[0] == 0
    assert not disabled_ops(faulty)


def test_a_class_outlasts_a_disqualification_and_a_new_driver(planted, conform, monkeypatch):
    device = planted("softmax_skips_the_maximum")
    conform("--device", "planted:0", *EXTREMES)
    with monkeypatch.context() as patch:
        patch.setattr(device, "upload", lambda source, target, blocking=True: None)
        assert "DISQUALIFIED" in conform(*UPLOAD)[1]
    planted("softmax_skips_the_maximum", driver="2")
    assert conform(*UPLOAD)[0] == 0
    assert disabled_ops(device) == {"op:softmax"}


def test_a_failure_that_names_no_class_keeps_the_old_one(cache):
    device, wrong = Good(), Result("softmax", "softmax", "wrong", checks=(Check("kernel:plain op:softmax", "wrong"),))
    later = merged(merged(None, device, [wrong]), device, [Result("softmax", "softmax", "crash")])
    assert [each.tags for each in later.disabled] == ["kernel:plain op:softmax"]


@pytest.mark.slow
def test_a_model_shows_all_its_faulty_kernels_and_they_outlast_its_file(planted, conform, tmp_path):
    device, model = planted(), write_tiny(tmp_path / "tiny.gguf", "llama", "F32", layers=1)

    def on_prompts(node):
        return node.op.name in ("embed", "paged_attention") and node.outputs[0].size >= 16 * 64

    device.fault = scaling(1.5, on_prompts)
    assert conform("--device", "planted", "--model", model, *HERE)[0] == 1
    assert disabled_ops(device) == {"op:embed", "op:paged_attention"}
    model.unlink()
    assert "cannot be loaded" in conform("--device", "planted", "-k", "own_model", "-v", *HERE)[2]
    assert disabled_ops(device) == {"op:embed", "op:paged_attention"}


@pytest.mark.slow
def test_one_wrong_step_fails_a_model_without_experts(planted, conform):
    device, steps = planted(), []

    def last_logits(node):
        if (
            node.op.name != "linear"
            or node.outputs[0].shape[0] > 1
            or node.outputs[0].shape[-1] < 256
            or node.outputs[1:]
        ):
            return False
        steps.append(node)
        return len(steps) % 3 == 0

    device.fault = scaling(0.5, last_logits)
    assert conform("--device", "planted", "--case", "tiny_model", *HERE)[0] == 1


@pytest.mark.parametrize(
    "case",
    [
        "attention_keeps_its_bits/last=600",
        "delta_rule_keeps_its_bits/size=0",
        "replay_equals_one_node_at_a_time/size=0",
        "tiny_model/architecture=lama",
    ],
)
def test_a_case_that_no_device_could_pass_is_the_users_mistake(case, planted, conform):
    device = planted()
    status, _, err = conform("--device", "planted", "--case", case, *HERE)
    assert status == 1 and "not a valid case" in err
    assert case not in certificates.load(device).results and not certificates.disabled_on(device)


def test_an_unlisted_promise_still_finds_a_fault(planted, conform):
    device = planted("bits_depend_on_the_batch")
    assert conform("--device", "planted", "--case", "linear_rows_keep_their_bits/k=96", *HERE)[0] == 1
    assert disabled_ops(device) == {"op:linear"}


def test_such_a_case_leaves_a_certificate_that_holds_it(planted, conform):
    device, case = planted(), "delta_rule_keeps_its_bits/size=0"
    held = Result(case, "batch_invariance", "crash", checks=(Check("mode:invariant op:gated_delta", "crash"),))
    certificates.update(device, lambda _: merged(None, device, [held]))
    assert disabled_ops(device) == {"op:gated_delta"}
    assert conform("--device", "planted", "-k", "delta_rule_keeps_its_bits size=0", *HERE)[0] == 0
    assert not disabled_ops(device)
