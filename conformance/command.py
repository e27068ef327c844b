"""`crosstie conform`."""

import contextlib
import functools
import json
import math
import random
import re
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import crosstie as ct
from crosstie.conformance.certify import Options, Run, run_suite, select
from crosstie.conformance.errors import UsageError
from crosstie.conformance.evidence.tags import checked_tags
from crosstie.conformance.exploring import explore
from crosstie.conformance.reporting import reports
from crosstie.conformance.reporting.baselines import baseline_for, read_baseline
from crosstie.conformance.reporting.junit import junit_xml
from crosstie.conformance.reporting.text import printable
from crosstie.conformance.reporting.waivers import read_waivers
from crosstie.conformance.running.session import Interruption
from crosstie.core.contract import certificates
from crosstie.core.contract.certificates import FAILURES, Result
from crosstie.core.contract.device import Device

_SHOWN_PER_KERNEL = 4


def _option(name: str, metavar: str, help: str, *short: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(name, *short, metavar=metavar, help=help, show_default=False)
    return option


def conform(
    device: Annotated[str | None, _option("--device", "A,B", "The devices to test. By default, all present.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Run a few cases of every feature.")] = False,
    match: Annotated[
        list[str] | None,
        _option("--match", "WORDS", "Only cases with all these words; !WORD excludes. Repeatable.", "-k"),
    ] = None,
    case: Annotated[list[str] | None, _option("--case", "ID", "Run this case, listed or not. Repeatable.")] = None,
    model: Annotated[str | None, _option("--model", "MODEL", "Test this model's own nodes instead.")] = None,
    onnx: Annotated[bool, typer.Option("--onnx", help="Run ONNX's node tests instead.")] = False,
    seconds: Annotated[float | None, _option("--explore", "SECONDS", "Run random cases for this long instead.")] = None,
    seed: Annotated[int | None, _option("--seed", "N", "The seed of --explore. By default, a new one.")] = None,
    shard: Annotated[str | None, _option("--shard", "I/N", "Run part I of N of the cases.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Keep the results that the certificate holds.")] = False,
    show: Annotated[bool, typer.Option("--list", help="Print the ids of the cases, and run nothing.")] = False,
    jobs: Annotated[int, typer.Option("--jobs", "-j", min=0, max=256, help="Workers; 0 is one a core, up to 8.")] = 0,
    timeout: Annotated[float, typer.Option(min=0.1, max=86400, help="Seconds before a case counts as hung.")] = 60,
    shrink: Annotated[bool, typer.Option(help="Look for the simplest form of each failure.")] = True,
    in_process: Annotated[bool, typer.Option("--in-process", help="Use no workers, for a debugger.")] = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Print every case that does not pass.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    junit: Annotated[Path | None, _option("--junit", "FILE", "Write JUnit XML.")] = None,
    out: Annotated[
        Path | None, _option("--out", "PATH", "Copy the certificate to a file, or each to a folder.")
    ] = None,
    baseline: Annotated[
        Path | None, _option("--baseline", "FILE", "Compare with a certificate or --json output.")
    ] = None,
    slowdown: Annotated[
        float | None, _option("--slowdown", "PERCENT", "Fail when a rate is this far below the baseline's.")
    ] = None,
    waivers: Annotated[Path | None, _option("--waivers", "FILE", "Excuse the faults and cases listed here.")] = None,
    disable: Annotated[
        list[str] | None, _option("--disable", "TAGS", "Disable a class by hand, and run nothing.")
    ] = None,
    enable: Annotated[list[str] | None, _option("--enable", "TAGS", "Undo --disable.")] = None,
    ray: Annotated[str | None, _option("--ray", "ADDRESS", "Test the devices of every node of a Ray cluster.")] = None,
) -> None:
    """Test devices, and store their certificates. The status is 1 when something that a device declares fails."""
    options = Options(quick, tuple(match or ()), tuple(case or ()), jobs, timeout, shrink, not in_process)
    options = replace(options, shard=_shard(shard), resume=resume, onnx=onnx)
    if onnx and quick:
        raise UsageError("ONNX's node tests have no quick selection; take some with -k or --shard")
    own_cases = [name for name, given in (("--model", model), ("--explore", seconds)) if given is not None]
    if own_cases and (len(own_cases) > 1 or ray or show or quick or match or case or shard or resume or onnx):
        others = "--quick, -k, --case, --list, --shard, --resume, --onnx, --ray"
        raise UsageError(f"--model and --explore each choose their own cases on this machine; leave out {others}")
    if seed is not None and seconds is None:
        raise UsageError("--seed is for --explore; the data of any other case follows from its id")
    if seconds is not None and not 0 < seconds < math.inf:
        raise UsageError(f"--explore takes a number of seconds above 0, not {seconds}")
    if slowdown is not None and not (baseline and 0 <= slowdown < 100):
        raise UsageError("--slowdown takes a percentage from 0 to below 100, and needs --baseline")
    if disable or enable:
        if not device or ray:
            raise UsageError("--disable and --enable need --device, on this machine")
        _set_by_hand(ct.find_devices(device), disable or [], enable or [])
        return
    if show:
        print("\n".join(dict.fromkeys(each.id for one in _devices(device) for each in select(one, options))))
        return
    excuses = read_waivers() + (read_waivers(waivers) if waivers else [])
    before = read_baseline(baseline) if baseline else []
    for path in filter(None, (junit, out)):
        if not path.parent.is_dir() or (path is junit and path.is_dir()):
            raise UsageError(
                f"cannot write {path}: " + ("it is a folder" if path.is_dir() else "its folder does not exist")
            )
    done: list[reports.Report] = []
    lost: list[str] = []
    started = time.monotonic()

    def add(name: str, run: Run) -> None:
        nonlocal started
        earlier = baseline_for(run.certificate.identity, before)
        if baseline and earlier is None:
            certificates.warn(f"the baseline {baseline} has nothing for {run.certificate.identity.backend}")
        done.append(reports.Report(name, run, time.monotonic() - started, excuses, earlier, slowdown))
        started = time.monotonic()
        if not as_json:
            print("\n".join(map(printable, done[-1].lines())), flush=True)

    runs = (
        _explored(device, options, seconds, seed, verbose) if seconds else _runs(device, options, model, ray, verbose)
    )
    with _stopping_on_sigterm() as signals:
        try:
            for name, run in runs:
                if isinstance(run, ct.Error):
                    lost.append(f"{name} could not be tested: {run}")
                else:
                    add(name, run)
        except KeyboardInterrupt as stop:
            if isinstance(stop, Interruption):
                add(stop.run.certificate.device, stop.run)
            _write(done, as_json, junit, out)
            raise typer.Exit(128 + (signals[0] if signals else signal.SIGINT)) from None
    if not (own_cases or onnx) and (skipped := reports.never_run(done)):
        families = Counter(each.partition("/")[0] for each in skipped)
        listed = ", ".join(f"{name} ({count})" for name, count in families.items())
        print(f"No device here ran {len(skipped)} of the cases: {listed}", file=sys.stderr)
    _write(done, as_json, junit, out)
    _finish(done, lost)


def _shard(text: str | None) -> tuple[int, int]:
    parts = re.fullmatch(r"(\d{1,9})/(\d{1,9})", "1/1" if text is None else text.strip())
    if not parts:
        raise UsageError(f"a shard is I/N, as in 2/8, not {text!r}")
    return int(parts[1]), int(parts[2])


@contextlib.contextmanager
def _stopping_on_sigterm() -> Iterator[list[int]]:
    """The signal acts as Ctrl-C does, once. Gives those that have come."""
    received: list[int] = []

    def stop(number: int, frame: object) -> None:
        received.append(number)
        if len(received) == 1:
            raise KeyboardInterrupt

    earlier = signal.signal(signal.SIGTERM, stop)
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _explored(
    names: str | None, options: Options, seconds: float, seed: int | None, verbose: bool
) -> Iterator[tuple[str, Run | ct.Error]]:
    seed = random.randrange(10**6) if seed is None else seed
    print(f"Exploring with --seed {seed}", file=sys.stderr, flush=True)
    for device in _devices(names):
        yield device.name, explore(device, seconds, seed, options, _printer(verbose))


def _devices(names: str | None) -> Sequence[Device]:
    return ct.find_devices(names) if names is not None else [each.device for each in ct.devices() if each.device]


def _runs(
    names: str | None, options: Options, model: str | None, ray: str | None, verbose: bool
) -> Iterator[tuple[str, Run | ct.Error]]:
    if ray:
        from crosstie.plugins.remote import on_every_device

        yield from on_every_device(
            ray, functools.partial(run_suite, options=options), names.split(",") if names else []
        )
    elif model:
        from crosstie.conformance.first_use.own_model import check_model

        for device in ct.find_devices(names):
            yield device.name, check_model(model, device, options, _printer(verbose))
    else:
        for device in _devices(names):
            try:
                yield device.name, run_suite(device, options, _printer(verbose or bool(options.cases)))
            except ct.DeviceUnavailable as error:
                yield device.name, error


def _printer(verbose: bool) -> Callable[[Result], None]:
    """Shows failures as they come, a few for each kernel, since one fault fails many cases."""
    shown: Counter[str] = Counter()

    def show(result: Result) -> None:
        kind = result.message.partition("]")[0] if result.message.startswith("[") else result.case.partition("/")[0]
        shown[kind] += result.outcome in FAILURES
        failed = result.outcome in FAILURES and shown[kind] <= _SHOWN_PER_KERNEL
        if failed or (verbose and result.outcome != "pass"):
            print(reports.line(result), file=sys.stderr, flush=True)

    return show


def _set_by_hand(devices: Sequence[Device], disable: Sequence[str], enable: Sequence[str]) -> None:
    for device in devices:
        for tags in [checked_tags(each, device) for each in disable]:
            certificates.set_by_hand(device, tags, True)
            print(f"{device}: disabled {tags}")
        for tags in (" ".join(sorted(each.replace(",", " ").split())) for each in enable):
            if tags.lower() not in (known := {each.lower(): each for each in certificates.by_hand(device)}):
                raise UsageError(
                    f"{tags!r} is not among what is disabled by hand on {device}: {list(known.values())}. "
                    "What failed a case is enabled by passing it"
                )
            certificates.set_by_hand(device, known[tags.lower()], False)
            print(f"{device}: enabled {tags}")


def _write(done: Sequence[reports.Report], as_json: bool, junit: Path | None, out: Path | None) -> None:
    if as_json:
        print(json.dumps([report.as_json() for report in done]))
    if junit:
        junit.write_bytes(junit_xml(done))
    for place, report in enumerate(done) if out else ():
        assert out is not None
        name = f"{report.run.certificate.identity.backend}-{place}.json"
        certificates.write(report.run.certificate, out / name if out.is_dir() or len(done) > 1 else out)


def _finish(done: Sequence[reports.Report], lost: list[str]) -> None:
    lost += [
        f"the results for {each.device} were not stored: {each.run.not_stored}" for each in done if each.run.not_stored
    ]
    if lost:
        raise ct.Error("\n".join(lost))
    if any(report.failed for report in done):
        raise typer.Exit(1)
