"""The scripts in examples/models, on a photograph and on a sentence that a Piper voice speaks."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

pytest.importorskip("transformers")
pytestmark = pytest.mark.peer
EXAMPLES = Path(__file__).parents[3] / "examples/models"
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def run(script, *arguments):
    return subprocess.run([sys.executable, EXAMPLES / script, *arguments], capture_output=True, text=True)


def test_a_picture_is_classified():
    photograph = Path(pytest.importorskip("sklearn.datasets").__file__).parent / "images/flower.jpg"
    done = run("classify_picture.py", photograph)
    assert "daisy" in done.stdout and "FallbackWarning" not in done.stderr, done.stdout + done.stderr


def test_a_recording_is_transcribed(tmp_path):
    soundfile, onnxruntime = pytest.importorskip("soundfile"), pytest.importorskip("onnxruntime")
    settings = json.loads(Path(hf_hub_download(VOICE[0], f"{VOICE[1]}.json")).read_text())
    ids = [settings["phoneme_id_map"][each][0] for each in "_".join("^ðə wˈɛðɚ ɪz ɡˈʊd tədˈeɪ.$")]
    feeds = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32([0, 1, 0])}
    sound = onnxruntime.InferenceSession(hf_hub_download(*VOICE)).run(None, feeds)[0].ravel()
    soundfile.write(tmp_path / "said.flac", np.stack([sound, sound], 1), settings["audio"]["sample_rate"])
    done = run("transcribe_recording.py", tmp_path / "said.flac", "--model", "openai/whisper-tiny")
    assert "weather is good today" in done.stdout and "FallbackWarning" not in done.stderr, done.stdout + done.stderr


@pytest.mark.parametrize("script", ["classify_picture.py", "transcribe_recording.py"])
def test_a_file_of_another_kind_is_named(script):
    done = run(script, __file__)
    assert done.returncode == 2 and f"cannot read {__file__}" in done.stderr
