"""Tests the nodes of a user's own graph, or of a model."""

import functools
import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from shlex import join

from crosstie.conformance.first_use.contract_cases import CONTRACT_CASES
from crosstie.conformance.first_use.lifted_nodes import LiftedNode
from crosstie.conformance.harness import attachments
from crosstie.conformance.harness.catalogue import Case, Stage, catalogue, parse
from crosstie.conformance.running.session import Options, Run, Session, in_session, opener_of
from crosstie.core.contract import certificates
from crosstie.core.contract.certificates import FAILURES, Result
from crosstie.core.contract.device import Device
from crosstie.core.errors import DeviceError
from crosstie.core.graph import Node

_PLAIN_CASES = ("map_layout", "copy", "reduce", "matmul")
_CASES_WORTH_A_WORKER = 8
_warn_once = functools.cache(certificates.warn)


def _relatives(device: Device, failures: Sequence[Result]) -> list[Case]:
    """Quick cases of the ops that failed. Their passes keep the class that is disabled narrow."""
    checks = (check for result in failures for check in result.checks if check.outcome in FAILURES)
    ops = {tag[3:] for check in checks for tag in check.tags.split() if tag.startswith("op:")}
    return [
        each
        for each in catalogue(device, quick=True)
        if each.family.stage is Stage.OPS and ops & {*each.feature.split()}
    ]


def check_nodes(device: Device, contract: Sequence[str], nodes: Mapping[str, Node]) -> None:
    lifted = {case: LiftedNode.of(node, device) for case, node in nodes.items()}
    portable = all([attachments.put(parse(case).parameters["digest"], each) for case, each in lifted.items()])
    before = certificates.load(device)

    def work(session: Session) -> None:
        session.run([parse(case) for case in (*contract, *lifted)], title=f"First use: checking {device}")
        if failures := [result for result in session.results.values() if result.outcome in FAILURES]:
            others = [parse(case) for case in _PLAIN_CASES]
            session.run([*_relatives(device, failures), *others], title=f"Narrowing a fault of {device}")
            if all(session.results[case].outcome == "crash" for case in _PLAIN_CASES):
                # The fault is outside the kernels, in the compiler say, so nothing is held against them.
                raise DeviceError(f"{device} cannot run any kernel: {session.results[_PLAIN_CASES[0]].message}")

    jobs = min(os.cpu_count() or 1, 2 if len(lifted) >= _CASES_WORTH_A_WORKER else 1)
    run = in_session(device, opener_of(device) if portable else None, Options(jobs=jobs, shrink=False), work)
    known = {finding.tags for finding in before.disabled} if before else set()
    for finding in run.certificate.disabled:
        if finding.tags not in known:
            first = run.certificate.results[finding.cases[0]]
            certificates.warn(f"{device} failed a check, so {finding.tags} is disabled. To see why: {first.repeat}")
    if run.not_stored:
        _warn_once(f"the check of {device} was not stored, so the next run repeats it: {run.not_stored}")


def check_model(model: str, device: Device, options: Options, seen: Callable[[Result], None]) -> Run:
    from crosstie.plugins.generation import load

    # A mistake in the model is the user's to hear of, and no failure of the device.
    load(model, "reference", ctx=2, must_fit=False)
    source = str(Path(model).resolve()) if Path(model).exists() else model
    digest = "x" + hashlib.sha256(json.dumps(source).encode()).hexdigest()[:12]
    attachments.put(digest, source)
    case = parse(f"own_model/digest={digest}")

    def work(session: Session) -> None:
        session.run([*map(parse, CONTRACT_CASES), case], seen)
        result = session.results[case.id]
        if result.outcome in FAILURES:
            repeat = join(["crosstie", "conform", "--device", device.name, "--model", source])
            session.results[case.id] = result._replace(repeat=repeat)
            session.run(_relatives(device, [result]), seen)

    return in_session(device, opener_of(device), options, work)
