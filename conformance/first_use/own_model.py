"""Tests every node of a model, on its real weights and activations."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from shlex import join

from crosstie.conformance.cases.models import open_own_model
from crosstie.conformance.first_use.checking import relatives
from crosstie.conformance.first_use.contract_cases import CONTRACT_CASES
from crosstie.conformance.harness import attachments
from crosstie.conformance.harness.catalogue import parse
from crosstie.conformance.running.session import Options, Run, Session, in_session, opener_of
from crosstie.core.contract.certificates import FAILURES, Result
from crosstie.core.contract.device import Device


def check_model(model: str, device: Device, options: Options, seen: Callable[[Result], None]) -> Run:
    # A mistake in the model is the user's to hear of, and no failure of the device.
    open_own_model(model)
    source = str(Path(model).resolve()) if Path(model).exists() else model
    digest = "x" + hashlib.sha256(json.dumps(source).encode()).hexdigest()[:12]
    attachments.put(digest, source)
    attachments.keep(digest)
    case = parse(f"own_model/digest={digest}")

    def work(session: Session) -> None:
        session.run([*map(parse, CONTRACT_CASES), case], seen)
        result = session.results[case.id]
        if result.outcome in FAILURES:
            repeat = join(["crosstie", "conform", "--device", device.name, "--model", source])
            session.results[case.id] = result._replace(repeat=repeat)
            session.run(relatives(device, [result]), seen)

    return in_session(device, opener_of(device), options, work)
