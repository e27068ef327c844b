"""Each planted fault breaks a program, the quick suite catches it, and with the certificate the program is right."""

import functools
import subprocess
import sys

import numpy as np
import pytest

import crosstie as ct
from crosstie.conformance.certify import Options, run_suite
from crosstie.conformance.harness.catalogue import catalogue
from crosstie.conformance.running.execution import Job
from crosstie.conformance.running.supervisor import Worker
from crosstie.core.contract.certificates import FAILURES
from tests.conformance.faults import FAULTS
from tests.conformance.planted import Good, open_planted
from tests.support.effort import WHOLE

IN_THE_DEFAULT_RUN = ("map_drops_its_tail", "UploadDropsOddBytes")


def outputs(fault, device, **options):
    return fault.program(device, options, np.random.default_rng(0))


def is_right(fault, device, **options):
    wanted, found = outputs(fault, ct.find_device("reference")), outputs(fault, device, **options)
    return all(np.allclose(a, b, rtol=1e-4, atol=1e-4, equal_nan=True) for a, b in zip(found, wanted, strict=True))


def breaks(fault):
    if not fault.fatal:
        try:
            return not is_right(fault, fault.devices()[0], certified=False)
        except ct.DeviceError:
            return True
    script = (
        "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import *; fault = FAULTS[{fault.name!r}];"
        "device = fault.devices()[0]; print('ready', flush=True); outputs(fault, device, certified=False)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        assert child.stdout.readline() == b"ready\n"
        try:
            return child.wait(3) != 0
        except subprocess.TimeoutExpired:
            child.kill()
            return True


@functools.cache
def ops_of_quick_cases():
    """For each quick case, the ops that it runs on a good device."""
    device, found = Good(), {}
    compile, ops = device.compile, set()
    device.compile = lambda partition: ops.update(node.op.name for node in partition.nodes) or compile(partition)
    for case in catalogue(device, quick=True):
        Worker(device).run(Job((case.id,)))
        found[case.id] = set(ops)
        ops.clear()
    return found


def quick_cases_for(fault):
    """A case that never runs the faulty op passes as it does on a good device, so it is left out."""
    op = fault.within.split()[0].removeprefix("op:")
    cases = [case for case, ops in ops_of_quick_cases().items() if op in ops]
    return {"cases": tuple(cases)} if fault.kernel and not WHOLE else {"quick": True}


def test_there_are_at_least_forty():
    assert len(FAULTS) >= 40


@pytest.mark.parametrize("name", [name for name, fault in FAULTS.items() if not fault.fatal])
def test_the_program_is_right_without_the_fault_and_wrong_with_it(name, cache):
    assert is_right(FAULTS[name], Good(), certified=False)
    assert breaks(FAULTS[name])


@pytest.mark.parametrize(
    "name", [name if name in IN_THE_DEFAULT_RUN else pytest.param(name, marks=pytest.mark.slow) for name in FAULTS]
)
def test_the_suite_catches_it_and_the_scheduler_routes_round_it(name, cache, install):
    fault = FAULTS[name]
    assert breaks(fault)
    device, peer = fault.devices()
    if fault.fatal:
        run = run_suite(functools.partial(open_planted, name), Options(**quick_cases_for(fault), jobs=2, timeout=4))
    else:
        install(device, peer)
        run = run_suite(device, Options(**quick_cases_for(fault), supervised=False))
    classes = [finding.tags for finding in run.certificate.disabled]
    assert any(result.outcome in FAILURES for result in run.results)
    assert classes
    for tags in classes:
        assert set(fault.within.split()) <= set(tags.split()), classes
    if fault.within == "device:basics":
        with pytest.raises(ct.DeviceUnavailable, match="disqualified"):
            ct.jit(lambda x: x + 1, device)(np.ones(2))
    else:
        assert is_right(fault, fault.devices()[0], check=False), classes
