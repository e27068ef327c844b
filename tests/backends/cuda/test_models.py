"""Seeded models with random norms against `reference`, on a GPU or under the emulator."""

import numpy as np
import pytest

from crosstie.plugins.architectures.tiny import ARCHITECTURES, WEIGHT_TYPES, write_tiny
from crosstie.plugins.generation import load
from tests.support.devices import on_devices

pytestmark = on_devices("cuda")
IDS = np.random.default_rng(0).integers(0, 256, 45).tolist()
DECODED = 5
TOLERANCE = 0.005
"""Of the error's root mean square against the logits'. A dropped norm weight costs more than 0.08."""
EIGHT_BIT_TOLERANCE = 0.04
"""For the one weight type whose kernels round activations to eight bits."""


def errors(path, device):
    """Of the prompt and of the decoded tokens: for the median one, since rounding can change a choice of experts."""
    found = load(path, device, strict=True, ctx=64).logits(IDS, DECODED)
    expected = load(path, "reference", ctx=64).logits(IDS)
    by_token = np.sqrt(((found - expected) ** 2).mean(-1) / (expected**2).mean(-1))
    return np.median(by_token[:-DECODED]), np.median(by_token[-DECODED:])


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
def test_logits_in_every_weight_type(tmp_path, device, weight_type):
    path = write_tiny(tmp_path / "model.gguf", "qwen3", weight_type, tied=True)
    assert max(errors(path, device)) < (EIGHT_BIT_TOLERANCE if weight_type == "MXFP4" else TOLERANCE)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_of_every_architecture(tmp_path, device, architecture):
    assert max(errors(write_tiny(tmp_path / "model.gguf", architecture, "Q4_0"), device)) < TOLERANCE


@pytest.mark.parametrize(("architecture", "per_layer"), [("llama", 5), ("qwen2", 5), ("qwen3", 5), ("qwen35", 6)])
@pytest.mark.parametrize("sequences", [1, 4])
def test_launches_of_a_layer(tmp_path, device, architecture, per_layer, sequences):
    """Half of the hybrid's layers are delta nets, at seven."""
    paths = [write_tiny(tmp_path / f"{layers}.gguf", architecture, "Q8_0", layers=layers) for layers in (2, 4)]
    short, long = (len(load(path, device, parallel=sequences).plan(sequences).graph.nodes) for path in paths)
    assert long - short == 2 * per_layer


def test_one_launch_before_the_embedding_finds_the_cell_for_every_layer(tmp_path, device):
    nodes = load(write_tiny(tmp_path / "model.gguf", "llama", "Q8_0", layers=3), device).plan(1).graph.nodes
    names = [node.op.name for node in nodes]
    assert names[:2] == ["map_reduce", "embed"]
    assert set(names[2 : names.index("top_k")]) == {"linear", "attention_step"}
