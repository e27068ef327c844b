"""ONNX models, beside a peer that reads the same files: OpenVINO for `openvino`, and otherwise onnxruntime's processor.

A row gives our microseconds a run, the peer's, and the second over the first. Each first output is checked against the
peer's. Exporting BERT, ResNet-50 and ViT needs torch, transformers and onnxscript.
"""

import argparse
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from onnx_models import MODELS, Feed
from side_by_side import Table, parse

from crosstie.plugins.onnx import InferenceSession


def onnxruntime_run(path: Path, threads: int, feed: Feed) -> Callable[[], Any]:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    return functools.partial(onnxruntime.InferenceSession(path, settings).run, None, feed)


def openvino_run(path: Path, threads: int, feed: Feed) -> Callable[[], Any]:
    """In f32, as ours is. OpenVINO's own default may be bf16."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    return functools.partial(openvino.Core().compile_model(path, "CPU", settings), feed)


def compare(device: str, options: argparse.Namespace) -> None:
    table = Table(device, options.rounds, options.threads == 1)
    for name, model in MODELS.items():
        if not any(word in name for word in options.only):
            continue
        path, feed = model.file(options.folder), model.feed(np.random.default_rng(0))
        ours = functools.partial(InferenceSession(path, device).run, None, feed)
        peer = (openvino_run if device == "openvino" else onnxruntime_run)(path, options.threads, feed)
        found, wanted = ours()[0], peer()[0]
        # Where activations are rounded to 8 bits, a difference in the last place can move a whole step.
        allowed = (0.2 if "quantised" in name else 0.01) * np.linalg.norm(wanted)
        if found.shape != wanted.shape or not np.linalg.norm(found - wanted) <= allowed:
            raise SystemExit(f"{device} {name}: the result is wrong")
        table.add(name, (ours, peer))
    table.finish()


if __name__ == "__main__":
    where = "where exported files are kept"
    chosen = parse(
        __doc__, lambda parser: parser.add_argument("--folder", type=Path, default="onnx-models", help=where)
    )
    for each in chosen.devices:
        compare(each, chosen)
