"""Runs ONNX models on any device. `InferenceSession` stands in for onnxruntime's, and `backend` is ONNX's interface."""

from crosstie.plugins.onnx import backend
from crosstie.plugins.onnx.errors import InvalidInput, InvalidModel, OnnxError, Unsupported
from crosstie.plugins.onnx.session import InferenceSession, NodeArg

__all__ = ["InferenceSession", "InvalidInput", "InvalidModel", "NodeArg", "OnnxError", "Unsupported", "backend"]
