"""`ct.jit(verify=RATE)`."""

import numpy as np
import pytest

import crosstie as ct
from crosstie.conformance.first_use import verification
from crosstie.core.contract import certificates
from crosstie.plugins.architectures.tiny import write_tiny
from crosstie.plugins.cli.main import main
from tests.conformance.planted import Fault, Good
from tests.support.devices import on_devices

MAGIC = 12345.0


def trips_on_one_value(k):
    k.change(0, lambda x: np.where(x == MAGIC, 0, x))
    k.run()


def faulty():
    device = Good()
    device.fault = Fault("", None, "", lambda node: node.op.name == "cumsum", trips_on_one_value)
    return device


def program(x):
    return ct.cumulative_sum(x * 2, -1) + 1


def test_a_departure_is_corrected_disabled_and_repeatable(cache, capsys, install, conform):
    device, x = faulty(), np.float32([1, MAGIC / 2, 2])
    install(device)
    wanted = np.cumsum(x * 2) + 1
    assert (np.asarray(ct.jit(program, device)(x)) != wanted).any()
    step = ct.jit(program, device, verify=1)
    assert (np.asarray(step(x + 1)) == np.cumsum(x * 2 + 2) + 1).all() and not certificates.disabled_on(device)
    assert (np.asarray(step(x)) == wanted).all()
    assert "op:cumsum is disabled" in capsys.readouterr().err
    assert step.plan(x).fallbacks and (np.asarray(ct.jit(program, device)(x)) == wanted).all()
    retest = ("--device", "planted", "-k", "node/", "--in-process", "--no-shrink")
    assert conform(*retest)[0] == 1
    device.fault = None
    assert conform(*retest)[0] == 0 and not certificates.disabled_on(device)


def test_the_rate_is_the_share_of_nodes_that_is_checked(cache, monkeypatch):
    checked, check = [], verification.Verified._check
    monkeypatch.setattr(verification.Verified, "_check", lambda *args: checked.append(args[1]) or check(*args))
    step, x = ct.jit(program, "reference", verify=0.2), np.ones(3, np.float32)
    for _ in range(500):
        assert np.asarray(step(x)).tolist() == [3, 5, 7]
    # 300 are expected, with a deviation of 15.
    assert 180 < len(checked) < 420 and len(set(checked)) == 3


@on_devices("cpu", "openvino")
def test_state_is_written_once_and_a_good_device_keeps_all_its_kernels(device, cache):
    def advance(total, x):
        total += ct.sum(ct.tanh(x @ x.T), -1)

    x, total = np.eye(3, dtype=np.float32), ct.zeros(3, device=device)
    step = ct.jit(advance, device, verify=0.7)
    for _ in range(10):
        step(total, x)
    assert np.allclose(total, 10 * np.tanh(1)) and not certificates.disabled_on(total.device)


@pytest.mark.parametrize(
    "options, words",
    [({"verify": 2}, "0 to 1"), ({"verify": np.nan}, "0 to 1"), ({"verify": "all"}, "0 to 1")]
    + [({"verify": 1, "certified": False}, "certified=True")],
)
def test_a_rate_that_cannot_be_honoured_is_refused(options, words):
    with pytest.raises(ct.PlanError, match=words):
        ct.jit(program, "reference", **options)


def test_the_flag_keeps_a_models_tokens_right(planted, tmp_path, capsys):
    model = write_tiny(tmp_path / "tiny.gguf", "llama", "F32", layers=1)

    def tokens(device, *flags):
        with pytest.raises(SystemExit):
            main(
                [
                    "run",
                    str(model),
                    "--ids",
                    "1,2,3",
                    "-n",
                    "4",
                    "--temp",
                    "0",
                    "--ignore-eos",
                    "--device",
                    device,
                    *flags,
                ]
            )
        return capsys.readouterr().out

    planted("fused_norm_forgets_its_weight")
    assert tokens("planted") != tokens("reference") == tokens("planted", "--verify", "1")
