"""What drafters propose. The text never shows a wrong draft, so these look at the drafts themselves."""

import os
import re
import subprocess

import numpy as np
import pytest

import crosstie as ct
from crosstie.core.registry import registry
from crosstie.plugins.architectures.tiny import write_gguf
from crosstie.plugins.generation import Drafter, GenerationError, Sampling, load
from tests.plugins.drafters.plain import Plain
from tests.plugins.generation.models import PROMPTS, TRAINED, contents, finish, random_ids, small


def rounds(engine, prompt, tokens):
    """For each round of a reply, the tokens before it and the logits of its drafts."""
    seen, propose = ct.zeros((engine.draft, engine.vocabulary), device="reference"), engine.drafter.propose

    def spying(start, depth, choose):
        rows = iter(seen)

        def spy(logits, positions):
            next(rows)[...] = logits[0, 0]
            return choose(logits, positions)

        return propose(start, depth, spy)

    engine.drafter.propose = spying
    request = engine.submit(prompt, tokens, ignore_eos=True)
    while not request.finish:
        before = list(request.ids)
        engine.step()
        if before:
            yield prompt + before, np.asarray(seen)


@pytest.mark.parametrize("architecture", TRAINED)
def test_heads_draft_as_a_plain_implementation_does(architecture):
    engine, plain = load(TRAINED[architecture], "reference", draft=3, chunk=8), Plain(TRAINED[architecture])
    prompt = random_ids(11)
    np.testing.assert_allclose(engine.logits(prompt, 2), plain.logits(prompt), atol=0.01)
    lengths = []
    for ids, logits in rounds(engine, prompt, 24):
        np.testing.assert_allclose(logits, plain.draft_logits(ids, 3), atol=0.01)
        lengths.append(len(ids))
    assert len(set(np.diff(lengths))) > 1, "every round kept as many drafts, so rolling back went untested"


@pytest.mark.peer
@pytest.mark.parametrize("architecture", TRAINED)
@pytest.mark.parametrize(
    "prompt", [b"Hello, World", b"zqj xkw", b"a prompt that is longer than the window", PROMPTS[0]]
)
def test_heads_draft_as_llama_cpp_does(tmp_path, architecture, prompt):
    """Its log gives the three likeliest tokens of each draft, with their shares among the ten likeliest."""
    program = os.environ.get("CROSSTIE_LLAMA_SPECULATIVE") or pytest.skip("CROSSTIE_LLAMA_SPECULATIVE is not set")
    _, settings, tensors = contents(TRAINED[architecture])
    tensors["output.weight"] = tensors["token_embd.weight"]
    path = write_gguf(tmp_path / "untied.gguf", architecture, settings, tensors, "F32", tokenizer=True)
    ours = list(rounds(load(path, "reference", draft=3), list(prompt), 32))
    settings = "--spec-type draft-mtp --spec-draft-n-max 3 -n 96 --temp 0 -t 1 -c 256 -v"
    log = subprocess.run([program, "-m", path, "-p", bytes(ours[0][0]), *settings.split()], capture_output=True).stderr
    logits = np.concatenate([each for _, each in ours])
    theirs = re.findall(rb"draft candidate +\d, pos +\d: +(\d+) \( *([\d.]+)\)", log)[: 3 * len(logits)]
    tokens, shares = np.array(theirs, float).T.reshape(2, -1, 3)
    tokens = tokens.astype(int)
    assert tokens[:, 0].tolist() == logits.argmax(-1).tolist()
    totals = np.exp(np.sort(logits)[:, -10:]).sum(-1, keepdims=True)
    np.testing.assert_allclose(np.exp(np.take_along_axis(logits, tokens, -1)) / totals, shares, atol=0.01)


@pytest.mark.parametrize("architecture", TRAINED)
def test_a_draft_model_proposes_what_it_would_write_alone(architecture):
    target = TRAINED["step35" if architecture == "qwen35" else "qwen35"]
    engine, plain = load(target, "reference", draft=3, draft_model=TRAINED[architecture]), Plain(TRAINED[architecture])
    lengths = []
    for ids, logits in rounds(engine, random_ids(1), 24):
        expected = plain.logits(ids + logits.argmax(-1)[:-1].tolist())[-3:]
        np.testing.assert_allclose(logits, expected, atol=0.01)
        lengths.append(len(ids))
    assert len(set(np.diff(lengths))) > 1


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_draft_model_catches_up_after_steps_without_it(tmp_path, architecture):
    path = small(tmp_path, architecture)
    engine = load(path, "reference", draft=2, draft_model=path, parallel=2, chunk=4)
    requests = [engine.submit(random_ids(length), 30, Sampling(1.0, seed=length)) for length in (1, 9)]
    for depth in np.resize([0, 2, 2, 0, 0, 0, 1, 0, 2], 60):
        engine.draft = int(depth)
        engine.step()
    assert all(request.finish for request in requests)
    assert engine.stats.acceptance == [1.0, 1.0]


def test_the_engine_tells_its_heads_and_chained_ones_limit_the_depth():
    single, chained = (load(path, "reference", draft=4) for path in TRAINED.values())
    assert (single.heads, single.draft, chained.heads, chained.draft) == (1, 4, 3, 3)


def test_only_a_drafts_last_row_reaches_the_output():
    plan = load(TRAINED["step35"], "reference", draft=3, parallel=2).plan(sequences=2, draft=3)
    products = [node for split in plan.splits for node in split.nodes if "shared_head_head" in repr(node)]
    assert [node.outputs[0].shape for node in products] == [(2, 288)] * 3


def test_heads_can_come_in_a_file_of_their_own(tmp_path):
    architecture, settings, tensors = contents(TRAINED["qwen35"])
    trunk, heads = (
        write_gguf(tmp_path / f"{own}.gguf", architecture, settings, part, "F16")
        for own in (False, True)
        for part in [{n: x for n, x in tensors.items() if "blk" not in n or n.startswith("blk.3.") == own}]
    )
    assert load(trunk, "reference").heads == 0
    apart, together = (
        load(trunk, "reference", draft=2, draft_model=heads),
        load(TRAINED["qwen35"], "reference", draft=2),
    )
    assert finish(apart, PROMPTS[:1], 12) == finish(together, PROMPTS[:1], 12)
    assert apart.stats.accepted == together.stats.accepted


def test_a_package_can_add_a_drafter(tmp_path):
    class Repeat(Drafter):
        name = "repeat"

        def __init__(self, target, file, draft_file):
            pass

        def attach(self, session):
            pass

        def propose(self, start, depth, choose):
            return [start.tokens] * depth

    class Plugin:
        @ct.hookimpl
        def crosstie_drafters(self):
            return [Repeat]

    path, plugin = small(tmp_path, tied=True), Plugin()
    registry().register(plugin)
    try:
        engine = load(path, "reference", draft=2, drafter="repeat")
    finally:
        registry().unregister(plugin)
    assert finish(engine, [[1, 2]], 12) == finish(load(path, "reference"), [[1, 2]], 12)
    assert engine.stats.drafted[0] > 0


def test_drafting_that_cannot_work_is_refused(tmp_path):
    path = small(tmp_path)
    with pytest.raises(GenerationError, match="no heads to draft with; give a smaller model"):
        load(path, "reference", draft=2)
    with pytest.raises(GenerationError, match="112 of their tokens differ"):
        load(path, "reference", draft=2, draft_model=small(tmp_path, vocabulary=400))
    with pytest.raises(GenerationError, match="no drafter 'oracle'; use one of heads, model"):
        load(path, "reference", drafter="oracle")
    assert load(path, "reference", draft="auto").draft == 0
