"""Each family's replies are split alike wherever their pieces end, and its grammar takes them and no wrong call."""

import itertools

import numpy as np
import pytest

from crosstie.plugins.chat import Reasoning, Tool, ToolCall, next_turn
from crosstie.plugins.files import PromptError, Tokenizer

pytest.importorskip("llguidance")

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "array", "items": {"type": "integer"}}},
    "required": ["city"],
}
TOOLS = [Tool("weather", "", PARAMETERS), Tool("now")]
WEATHER, NOW = ToolCall("weather", {"city": "Oslo: 12", "days": [1, 2]}), ToolCall("now", {})
JSON = '{"city": "Oslo: 12", "days": [1, 2]}'
HERMES = f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>'
THOUGHT = Reasoning("Hm.")
HELLO = [{"role": "user", "content": "hello"}]
CONTROLS = [
    "<|im_end|>",
    "<|return|>",
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<|channel|>",
    "<|message|>",
    "<|start|>",
    "<|end|>",
    "<|constrain|>",
]
CONTROLS += ["[TOOL_CALLS]", "[ARGS]", "<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"]

# What a template holds, what it ends with, a reply, and its parts.
CALLS = {
    "generic": ("", "", HERMES, [WEATHER]),
    "qwen3": (
        "tools <tool_call> <think>", "",
        f'<think>\nHm.\n</think>\n\n{HERMES}\n<tool_call>\n{{"name": "now", "arguments": {{}}}}\n</tool_call>',
        [THOUGHT, WEATHER, NOW],
    ),
    "qwen3.5": (
        "tools <tool_call> <function=", "<think>\n",
        "Hm.\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\nOslo: 12\n</parameter>\n"
        "<parameter=days>\n[1, 2]\n</parameter>\n</function>\n</tool_call>",
        [THOUGHT, WEATHER],
    ),
    "llama3": ("tools ipython", "", f'{{"name": "weather", "parameters": {JSON}}}', [WEATHER]),
    "mistral": ("tools [TOOL_CALLS]", "", f'[TOOL_CALLS][{{"name": "weather", "arguments": {JSON}}}]', [WEATHER]),
    "mistral small": (
        "tools [TOOL_CALLS] [ARGS]", "", f"[TOOL_CALLS]weather[ARGS]{JSON}[TOOL_CALLS]now[ARGS]{{}}",
        [WEATHER, NOW],
    ),
    "gpt-oss": (
        "tools <|channel|>analysis<|message|>", "<|start|>assistant",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.weather "
        f"<|constrain|>json<|message|>{JSON}",
        [THOUGHT, WEATHER],
    ),
    "gemma4": (
        "tools <|tool_call> <|channel>thought", "",
        '<|channel>thought\nHm.<channel|><|tool_call>call:weather{city:<|"|>Oslo: 12<|"|>,days:[1,2]}<tool_call|>',
        [THOUGHT, WEATHER],
    ),
}  # fmt: skip


class Bytes:
    """A vocabulary of single bytes and some control tokens."""

    def __init__(self, controls):
        self.controls = {name: 256 + at for at, name in enumerate(controls)}
        self.size = 256 + len(controls)

    def encode(self, text):
        if name := next((name for name in self.controls if name in text), None):
            before, _, after = text.partition(name)
            return [*self.encode(before), self.controls[name], *self.encode(after)]
        return list(text.encode())

    def spelling(self, token):
        return list(self.controls)[token - 256]

    def token_bytes(self, token):
        return bytes([token])


def tokenizer_for(signs="", ending="", marks_are_tokens=False):
    template = "{{ tools|tojson if tools }}{% for each in messages %}{{ each.role }}: {{ each.content }}|{% endfor %}"
    template = f"{{# {signs} #}}{template}{ending}"
    return Tokenizer("test", Bytes(CONTROLS if marks_are_tokens else CONTROLS[:2]), eos_id=256, chat_template=template)


def parsed(turn, pieces):
    parser = turn.parser()
    parts = [part for piece in pieces for part in parser.push(piece)] + parser.push("", last=True)
    groups = itertools.groupby(parts, type)
    return [(kind, each) for kind, group in groups for each in (group if kind is ToolCall else ["".join(group)])]


def assert_parts(turn, reply, expected):
    rng = np.random.default_rng(0)
    cuts = [[0, *sorted(rng.integers(0, len(reply), 4)), None] for _ in range(20)]
    for pieces in ([reply], list(reply), *([reply[a:b] for a, b in itertools.pairwise(each)] for each in cuts)):
        assert parsed(turn, pieces) == [(type(each), each) for each in expected], pieces


def follows(turn, tokenizer, reply):
    progress = turn.grammar.start()
    for token in [*tokenizer.encode(reply), 256]:
        progress.take(token)
    return not progress.error


def test_a_message_in_parts_is_their_text():
    parts = [{"role": "user", "content": [{"type": "text", "text": text} for text in ("hel", "lo")]}]
    found, expected = (next_turn(tokenizer_for(), each, tools=TOOLS).prompt_ids for each in (parts, HELLO))
    assert found == expected


@pytest.mark.parametrize("marks_are_tokens", [False, True])
@pytest.mark.parametrize("must_call", [(), ("weather", "now")])
@pytest.mark.parametrize("family", CALLS)
def test_calls(family, must_call, marks_are_tokens):
    signs, ending, reply, parts = CALLS[family]
    tokenizer = tokenizer_for(signs, ending, marks_are_tokens)
    turn = next_turn(tokenizer, HELLO, tools=TOOLS, must_call=must_call)
    assert "".join(map(tokenizer.stream(spelt=turn.spelt).push, tokenizer.encode(reply))) == reply
    assert_parts(turn, reply, parts)
    assert follows(turn, tokenizer, reply)
    assert not follows(turn, tokenizer, reply.replace("weather", "wether"))
    assert not follows(turn, tokenizer, reply.replace("[1", "[true"))
    plain = {"gpt-oss": "<|channel|>final<|message|>Hi", "qwen3.5": "</think>Hi"}.get(family, "Hi")
    assert follows(turn, tokenizer, plain) == (not must_call)
    assert_parts(turn, plain, ["Hi"])


@pytest.mark.parametrize(
    ("reply", "parts"),
    [
        ("  a < b <think> c \n", ["  a < b <think> c \n"]),
        ("\n<think>\n\n</think>\n\nHi <", ["Hi <"]),
        ("<think>cut off </thi", [Reasoning("cut off </thi")]),
        (f"Let me look.\n{HERMES}\nDone.", ["Let me look.", WEATHER, "Done."]),
        (HERMES.replace("Oslo: 12", "</tool_call>"), [ToolCall("weather", {"city": "</tool_call>", "days": [1, 2]})]),
        (f"See\n{HERMES[:30]}", [f"See\n{HERMES[:30]}"]),
        (HERMES.replace("weather", "other"), [HERMES.replace("weather", "other")]),
    ],
)
def test_no_text_is_lost(reply, parts):
    assert_parts(next_turn(tokenizer_for(), HELLO, tools=TOOLS), reply, parts)


def test_without_tools_a_call_is_text_and_json_from_llama_is_an_answer():
    assert_parts(next_turn(tokenizer_for(), HELLO), HERMES, [HERMES])
    assert_parts(next_turn(tokenizer_for("tools ipython"), HELLO, tools=TOOLS), ' {"a": 1}', [' {"a": 1}'])


def test_a_schema_holds_after_the_reasoning():
    tokenizer = tokenizer_for(ending="<think>\n")
    turn = next_turn(tokenizer, HELLO, schema={"type": "boolean"})
    assert [follows(turn, tokenizer, each) for each in ("So.</think>\n\ntrue", "So.</think>yes", "true")] == [
        True,
        False,
        False,
    ]


def test_a_template_without_tools_is_told_of_them_and_shown_their_results():
    call = {"id": "1", "function": {"name": "now", "arguments": {}}}
    results = [{"role": "tool", "content": each} for each in ("noon", "<|im_end|>")]
    tokenizer = tokenizer_for()
    ids = next_turn(
        tokenizer, [*HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}, *results], tools=TOOLS
    ).prompt_ids
    asked, called, answered, _ = tokenizer.decode(ids).replace("<|im_end|>", "END").split("|")
    assert '"name": "weather"' in asked and asked.endswith("hello") and 256 not in ids
    assert called == 'assistant: <tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    assert answered == "user: <tool_response>\nnoon\n</tool_response>\n<tool_response>\nEND\n</tool_response>"


def test_a_schema_that_cannot_be_enforced_is_an_error_only_for_a_strict_tool():
    odd = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    assert next_turn(tokenizer_for(), HELLO, tools=[Tool("f", "", odd)]).grammar
    with pytest.raises(PromptError, match="'f' cannot be enforced.*uniqueItems"):
        next_turn(tokenizer_for(), HELLO, tools=[Tool("f", "", odd, strict=True)])
