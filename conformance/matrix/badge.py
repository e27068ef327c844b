"""The report as a badge, with a line for each device."""

from xml.etree import ElementTree

from crosstie.conformance.matrix.report import Record, failed
from crosstie.conformance.reporting.text import printable

_HEIGHT, _LETTER, _MARGIN = 20, 7, 6
_GREY, _GREEN, _RED = "#444c56", "#146c43", "#b5231c"


def _outcome(device: Record) -> tuple[str, str]:
    passes, failures = device["counts"]["pass"], failed(device["counts"])
    if device["disqualified"]:
        return "disqualified", _RED
    if failures:
        return f"{failures:,} failed, {passes:,} passed", _RED
    return f"{passes:,} passed", _GREEN if passes else _GREY


def render(report: Record) -> str:
    lines = [(printable(f"crosstie {device['label']}"), *_outcome(device)) for device in report["devices"]]
    left, right = (max(len(line[side]) for line in lines) * _LETTER + 2 * _MARGIN for side in (0, 1))
    size = {"width": str(left + right), "height": str(len(lines) * _HEIGHT)}
    font = {"font-family": "monospace", "font-size": "11.5"}
    root = ElementTree.Element("svg", size | font, xmlns="http://www.w3.org/2000/svg", role="img")
    ElementTree.SubElement(root, "title").text = "; ".join(f"{name}: {words}" for name, words, _ in lines)
    for number, (name, words, colour) in enumerate(lines):
        top = number * _HEIGHT
        for x, width, text, fill in ((0, left, name, _GREY), (left, right, words, colour)):
            ElementTree.SubElement(root, "rect", x=str(x), y=str(top), width=str(width), height=str(_HEIGHT), fill=fill)
            ElementTree.SubElement(root, "text", x=str(x + _MARGIN), y=str(top + 14), fill="#fff").text = text
    return ElementTree.tostring(root, "unicode") + "\n"
