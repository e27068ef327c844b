"""The report as Markdown."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from crosstie.conformance.matrix import speeds
from crosstie.conformance.matrix.report import STATUSES, Record, failed, figure_of
from crosstie.conformance.reporting.text import printable

_BAR = 20


def _text(words: str) -> str:
    """Words from a driver, which must stay words. An underscore inside a word is no markup."""
    words = " ".join(printable(words).split())
    return re.sub(r"[\\`*\[\]<>|&~#$!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", words)


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> Iterator[str]:
    header = list(header)
    for row in (header, ["---"] * len(header), *rows):
        yield f"| {' | '.join(row)} |"
    yield ""


def _device(device: Record) -> list[str]:
    notes = " **(software driver)**" if device["software"] else ""
    notes += " **(disqualified)**" if device["disqualified"] else ""
    return [
        _text(device["label"]),
        _text(device["description"]) + notes,
        _text(", ".join(filter(None, (device["driver"], device["compiler"])))),
        _text(device["date"][:10]),
        f"{device['counts']['pass']:,}",
        f"{failed(device['counts']):,}",
    ]


def _row(feature: Record) -> Iterator[str]:
    yield _text(feature["name"])
    for cell in feature["cells"]:
        words = f"{STATUSES[cell['status']].symbol} {cell['status']}", figure_of(feature, cell)
        yield _text(", ".join(filter(None, words)))


def _limits(report: Record, column: int) -> Iterator[str]:
    limits: dict[tuple[str, ...], list[str]] = defaultdict(list)
    failures: dict[str, Record] = {}
    for feature in report["features"]:
        cell = feature["cells"][column]
        failures |= {each["case"]: each for each in cell["failures"]}
        for limit in cell["limits"]:
            untagged = f"such as {limit['cases'][0]}" if cell["status"] == "partial" and limit["cases"] else "all"
            limits[" ".join(limit["tags"]) or untagged, limit["status"], limit["reason"]].append(feature["name"])
    if limits or failures:
        yield from (f"### {_text(report['devices'][column]['label'])}", "")
    if limits:
        rows = (map(_text, (", ".join(dict.fromkeys(names)), *limit)) for limit, names in limits.items())
        yield from _table(("Features", "Work", "Is", "Because"), rows)
    if failures:
        rows = (map(_text, (f["case"], f["outcome"], f["message"], f["repeat"])) for f in failures.values())
        yield from _table(("Failing case", "Outcome", "What happened", "To repeat it"), rows)


def _chart(report: Record) -> Iterator[str]:
    def bar(name: str, cell: Record) -> list[str]:
        return [_text(name), _text(speeds.rate_of(cell)), f"{'█' * round(_BAR * cell['share'])} {cell['share']:.0%}"]

    yield from ("## Speed", "", _text(speeds.METHOD), "")
    for device, bars in speeds.charts(report):
        yield from (f"**{_text(device['label'])}** reaches {_text(speeds.describe_limits(device))}.", "")
        yield from _table(("Feature", "Speed", "Share of the limit"), itertools.starmap(bar, bars))


def _lines(report: Record) -> Iterator[str]:
    yield from ("# Capability matrix", "")
    yield from ("What each device did in the conformance suite. `crosstie matrix` writes this from certificates.", "")
    yield from (f"- **{_text(each['label'])}**: {_text(each['verdict'])}" for each in report["devices"])
    yield ""
    header = ("Column", "Device", "Driver and compiler", "Tested", "Cases passed", "Failed")
    yield from _table(header, map(_device, report["devices"]))
    yield from _table(("Mark", "Meaning"), ((f"{mark} {name}", meaning) for name, (mark, meaning) in STATUSES.items()))
    labels = [_text(device["label"]) + (" (software)" if device["software"] else "") for device in report["devices"]]
    if limits := [line for column in range(len(labels)) for line in _limits(report, column)]:
        yield from ("## Limits and failures", "", *limits)
    if any(cell["rate"] for feature in report["features"] for cell in feature["cells"]):
        yield from _chart(report)
    for group, features in itertools.groupby(report["features"], lambda feature: feature["group"]):
        yield from (f"## {_text(group)}", "")
        yield from _table(("Feature", *labels), map(_row, features))


def render(report: Record) -> str:
    return "\n".join(_lines(report))
