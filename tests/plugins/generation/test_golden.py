"""SmolLM2 writes what transformers wrote."""

import json

import pytest

from crosstie.plugins.files import open_model
from crosstie.plugins.generation import load
from tests.plugins.generation.models import DATA, finish
from tests.support.devices import on_devices, require_device

pytestmark = pytest.mark.slow
GOLDEN = json.loads((DATA / "smollm2-135m-greedy.json").read_text())
PROMPTS, REPLIES = ([case[key] for case in GOLDEN["cases"]] for key in ("prompt_ids", "greedy_ids"))


@on_devices()
def test_golden_tokens(device):
    """Drivers that imitate a GPU, and the reference, get one short case."""
    short = device == "reference" or require_device(device).info.software
    cases, tokens = (1, 4) if short else (len(PROMPTS), 32)
    engine = load(GOLDEN["model"], device, ctx=1024, strict=True)
    assert finish(engine, PROMPTS[:cases], tokens) == [reply[:tokens] for reply in REPLIES[:cases]]


@pytest.mark.needs_device("cpu")
@pytest.mark.parametrize("quant", [None, "Q4_0"])
def test_real_text_is_the_same_at_every_draft_length_alone_or_among_four(quant):
    target, drafts = open_model(GOLDEN["model"], quant), open_model(GOLDEN["model"], "Q8_0" if quant else "Q4_0")
    prompts = [prompt[-32:] for prompt in PROMPTS]
    expected = finish(load(target, "cpu", ctx=64), prompts, 16)
    engine = load(target, "cpu", ctx=64, parallel=4, draft=4, draft_model=drafts)
    for engine.draft in range(5):
        assert finish(engine, prompts, 16) == expected
        assert finish(engine, prompts[:1], 16) == expected[:1]
    assert engine.stats.acceptance[0] > 0.5 and 0 < engine.stats.acceptance[-1] < 1
