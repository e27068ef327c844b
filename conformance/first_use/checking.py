"""Tests the nodes of a user's own graph."""

import atexit
import functools
import os
import sys
from collections.abc import Mapping, Sequence

from crosstie.conformance.first_use.cutting import weight_of
from crosstie.conformance.first_use.lifted_nodes import LiftedNode, lift
from crosstie.conformance.harness import attachments
from crosstie.conformance.harness.catalogue import Case, Stage, catalogue, families, parse
from crosstie.conformance.harness.launching import UNJUDGED, blamed_tags
from crosstie.conformance.harness.trials import ORACLE_FAILED
from crosstie.conformance.running.session import Options, Session, opener_of, repeating
from crosstie.conformance.running.supervisor import CannotReopen, Opener, Pool, ProcessWorker, Worker
from crosstie.core.contract import certificates
from crosstie.core.contract.certificates import FAILURES, Check, Result
from crosstie.core.contract.device import Device
from crosstie.core.errors import DeviceError
from crosstie.core.graph import Node
from crosstie.core.system import after_fork, usable_cores

_PLAIN_CASES = ("map_layout", "copy", "reduce", "matmul")
_LINGER_SECONDS = 6.0
"""A worker waits this long for the next check, so that a run of small programs starts only one."""
_MOST_WORKERS, _BYTES_PER_WORKER = 12, 6 << 30
_lingering: dict[Device, tuple[object, Pool]] = {}
_warn_once = functools.cache(certificates.warn)


def relatives(device: Device, failures: Sequence[Result]) -> list[Case]:
    """Quick cases of the ops that failed. Their passes keep the class that is disabled narrow."""
    checks = (check for result in failures for check in result.checks if check.outcome in FAILURES)
    ops = {tag[3:] for check in checks for tag in check.tags.split() if tag.startswith("op:")}
    return [
        each
        for each in catalogue(device, quick=True)
        if each.family.stage is Stage.OPS and ops & {*each.feature.split()}
    ]


def _surroundings() -> object:
    """A worker has these as they were when it started."""
    return dict(os.environ), list(sys.path)


@atexit.register
def _end_workers() -> None:
    for device in list(_lingering):
        _end_worker(device)


def _end_worker(device: Device) -> None:
    _, pool = _lingering.pop(device)
    pool.close()


# A child must leave its parent's workers alone.
after_fork(_lingering.clear)


def _pool(device: Device, opener: Opener | None) -> Pool:
    if opener is None:
        return Pool([Worker(device)])
    if device in _lingering and _lingering[device][0] != _surroundings():
        _end_worker(device)
    if device not in _lingering:
        count = max(min(usable_cores() * 3 // 4, device.free_memory() // _BYTES_PER_WORKER, _MOST_WORKERS), 1)
        workers = [ProcessWorker(device, opener, Options.timeout, _LINGER_SECONDS) for _ in range(count)]
        _lingering[device] = _surroundings(), Pool(workers)
    return _lingering[device][1]


def _run(device: Device, opener: Opener | None, cases: Sequence[Case], known: Sequence[Result] = ()) -> Session:
    session = Session(device, _pool(device, opener), shrinks=False)
    session.results |= {result.case: result for result in known}
    try:
        session.run(cases, title=f"First use: checking {device}")
        if failures := [result for result in session.results.values() if result.outcome in FAILURES]:
            others = [parse(case) for case in _PLAIN_CASES]
            session.run([*relatives(device, failures), *others], title=f"Narrowing a fault of {device}")
            if all(session.results[case].outcome == "crash" for case in _PLAIN_CASES):
                # The fault is outside the kernels, in the compiler say, so nothing is held against them.
                raise DeviceError(f"{device} cannot run any kernel: {session.results[_PLAIN_CASES[0]].message}")
            session.retest_failures()
    except BaseException as error:
        if device in _lingering:
            _end_worker(device)
        if not isinstance(error, CannotReopen):
            raise
        _warn_once(f"{error}. It is tested in this process instead")
        return _run(device, None, cases, known)
    return session


def _store_and_warn(session: Session) -> None:
    """Bring the certificate up to date, and tell the user of each class that this disables."""
    device, before = session.device, certificates.load(session.device)
    run = session.store()
    known = {finding.tags for finding in before.disabled} if before else set()
    for finding in run.certificate.disabled:
        if finding.tags not in known:
            first = run.certificate.results[finding.cases[0]]
            certificates.warn(f"{device} failed a check, so {finding.tags} is disabled. To see why: {first.repeat}")
    if run.not_stored:
        _warn_once(f"the check of {device} was not stored, so the next run repeats it: {run.not_stored}")


def check_nodes(device: Device, contract: Sequence[str], nodes: Mapping[str, Node]) -> set[str]:
    """Run those promises, and the nodes given by their likenesses. Gives the likenesses that need no further check."""
    cases: dict[str, tuple[str, Case]] = {}
    portable = True
    cuts = [(key, place, each) for key, node in nodes.items() for place, each in enumerate(lift(node, device))]
    # The heaviest start first, so that all workers end at about the same time.
    for key, place, lifted in sorted(cuts, key=lambda cut: -weight_of(cut[2].node)):
        digest = f"x{key}{place}"
        portable &= attachments.put(digest, lifted)
        cases[digest] = key, families()["node"].case({"op": lifted.node.op.name, "digest": digest})
    settled = set(nodes)
    try:
        everything = [*map(parse, contract), *(case for _, case in cases.values())]
        session = _run(device, opener_of(device) if portable else None, everything)
        for digest, (key, case) in cases.items():
            result = session.results[case.id]
            if result.outcome in FAILURES:
                attachments.keep(digest)
            else:
                del session.results[case.id]
            if result.outcome not in ("pass", "unsupported") and not result.message.startswith(UNJUDGED):
                settled.discard(key)
            if result.message.startswith(ORACLE_FAILED):
                _warn_once(f"a node on {device} goes unchecked, since {result.message}")
    finally:
        for digest in cases:
            attachments.drop(digest)
    if session.results:
        _store_and_warn(session)
    return settled


def record_departure(device: Device, digest: str, node: Node, lifted: LiftedNode, fault: str) -> None:
    """Disable the class of a node that was wrong in a running program, and keep it to be retested."""
    portable = attachments.put(digest, lifted)
    attachments.keep(digest)
    case = families()["node"].case({"op": node.op.name, "digest": digest})
    check = Check(blamed_tags(node, special=True), "wrong")
    message = f"[{node.op.name}:{node.kernel}] in a running program, {fault}"
    failure = Result(case.id, case.feature, "wrong", "native", "", message, repeating(device, case.id), (check,))
    try:
        _store_and_warn(_run(device, opener_of(device) if portable else None, (), [failure]))
    finally:
        attachments.drop(digest)
