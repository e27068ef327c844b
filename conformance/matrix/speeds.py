"""The speeds that certificates hold: each as a share of its device's limit, and the rows that the chart shows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from crosstie.core.contract.certificates import Certificate

Record = dict[str, Any]

CHARTED = (
    *("copy", "map", "reduce", "softmax", "cached_attention", "linear f16", "linear Q8_0", "linear Q4_K"),
    *("matmul", "prompt_linear f16", "prompt_linear Q8_0", "prompt_linear Q4_K"),
)
METHOD = (
    "Speeds are timed as a model runs: many nodes in one launch, on up to 256 MiB, which is more than caches hold. "
    "A device's limit is the best rate that it reached in that unit, on any row. "
    "The GB/s of linear bounds a model's decoding, and the GFLOP/s of prompt_linear its prompts. "
    "A speed marked † is from an older suite, which timed one small node, and predicts no model."
)


def limits_of(certificate: Certificate, cells: Iterable[Record]) -> dict[str, float]:
    """The best rate in each unit. A certificate of version 1 timed single small nodes, and so shows no limit."""
    best: dict[str, float] = {}
    for cell in cells if certificate.limits else ():
        if cell["rate"]:
            best[cell["unit"]] = max(best.get(cell["unit"], 0), cell["rate"])
    return best


def share_of(cell: Record, limits: dict[str, float]) -> float | None:
    return round(cell["rate"] / limits[cell["unit"]], 3) if cell["rate"] and limits else None


def amount(rate: float, unit: str) -> str:
    """To three digits, or the whole number."""
    return f"{rate:,.0f} {unit}" if rate >= 100 else f"{rate:.3g} {unit}"


def rate_of(cell: Record) -> str:
    return amount(cell["rate"], cell["unit"]) + ("†" if cell["share"] is None else "") if cell["rate"] else ""


def charts(report: Record) -> Iterator[tuple[Record, Sequence[tuple[str, Record]]]]:
    """Each device that has a chart, with the name and the cell of each bar."""
    features = {feature["name"]: feature for feature in report["features"]}
    for column, device in enumerate(report["devices"]):
        cells = ((name, features[name]["cells"][column]) for name in CHARTED if name in features)
        if bars := [(name, cell) for name, cell in cells if cell["share"] is not None]:
            yield device, bars


def describe_limits(device: Record) -> str:
    return " and ".join(amount(rate, unit) for unit, rate in sorted(device["speed_limits"].items()))
