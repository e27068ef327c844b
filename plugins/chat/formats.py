"""How each family of models marks its reasoning and its calls. A model's chat template shows which it has."""

from dataclasses import dataclass, replace

from crosstie.plugins.chat.calls import BareKeys, JsonObjects, NameThenJson, Syntax, Tags


@dataclass(frozen=True)
class Format:
    syntax: Syntax
    call_openings: tuple[str, ...]
    """The first is the one that a grammar asks for. An empty one means that a reply is a call if it starts with {."""
    call_closing: str = ""
    """Without one, a call lasts until the next, or to the end of the reply."""
    between_calls: str | None = ""
    """None if a reply has one call at most."""
    thinking: tuple[str, str] = ("<think>", "</think>")
    after_thinking: str = ""
    answer_opening: str = ""
    """What an answer must begin with."""
    silent: tuple[str, ...] = ()
    """Marks that belong to no part of a reply."""
    controls: tuple[str, ...] = ()
    """The control tokens that its marks are made of, besides those that are a whole mark."""
    native: bool = True
    """Whether the template itself shows the tools, their calls and their results."""

    @property
    def spelt(self) -> frozenset[str]:
        return frozenset((*self.call_openings, self.call_closing, *self.thinking, *self.silent, *self.controls))


_JSON_IN_TAGS = Format(JsonObjects(before="\n", after="\n"), ("<tool_call>",), "</tool_call>", "\n")
GENERIC = replace(_JSON_IN_TAGS, native=False)
_MISTRAL_THINKING = ("[THINK]", "[/THINK]")
_FINAL, _ASSISTANT = "<|channel|>final<|message|>", "<|start|>assistant"

_BY_SIGN = {
    "<|channel|>": Format(
        NameThenJson("functions.{} <|constrain|>json<|message|>", r"functions\.([\w.-]+).*?<\|message\|>"),
        ("<|channel|>commentary to=", "<|channel|>analysis to=", f"{_ASSISTANT} to="),
        between_calls=None,
        thinking=("<|channel|>analysis<|message|>", "<|end|>"),
        after_thinking=_ASSISTANT,
        answer_opening=_FINAL,
        silent=(
            _FINAL,
            _ASSISTANT,
            "<|channel|>commentary<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|end|>",
        ),
        controls=("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"),
    ),
    "<|tool_call>": Format(
        BareKeys(),
        ("<|tool_call>",),
        "<tool_call|>",
        thinking=("<|channel>thought", "<channel|>"),
        controls=("<|channel>", BareKeys.QUOTE),
    ),
    "<function=": replace(_JSON_IN_TAGS, syntax=Tags()),
    "<tool_call>": _JSON_IN_TAGS,
    "[ARGS]": Format(
        NameThenJson("{}[ARGS]", r"\s*([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]"),
        ("[TOOL_CALLS]",),
        thinking=_MISTRAL_THINKING,
        controls=("[ARGS]", "[CALL_ID]"),
    ),
    "[TOOL_CALLS]": Format(JsonObjects(before="[", after="]"), ("[TOOL_CALLS]",), thinking=_MISTRAL_THINKING),
    "ipython": Format(JsonObjects("parameters"), ("", "<|python_tag|>"), between_calls=None),
}
"""In the order in which their signs are looked for."""


def format_of(template: str) -> Format:
    return next((found for sign, found in _BY_SIGN.items() if sign in template and "tools" in template), GENERIC)
