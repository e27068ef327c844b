"""Every architecture against what transformers and llama.cpp's converter gave when record.py last ran."""

import json
from pathlib import Path

import numpy as np
import pytest

from crosstie.core.graph.dtypes import from_stored
from crosstie.plugins.files import open_model
from crosstie.plugins.generation import load
from tests.plugins.generation.models import finish
from tests.support.checkpoints import CONFIGS, TOKENS, VARIANTS, checkpoint, fingerprint, write_folder
from tests.support.text_models import write_gguf

# Logits have a spread near 1. The peer's keys and values are f32, and ours f16.
TOLERANCE = 0.01
# The converter writes these, and llama.cpp's own model code or the tensors' shapes make them redundant.
UNUSED_KEYS = ("leading_dense_block_count", "moe_every_n_layers", "expert_gating_func", "rope.dimension_sections")

each_case = pytest.mark.parametrize("case", CONFIGS)


def recorded(case):
    return json.loads((Path(__file__).parent / "recorded" / f"{case}.json").read_text())


def values_of(tensor):
    return from_stored(tensor.view.storage.constant.load(), tensor.dtype).astype(np.float32)


def error_of(source, case):
    expected = np.array(recorded(case)["logits"])
    logits = load(source, "reference").logits(TOKENS, decode=3)
    return np.abs(logits[:, : expected.shape[1]] - expected).max()


@each_case
def test_a_folder_shows_the_converters_tensors_and_keys(case, tmp_path):
    file, expected = open_model(write_folder(tmp_path, case)), recorded(case)
    assert file.tensors.keys() == expected["tensors"].keys()
    for name, (*shape, number) in expected["tensors"].items():
        values = values_of(file.tensors[name])
        assert values.size == np.prod(shape) and values.squeeze().shape == np.empty(shape).squeeze().shape, name
        assert fingerprint(values) == pytest.approx(number, abs=1e-6), name
    for key, value in expected["metadata"].items():
        if not key.endswith(UNUSED_KEYS):
            assert file.metadata[key] == pytest.approx(value), key


@each_case
def test_logits_of_a_folder_agree_with_transformers(case, tmp_path):
    assert error_of(write_folder(tmp_path, case), case) < TOLERANCE


@each_case
def test_logits_agree_under_the_converters_metadata(case, tmp_path):
    tensors, expected = open_model(write_folder(tmp_path, case)).tensors, recorded(case)
    arrays = {name: values_of(tensors[name]).reshape(shape) for name, (*shape, _) in expected["tensors"].items()}
    assert error_of(write_gguf(tmp_path / "model.gguf", expected["metadata"], arrays), case) < TOLERANCE


def test_the_tolerance_notices_two_value_heads_changing_places(tmp_path):
    tensors, name = checkpoint("qwen35"), "model.language_model.layers.0.linear_attn.A_log"
    tensors[name] = tensors[name][[1, 0, 2, 3, 4, 5]]
    assert error_of(write_folder(tmp_path, "qwen35", tensors=tensors), "qwen35") > 3 * TOLERANCE


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_setting_of_a_folder_acts_as_in_transformers(variant, tmp_path):
    case, changes = VARIANTS[variant]
    expected = np.array(recorded("variants")[variant])
    logits = load(write_folder(tmp_path, case, changes=changes), "reference", ctx=32).logits(TOKENS)
    assert np.abs(logits[-4:, : expected.shape[1]] - expected).max() < TOLERANCE
    assert np.abs(np.array(recorded(case)["logits"])[-4:] - expected).max() > 3 * TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gemma4", "gpt-oss"])
def test_sequences_that_run_together_on_two_devices_get_their_own_replies(case, tmp_path):
    folder, prompts = write_folder(tmp_path, case), [TOKENS[:11], TOKENS[11:]]
    alone = load(folder, "reference")
    together = load(folder, ["cpu", "reference"], split=[1, 1], parallel=2, chunk=8)
    assert finish(together, prompts, 4) == [alone.generate(prompt, 4).ids for prompt in prompts]
