"""onnxruntime's settings. One that only tunes onnxruntime is reported, and any other that would be lost is refused."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any, NoReturn

from crosstie.plugins.onnx.errors import OnnxError, Unsupported

_REMEDIES = {"intra_op_num_threads": "CROSSTIE_THREADS sets the threads of the whole process"}


class UnusedSetting(UserWarning):
    """A setting tunes onnxruntime's speed, memory or log, and has no effect here."""


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


def report_unused(settings: Mapping[str, Any]) -> None:
    """The warning points at the caller of the public function that calls this."""
    for name, value in settings.items():
        remedy = f"; {_REMEDIES[name]}" if name in _REMEDIES else ""
        message = f"onnxruntime's setting {name}={getattr(value, 'name', value)} has no effect in crosstie{remedy}"
        warnings.warn(message, UnusedSetting, stacklevel=3)


def _changed(given: Any, usual: Any) -> dict[str, Any]:
    found = {each.name: getattr(given, each.name) for each in fields(usual) if each.init}
    return {name: value for name, value in found.items() if value != getattr(usual, name)}


@dataclass(slots=True)
class SessionOptions:
    """onnxruntime's, with its defaults."""

    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    enable_profiling: bool = False
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        if not key.endswith((".allow_spinning", ".disable_prepacking")):
            raise Unsupported(f"onnxruntime's setting {key} is not supported")
        self._entries[key] = value

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise Unsupported(f"{path} holds operators for onnxruntime, which crosstie cannot run")


_REFUSED = {
    "enable_profiling": "ct.timeline records where the time goes",
    "optimized_model_filepath": "crosstie writes no models",
    "use_deterministic_compute": "for results that do not depend on earlier runs, give padding=False",
}


def unused_session_options(options: SessionOptions | None) -> dict[str, Any]:
    if options is None:
        return {}
    if not isinstance(options, SessionOptions):
        # onnxruntime's own may hold weights and entries that cannot be read back.
        raise OnnxError(
            f"after the model, give device= or providers=, or crosstie.plugins.onnx's SessionOptions, not {options!r}"
        )
    changed = _changed(options, SessionOptions())
    if refused := [f"{name} is not supported: {remedy}" for name, remedy in _REFUSED.items() if name in changed]:
        raise Unsupported("; ".join(refused))
    return changed | options._entries


@dataclass(slots=True)
class RunOptions:
    """onnxruntime's, with its defaults."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    @property
    def terminate(self) -> bool:
        return False

    @terminate.setter
    def terminate(self, wanted: bool) -> None:
        if wanted:
            raise Unsupported("terminate is not supported: a run that has begun goes on to its end")


def unused_run_options(options: RunOptions | None) -> dict[str, Any]:
    if options is not None and not isinstance(options, RunOptions):
        raise OnnxError(f"the options of a run must be crosstie.plugins.onnx's RunOptions, not {options!r}")
    return {} if options is None else _changed(options, RunOptions())


def set_default_logger_severity(severity: int) -> None:
    """crosstie has no such log, so this only says that."""
    report_unused({"default_logger_severity": severity})
