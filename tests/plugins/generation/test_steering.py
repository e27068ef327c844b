"""Penalties, biases, grammars and log probabilities are numpy's, with drafts and neighbours or without."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from crosstie.plugins.generation import GenerationError, Grammar, Sampling, advised_sampling, load
from tests.plugins.generation.models import PROMPTS, TRAINED
from tests.support.text_models import write_chat_model

STEERED = Sampling(repetition_penalty=1.7, presence_penalty=0.5, frequency_penalty=2, logit_bias={101: -3, 32: 1.5})


@pytest.fixture(scope="module")
def engine():
    return load(TRAINED["qwen35"], "cpu", parallel=2, draft=2, ctx=128)


@pytest.mark.parametrize("draft", [0, 2])
def test_each_token_is_the_best_after_penalties_and_biases_and_has_the_models_chances(engine, draft):
    engine.draft, prompt = draft, PROMPTS[0]
    request = engine.generate(prompt, 16, STEERED, ignore_eos=True, logprobs=3)
    assert request.ids != engine.generate(prompt, 16, ignore_eos=True).ids
    rows = engine.logits(prompt + request.ids[:-1], decode=15)[len(prompt) - 1 :].astype(np.float64)
    for at, (row, entry) in enumerate(zip(rows, request.logprobs, strict=True)):
        logs, seen = row - np.logaddexp.reduce(row), list({*prompt, *request.ids[:at]})
        assert entry.logprob == pytest.approx(logs[request.ids[at]], abs=1e-3)
        assert [token for token, _ in entry.best] == np.argsort(-logs)[:3].tolist()
        row[seen] = np.where(row[seen] > 0, row[seen] / 1.7, row[seen] * 1.7)
        for token, count in Counter(request.ids[:at]).items():
            row[token] -= 0.5 + 2 * count
        row[[101, 32]] += [-3, 1.5]
        assert row.argmax() == request.ids[at] == entry.token


def test_a_steered_reply_and_its_neighbours_are_the_same_alone_and_with_drafts(engine):
    pytest.importorskip("llguidance")
    grammar = Grammar(engine.tokenizer, "start: /[a-z]{1,6}( [a-z]{1,6}){5}/")
    warm = replace(STEERED, temperature=0.9, top_p=0.8, seed=3)
    orders = [(PROMPTS[0], 50, warm, {"grammar": grammar}), (PROMPTS[1], 20, Sampling(0.9, seed=4), {})]
    engine.draft = 0
    alone = [engine.generate(*order, **options) for *order, options in orders]
    engine.draft = 2
    together = [engine.submit(*order, **options) for *order, options in orders]
    while engine.busy:
        engine.step()
    assert [each.ids for each in together] == [each.ids for each in alone]
    assert (len(alone[0].text.split()), alone[0].finish) == (6, "stop") and sum(together[0].stats.drafted)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"sampling": Sampling(logit_bias={10**6: 1})}, "logit_bias"),
        (lambda: {"logprobs": 21}, "logprobs"),
        (lambda: {"sampling": Sampling(repetition_penalty=0)}, "repetition_penalty"),
    ],
)
def test_a_wrong_setting_is_named(engine, options, message):
    with pytest.raises(GenerationError, match=message):
        engine.submit([1], **options())


def test_text_or_messages_go_in_and_text_comes_out(tmp_path):
    engine, parts = (
        load(write_chat_model(tmp_path), "reference"),
        [{"type": "text", "text": each} for each in ("H", "i")],
    )
    expected = engine.generate(engine.tokenizer.encode_chat([{"role": "user", "content": "Hi"}]), 5).text
    assert (
        engine.chat("Hi", 5)
        == engine.generate("Hi", 5).text
        == engine.chat([{"role": "user", "content": parts}], 5)
        == expected
    )


def test_a_models_files_advise_its_sampling(tmp_path):
    folder, advice = write_chat_model(tmp_path), {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": None}
    file = load(folder, "reference").file
    assert advised_sampling(file) == Sampling()
    (folder / "generation_config.json").write_text(json.dumps(advice | {"do_sample": True}))
    assert advised_sampling(file) == Sampling(0.6, 20, 0.95)
    keys = {"general.sampling.temp": 0.5, "general.sampling.min_p": 0.25}
    assert advised_sampling(replace(file, metadata=type(file.metadata)("m.gguf", keys))) == Sampling(0.5, min_p=0.25)
