from dataclasses import replace

import pytest

import crosstie as ct
from crosstie.core.contract import certificates
from crosstie.core.contract.certificates import Certificate, Feature, Finding, Identity, Result
from crosstie.core.contract.limits import Limits

MARKUP = "Card </script><img src=x onerror=alert(1)> | **9** [a](b) {{ 7 * 7 }}"


def timed(sound):
    """The sound device's certificate in the present version, with speeds."""
    rates = (40, "GB/s"), (10, "GB/s"), (500, "GFLOP/s"), (0, "")
    features = (each._replace(rate=rate, unit=unit) for each, (rate, unit) in zip(sound.features, rates, strict=True))
    return replace(sound, features=tuple(features), limits=Limits.of(ct.find_device("reference")))


@pytest.fixture
def two_machines(tmp_path):
    """A folder with the certificates of a sound device and of a faulty one."""
    rows = {"copy": "Primitives", "softmax": "Ops", "rope": "Ops", "linear Q4_0": "Weights"}
    passes = {name: Result(name, name, "pass", "native") for name in rows}
    sound = Certificate(
        Identity("cpu", "Plain processor", "kernel 1", "cc 2"),
        "cpu:0",
        date="2026-01-02T03:04:05",
        results=passes,
        features=tuple(Feature(name, group, "native", (), 12.345, "GB/s") for name, group in rows.items()),
    )
    failure = Result(
        "copy/layout=transposed", "copy", "wrong", "native", message=MARKUP, repeat="crosstie conform --case x"
    )
    limit = Finding("disabled", "layout:transposed op:copy", "it ignores a stride", (failure.case,))
    decomposed = Result("softmax", "softmax", "pass", "decomposed", message="it has no kernel for softmax")
    faulty = Certificate(
        Identity("vulkan", MARKUP, MARKUP),
        "vulkan:0",
        software=True,
        date="2026-01-03T03:04:05",
        results={failure.case: failure, "copy": passes["copy"], "softmax": decomposed},
        disabled=(limit,),
        features=(
            Feature("copy", "Primitives", "partial", (limit,)),
            Feature("softmax", "Ops", "decomposed"),
            Feature("linear Q4_0", "Weights", "unsupported", (Finding("unsupported", "", "it has no 8-bit loads"),)),
        ),
    )
    folder = tmp_path / "certificates"
    certificates.write(sound, folder / "b" / "sound.json")
    certificates.write(faulty, folder / "a" / "faulty.json")
    return folder
