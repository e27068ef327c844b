"""Runs the peers themselves.

CROSSTIE_PEER_PYTHON is a Python with torch, transformers and sentencepiece, and CROSSTIE_LLAMA_CPP llama.cpp's source.
"""

import json
import os
import subprocess
import time
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from crosstie.plugins.files import hub, open_model
from crosstie.plugins.files.text.template import ChatTemplate
from crosstie.plugins.generation import load
from tests.peers.test_recorded import TOLERANCE, each_case, recorded, values_of
from tests.support.checkpoints import TOKENS

pytestmark = pytest.mark.peer

ROOT = Path(__file__).parents[2]
GOLDEN = json.loads((ROOT / "tests/data/smollm2-135m-greedy.json").read_text())


def setting(name):
    return os.environ.get(name) or pytest.skip(f"{name} is not set")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    out = tmp_path_factory.mktemp("peers")
    command = [setting("CROSSTIE_PEER_PYTHON"), "-m", "tests.peers.record", setting("CROSSTIE_LLAMA_CPP"), out]
    subprocess.run(command, cwd=ROOT, check=True)
    return out


@each_case
@pytest.mark.parametrize("suffix", ["", ".gguf"], ids=["folder", "gguf"])
@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_logits_agree_with_transformers(made, case, suffix, device):
    logits = load(made / f"{case}{suffix}", device).logits(TOKENS, decode=3)
    assert np.abs(logits - np.load(made / f"{case}.npy")).max() < 2 * TOLERANCE


@each_case
def test_a_folder_has_the_converters_values(made, case):
    ours, theirs = open_model(made / case).tensors, open_model(made / f"{case}.gguf").tensors
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(values_of(ours[name]).squeeze(), values_of(theirs[name]).squeeze(), rtol=1e-5)


@each_case
def test_the_recording_is_current(made, case):
    fresh, kept = json.loads((made / f"{case}.json").read_text()), recorded(case)
    np.testing.assert_allclose(fresh["logits"], kept["logits"], atol=1e-3)
    assert fresh["metadata"] == kept["metadata"]


@pytest.mark.parametrize(
    "name",
    [
        "command-r",
        "deepseek-coder",
        "deepseek-llm",
        "falcon",
        "gemma-4",
        "gpt-2",
        "llama-bpe",
        "llama-spm",
        "mpt",
        "phi-3",
        "qwen2",
        "qwen35",
        "refact",
        "starcoder",
    ],
)
def test_published_vocabularies_give_llama_cpps_ids(name):
    path = Path(setting("CROSSTIE_LLAMA_CPP"), "models", f"ggml-vocab-{name}.gguf")
    tokenizer = open_model(path).tokenizer
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    assert len(texts) > 40
    for text, line in zip(texts, Path(f"{path}.out").read_text().split("\n"), strict=False):
        # Qwen's own tokenizer composes characters first, as crosstie does and llama.cpp does not.
        if not name.startswith("qwen") or unicodedata.is_normalized("NFC", text):
            assert tokenizer.encode(text) == tokenizer.encode("") + list(map(int, line.split())), text


def test_published_chat_templates_render_as_in_a_plain_sandbox():
    plain = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    plain.globals["strftime_now"] = time.strftime
    plain.filters["tojson"] = lambda value, ensure_ascii=False, **more: json.dumps(value, ensure_ascii=False, **more)
    messages = [{"role": role, "content": f"{role}'s é"} for role in ("user", "assistant", "user")]
    variables = {"messages": messages, "add_generation_prompt": True, "bos_token": "<s>", "eos_token": "</s>"}
    compared = 0
    for path in Path(setting("CROSSTIE_LLAMA_CPP"), "models", "templates").glob("*.jinja"):
        try:
            expected = plain.from_string(path.read_text()).render(variables)
        except (TemplateError, TypeError):
            continue
        assert ChatTemplate(path.read_text(), path.name).render(variables) == expected
        compared += 1
    assert compared > 30


def test_the_converters_f16_file_gives_the_golden_tokens(tmp_path):
    converter, path = Path(setting("CROSSTIE_LLAMA_CPP"), "convert_hf_to_gguf.py"), tmp_path / "f16.gguf"
    arguments = [hub.fetch(GOLDEN["model"]), "--outtype", "f16", "--outfile", path]
    subprocess.run([setting("CROSSTIE_PEER_PYTHON"), converter, *arguments], check=True)
    engine = load(path, "cpu")
    for case in GOLDEN["cases"]:
        assert engine.tokenizer.encode_chat([{"role": "user", "content": case["user"]}]) == case["prompt_ids"]
        assert engine.generate(case["prompt_ids"], 32, ignore_eos=True).ids == case["greedy_ids"]
