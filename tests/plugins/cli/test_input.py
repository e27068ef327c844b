"""What is typed at a terminal, and what is piped beside a prompt."""

import io
import json
import os

from tests.support.text_models import write_chat_model


def prompt_of(outcome):
    return [json.loads(line)["prompt_ids"] for line in outcome.out.splitlines() if "{" in line]


def test_piped_text_is_joined_to_a_prompt_on_request_and_otherwise_noted(crosstie, model):
    short = ("-n", 1, "--json")
    joined = crosstie("run", model, "Why?", "--stdin", *short, stdin=b"A text.\r\n")
    assert prompt_of(joined) == prompt_of(crosstie("run", model, "A text.\n\nWhy?", *short))
    assert "Standard input" not in crosstie("run", model, "Why?", *short).err
    reading, writing = os.pipe()
    with os.fdopen(reading) as pipe, os.fdopen(writing, "w"):
        assert "--stdin puts" in crosstie("run", model, "Why?", *short, stdin=pipe).err


def test_at_a_terminal_a_message_has_several_lines_and_sampling_is_as_advised(crosstie, tmp_path):
    model = write_chat_model(tmp_path)
    (model / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.6, "top_k": 20}')

    class Terminal(io.StringIO):
        def isatty(self):
            return True

    typed = Terminal('/help\none\\\n two\n/clear\n"""\none\n two"""\n')
    outcome = crosstie("run", model, "-n", 1, "--json", "--top-k", 5, stdin=typed)
    assert prompt_of(outcome) == 2 * prompt_of(crosstie("run", model, "one\n two", "-n", 1, "--json"))
    assert "temperature 0.6, top-k 5" in outcome.err
