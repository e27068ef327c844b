"""Runs ONNX models on any device. `InferenceSession` stands in for onnxruntime's, and `backend` is ONNX's interface."""

from crosstie.plugins.onnx import backend
from crosstie.plugins.onnx.binding import IOBinding, OrtValue
from crosstie.plugins.onnx.errors import InvalidInput, InvalidModel, OnnxError, Unsupported
from crosstie.plugins.onnx.providers import get_available_providers, get_device
from crosstie.plugins.onnx.session import InferenceSession, NodeArg
from crosstie.plugins.onnx.settings import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    UnusedSetting,
    set_default_logger_severity,
)

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidInput",
    "InvalidModel",
    "NodeArg",
    "OnnxError",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "Unsupported",
    "UnusedSetting",
    "backend",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]
