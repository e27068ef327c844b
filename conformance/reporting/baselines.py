"""Earlier runs, for a new one to be compared with."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from crosstie.conformance.errors import UsageError
from crosstie.conformance.reporting import sources
from crosstie.core.contract.certificates import Identity, Result


class Baseline(NamedTuple):
    """An earlier run of one device."""

    backend: str
    description: str
    cases: Mapping[str, str]
    """Each case's outcome, or its route when it passed."""
    rates: Mapping[str, float]


def state_of(result: Result) -> str:
    return result.route if result.outcome == "pass" else result.outcome


def rates_of(results: Iterable[Result]) -> dict[str, float]:
    return {result.case: result.rate for result in results if result.rate}


def _recorded(record: Any) -> Baseline:
    backend, description, cases = record["backend"], record.get("description", ""), dict(record["cases"])
    if not all(isinstance(each, str) for each in (backend, description, *cases.values())):
        raise TypeError
    rates = {case: float(rate) for case, rate in dict(record.get("rates", {})).items()}
    return Baseline(backend, description, cases, rates)


def read_baseline(path: Path) -> list[Baseline]:
    """From a certificate, or from what `conform --json` printed."""
    try:
        if path.suffix != ".gz" and isinstance(records := json.loads(path.read_bytes()), list):
            return list(map(_recorded, records))
    except OSError as error:
        raise UsageError(f"cannot read the baseline {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"the baseline {path} is neither a certificate nor the output of `conform --json`") from None
    certificate = sources.read(path)
    cases = {case: state_of(result) for case, result in certificate.results.items()}
    # Version 1 has no limits, and timed its cases in another way.
    rates = rates_of(certificate.results.values()) if certificate.limits else {}
    return [Baseline(*certificate.identity[:2], cases, rates)]


def baseline_for(identity: Identity, baselines: Sequence[Baseline]) -> Baseline | None:
    """That of the same hardware or, failing that, of any under the same backend."""
    alike = [each for each in baselines if each.backend == identity.backend]
    return max(alike, key=lambda each: each.description == identity.description, default=None)
