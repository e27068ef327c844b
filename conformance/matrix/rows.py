"""Which rows a certificate gives the matrix, and what each means."""

import functools
import tomllib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from crosstie.conformance.evidence.features import feature_of
from crosstie.core.contract.certificates import Certificate, Feature, Result

ONNX_OPS, MODELS = "ONNX ops", "Models"
ORDER = ("Device", MODELS, "Primitives", "Ops", "Weights", "Rules", "Programs", ONNX_OPS)


@functools.cache
def _descriptions() -> dict[str, str]:
    return tomllib.loads(Path(__file__).with_name("descriptions.toml").read_text("utf-8"))


def description(name: str, group: str) -> str:
    if group == MODELS:
        return "A tiny model of this kind, run whole"
    return _descriptions().get(name) or _descriptions().get(name.rpartition(" ")[0], "")


def results_by_row(certificate: Certificate) -> dict[str, list[Result]]:
    results: dict[str, list[Result]] = defaultdict(list)
    for result in certificate.results.values():
        results[result.feature].append(result)
    return results


def _family(result: Result) -> str:
    return result.case.partition("/")[0]


def with_every_row(certificate: Certificate) -> Certificate:
    """Whole models get a group of their own, and ONNX's node tests, which the catalogue does not list, get rows."""
    results = results_by_row(certificate)

    def of_family(family: str) -> list[str]:
        return sorted(name for name, found in results.items() if any(_family(each) == family for each in found))

    models = of_family("tiny_model")
    features: list[Feature] = [
        each._replace(group=MODELS) if each.name in models else each for each in certificate.features
    ]
    features += (feature_of(name, ONNX_OPS, results[name], certificate.disabled) for name in of_family("onnx_node"))
    return replace(certificate, features=tuple(features))
