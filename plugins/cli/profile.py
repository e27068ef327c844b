"""`crosstie profile`."""

import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

import crosstie as ct
from crosstie.plugins.cli import onnx_models, values
from crosstie.plugins.cli.options import AsJson, ModelOptions, note, takes_a_model
from crosstie.plugins.cli.peak import Peak, measure_peak
from crosstie.plugins.cli.ranking import Row, ranked

Workload = Callable[[ModelOptions], Callable[[], object]]
"""Loads the model with some options, and gives the call to be timed."""
_MOST_VARIANTS = 8
_TIMELINE_VERSION = 1


def _of_trace(path: Path) -> list[Row]:
    try:
        trace = json.loads(path.read_bytes())
        if trace["otherData"]["version"] > _TIMELINE_VERSION:
            raise values.UsageError(f"{path} is a timeline from a later crosstie; upgrade to read it")
        if not trace["otherData"]["complete"]:
            note("The timeline filled up, so the last launches are not counted.")
        return ranked(trace)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise values.UsageError(f"{path} is not a timeline that --trace or ct.timeline wrote") from None


def _timed(run: Callable[[], object]) -> list[Row]:
    run()
    with tempfile.TemporaryDirectory() as folder:
        with ct.timeline(path := Path(folder, "timeline.json")):
            run()
        return _of_trace(path)


def _variants(workload: Workload, options: ModelOptions, op: str) -> Iterator[Row]:
    """The op's time as it runs now, and then with its busiest kernel disabled, until it has no kernel of its own."""
    for turn in range(_MOST_VARIANTS):
        rows = _timed(workload(options))
        found = [row for row in rows if row.op == op]
        # An op that a rule makes is gone once its kernels are, which only ends the list.
        if not found and turn == 0:
            raise values.UsageError(
                f"--variants takes one of {', '.join(sorted({row.op for row in rows}))}, not {op!r}"
            )
        yield from found
        native = [row for row in found if row.route == "native"]
        if not native:
            return
        name, _, kernel = max(native[0].kernels, key=native[0].kernels.__getitem__).partition("/")
        options = replace(options, disable=[*(options.disable or ()), f"op:{name},kernel:{kernel}"])


def _table(rows: Sequence[Row], peaks: dict[str, Peak], total: float) -> Iterator[str]:
    def cells(row: Row) -> list[str]:
        rates = (f"{work / row.seconds / 1e9:,.1f}" if work and row.seconds else "" for work in (row.bytes, row.flops))
        limit = f"{row.share_of(peaks[row.device]):.0%}" if row.device in peaks and row.bytes else ""
        kernels = ", ".join(sorted(row.kernels, key=lambda name: -row.kernels[name]))
        figures = [f"{row.seconds * 1e3:,.2f}", f"{row.seconds / total:.0%}", f"{row.launches:,}"]
        route = f"{row.route}: {kernels}" if row.route else kernels
        return [row.op, row.device, *figures, f"{row.bytes / 1e6:,.1f}", *rates, limit, route]

    lines = [["op", "device", "ms", "time", "launches", "MB", "GB/s", "GFLOP/s", "of limit", "route"]]
    lines += map(cells, rows)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        yield "  ".join(map("{:{}{}}".format, line, "<<>>>>>>><", widths)).rstrip()


def _show(rows: Sequence[Row], peaks: dict[str, Peak], as_json: bool) -> None:
    if as_json:
        shares = [row.share_of(peaks[row.device]) if row.device in peaks else None for row in rows]
        ops = [asdict(row) | {"share_of_limit": share} for row, share in zip(rows, shares, strict=True)]
        print(json.dumps({"limits": {name: peak._asdict() for name, peak in peaks.items()}, "ops": ops}))
        return
    for name, peak in peaks.items():
        print(f"{name} reaches {peak.bytes / 1e9:,.1f} GB/s and, in f32, {peak.flops / 1e9:,.1f} GFLOP/s.")
    print("\n".join(_table(rows, peaks, sum(row.seconds for row in rows) or 1)))


def _profile(workload: Workload, options: ModelOptions, variants: str | None, no_limits: bool, as_json: bool) -> None:
    rows: list[Row] = []
    try:
        for row in _variants(workload, options, variants) if variants else _timed(workload(options)):
            rows.append(row)
    except ct.PlanError:
        # Disabling a primitive's last kernel leaves no route under --strict.
        if not rows:
            raise
    _show(rows, {} if no_limits else {device.name: measure_peak(device) for device in options.devices()}, as_json)


def _of_onnx(model: onnx_models.Loaded, variants: str | None, no_limits: bool, as_json: bool) -> None:
    def workload(options: ModelOptions) -> Callable[[], object]:
        session = model.session if options is model.options else onnx_models.open_session(options)
        return lambda: session.run(None, model.feed)

    model.note_made_up()
    _profile(workload, model.options, variants, no_limits, as_json)


@onnx_models.or_for_onnx(_of_onnx)
@takes_a_model
def profile(
    options: ModelOptions,
    prompt: Annotated[int, Option("-p", "--prompt", metavar="N", min=1, help="Prompt tokens.")] = 1,
    tokens: Annotated[int, Option("-n", "--tokens", metavar="N", min=1, help="Tokens to generate.")] = 16,
    variants: Annotated[str | None, Option(metavar="OP", help="Time this op's kernels side by side.")] = None,
    no_limits: Annotated[bool, Option("--no-limits", help="Do not measure the devices' limits.")] = False,
    as_json: AsJson = False,
) -> None:
    """Rank a model's time by op. MODEL may also be a .json timeline of any program."""

    def workload(options: ModelOptions) -> Callable[[], object]:
        engine = options.load(least_ctx=prompt + tokens + 1, needs_text=False)
        engine.reuse = False
        ids = np.random.default_rng(0).integers(0, engine.vocabulary, prompt).tolist()

        def generate() -> None:
            engine.submit(ids, tokens, stop=(), ignore_eos=True)
            while engine.busy:
                engine.step()

        return generate

    if not options.model.lower().endswith(".json"):
        return _profile(workload, options, variants, no_limits, as_json)
    if variants or (prompt, tokens) != (1, 16) or options != ModelOptions(options.model, options.device):
        raise values.UsageError("a timeline has already run, so it takes only --device, for the limits, and --json")
    rows = _of_trace(Path(options.model))
    devices = options.devices() if options.device and not no_limits else ()
    _show(rows, {device.name: measure_peak(device) for device in devices}, as_json)
