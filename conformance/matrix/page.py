"""The report as one HTML page that loads nothing else."""

import base64
import hashlib
from collections import Counter
from pathlib import Path

import jinja2

from crosstie.conformance.matrix import speeds
from crosstie.conformance.matrix.report import STATUSES, Record, figure_of


def _part(suffix: str) -> str:
    return Path(__file__).with_suffix(suffix).read_text("utf-8")


def render(report: Record) -> str:
    script = _part(".js")
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    columns = range(len(report["devices"]))
    return environment.from_string(_part(".html")).render(
        report=report,
        statuses=STATUSES,
        shares=[Counter(feature["cells"][column]["status"] for feature in report["features"]) for column in columns],
        speeds=speeds,
        figure_of=figure_of,
        style=_part(".css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
