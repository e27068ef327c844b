"""Writes down what a recording says, with Whisper.

With crosstie and its `torch` extra installed:

pip install transformers soundfile soxr
python transcribe_recording.py interview.mp3 --device vulkan
"""

import argparse

import soundfile
import soxr
import torch
from transformers import AutoProcessor, WhisperForConditionalGeneration

parser = argparse.ArgumentParser(description="Write down what a recording says.")
parser.add_argument("recording", help="a WAV, FLAC, Ogg or MP3 file, of any length")
parser.add_argument("--model", default="openai/whisper-base", help="a Whisper model on the hub, or its folder")
parser.add_argument("--language", help="such as en or fr; by default the model decides")
parser.add_argument("--device", default="cpu", help="one that `crosstie devices` lists")
arguments = parser.parse_args()

try:
    with open(arguments.recording, "rb") as file:
        channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
except (OSError, soundfile.SoundFileError) as error:
    parser.error(f"cannot read {arguments.recording}: {error}")

processor = AutoProcessor.from_pretrained(arguments.model)
extractor = processor.feature_extractor
sound = soxr.resample(channels.mean(axis=1), rate, extractor.sampling_rate)
# Whisper hears 30 seconds at a time. It finds its way through a longer recording by the times that it writes.
features = extractor(
    sound,
    sampling_rate=extractor.sampling_rate,
    truncation=False,
    padding="longest" if len(sound) > extractor.n_samples else "max_length",
    return_attention_mask=True,
    return_tensors="pt",
)

model = WhisperForConditionalGeneration.from_pretrained(arguments.model, use_kernels=False).eval()
# `generate` is a loop in Python, so the parts that it calls are compiled.
for part in (model.get_encoder(), model):
    part.forward = torch.compile(part.forward, backend="crosstie", options={"device": arguments.device})

tokens = model.generate(**features, language=arguments.language, return_timestamps=True)
print(processor.batch_decode(tokens, skip_special_tokens=True)[0].strip())
