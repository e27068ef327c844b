"""Published models agree with onnxruntime, within 1e-3 of the output's norm."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from tests.plugins.onnx.models import InferenceSession, both, distance, onnx
from tests.support.devices import on_devices

pytestmark = pytest.mark.slow
MINILM = "Xenova/all-MiniLM-L6-v2"


def sentences(batch, length):
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    return {
        "input_ids": ids,
        "attention_mask": np.tri(batch, length, length - batch, np.int64),
        "token_type_ids": 0 * ids,
    }


@on_devices("cpu", "cuda", "opencl", "vulkan", "openvino")
def test_minilm(device):
    assert distance(*both(hf_hub_download(MINILM, "onnx/model.onnx"), sentences(2, 9), device)[0]) < 1e-3


@on_devices("cpu", "cuda", "opencl", "vulkan", "openvino")
def test_minilm_padded(device):
    file = hf_hub_download(MINILM, "onnx/model.onnx")
    session, peer = (
        InferenceSession(file, device, strict=True),
        pytest.importorskip("onnxruntime").InferenceSession(file),
    )
    session.run(None, sentences(2, 9))
    session._runner.run = lambda *args: pytest.fail("it was not padded")
    for length in (6, 3):
        feed = sentences(2, length)
        assert distance(session.run(None, feed)[0], peer.run(None, feed)[0]) < 1e-3


def test_quantised_minilm_is_nearer_to_onnxruntimes_than_that_is_to_the_plain_model():
    feed = sentences(2, 9)
    ((ours, theirs),) = both(hf_hub_download(MINILM, "onnx/model_quantized.onnx"), feed, "cpu")
    (plain,) = InferenceSession(hf_hub_download(MINILM, "onnx/model.onnx"), "cpu").run(None, feed)
    assert distance(ours, theirs) < distance(theirs, plain) / 2


def test_a_piper_voice_with_its_noise_off():
    file = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    feed = {"input": np.arange(20, 40)[None], "input_lengths": np.array([20]), "scales": np.float32([0, 1, 0])}
    assert distance(*both(file, feed, "cpu")[0]) < 1e-3


def test_kokoro_up_to_its_pitch_and_from_its_spectrum_on():
    """Between the two it takes the angles of numbers that are 0 but for rounding, so no two runtimes agree there."""
    model = onnx.load(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    (stft,) = (node for node in model.graph.node if node.op_type == "STFT")
    phases = [node for node in model.graph.node if node.op_type == "CumSum"][-1]
    model.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in (phases, stft))
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    feed = {"input_ids": np.arange(50, 56)[None], "style": style, "speed": np.float32([1])}
    (_, waveform), pitch, (_, spectrum) = both(model, feed, "cpu")
    assert distance(*pitch) < 1e-3
    model.graph.initializer.append(onnx.numpy_helper.from_array(spectrum, stft.output[0]))
    model.graph.node.remove(stft)
    assert distance(InferenceSession(model, "cpu").run(["waveform"], feed)[0], waveform) < 1e-3


def test_the_search_example(tmp_path):
    lines = ["The cat sleeps on the sofa.", "Interest rates rose again.", "Boil the pasta for nine minutes.", ""]
    (tmp_path / "lines.txt").write_text("\r\n".join(lines), encoding="utf-8-sig")
    example = Path(__file__).parents[3] / "examples" / "models" / "search.py"
    printed = subprocess.check_output(
        [sys.executable, example, tmp_path / "lines.txt", "how to cook", "cpu"], text=True
    )
    assert printed.splitlines()[0].endswith(lines[2])
