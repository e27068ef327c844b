"""Finds certificates, merges those of one device, and keeps compact copies."""

import gzip
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from crosstie.conformance.reporting.text import printable
from crosstie.core.cache import write_atomically
from crosstie.core.contract import certificates
from crosstie.core.contract.certificates import FAILURES, Certificate, CertificateError, Feature, Result
from crosstie.core.contract.certificates import read as read

_SUFFIXES = (".json", ".json.gz")


def files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if not path.is_dir():
            yield path
        elif found := sorted(each for each in path.rglob("*") if each.name.endswith(_SUFFIXES)):
            yield from found
        else:
            raise CertificateError(f"{path} holds no certificate (*.json or *.json.gz)")


def _telling_result(result: Result) -> tuple[bool, bool]:
    return result.outcome in FAILURES, result.outcome != "not run"


def _telling_feature(feature: Feature) -> tuple[int, bool, int]:
    failures = sum(limit.status == "disabled" for limit in feature.limits) + (feature.status == "disabled")
    return failures, feature.status != "untested", len(feature.limits)


def _loss(old: Certificate, new: Certificate) -> str:
    """Words for a run that a much smaller one replaces, such as the check on first use."""
    if 2 * len(new.results) >= len(old.results):
        return ""
    return (
        f"{printable(old.identity.description)} has {len(old.results):,} cases from {printable(old.date[:10])}, "
        f"but the certificate that replaces those has only {len(new.results):,}"
    )


def _merged(runs: Sequence[Certificate]) -> Certificate:
    """Runs of the latest code count. Among those, a failure anywhere beats a pass, and a test beats none."""
    runs = sorted(runs, key=lambda run: (run.date, run.identity), reverse=True)
    outdated = [run for run in runs if run.identity != runs[0].identity]
    runs = [run for run in runs if run.identity == runs[0].identity]
    results: dict[str, list[Result]] = defaultdict(list)
    features: dict[str, list[Feature]] = defaultdict(list)
    for run in runs:
        for result in run.results.values():
            results[result.case].append(result)
    for run in sorted(runs, key=lambda run: run.counts["not run"] - len(run.results)):
        for feature in run.features:
            features[feature.name].append(feature)
    merged = replace(
        runs[0],
        results={case: max(found, key=_telling_result) for case, found in results.items()},
        features=tuple(max(found, key=_telling_feature) for found in features.values()),
        disabled=tuple(dict.fromkeys(finding for run in runs for finding in run.disabled)),
    )
    for loss in filter(None, (_loss(run, merged) for run in outdated)):
        certificates.warn(loss)
    return merged


def _column(certificate: Certificate) -> tuple[str, ...]:
    return certificate.identity[:4]


def merge(found: Iterable[Certificate]) -> list[Certificate]:
    """One certificate for each backend, hardware, driver and compiler, with software drivers last."""
    columns: dict[tuple[str, ...], list[Certificate]] = defaultdict(list)
    for certificate in found:
        columns[_column(certificate)].append(certificate)
    return sorted(map(_merged, columns.values()), key=lambda each: (each.software, _column(each)))


def keep(certificate: Certificate, folder: Path) -> None:
    """Store what the report needs: the same certificate, compressed, without the tags of each case."""
    results = {case: result._replace(tags="", checks=()) for case, result in certificate.results.items()}
    words = re.findall("[a-z0-9]+", " ".join(_column(certificate)[:2]).lower())
    name = f"{'-'.join(words)[:40]}-{hashlib.sha256(repr(_column(certificate)).encode()).hexdigest()[:6]}.json.gz"
    if (folder / name).exists() and (loss := _loss(read(folder / name), certificate)):
        raise CertificateError(f"{folder / name} was left as it is: {loss}. Run the whole suite, or delete that file")
    text = certificates.dumps(replace(certificate, results=results))
    write_atomically(folder / name, gzip.compress(text.encode(), mtime=0))
