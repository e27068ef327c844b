"""Makes a conversation into the prompt of the next reply, with the grammar that it must follow and its parser."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from crosstie.plugins.chat.calls import Rules, Schema, Tool, literal
from crosstie.plugins.chat.formats import Format, format_of
from crosstie.plugins.chat.parsing import ReplyParser
from crosstie.plugins.files import PromptError, Tokenizer
from crosstie.plugins.files.text.tokenizer import with_parts_joined
from crosstie.plugins.generation import Grammar
from crosstie.plugins.generation.grammars import problem_with_schema

Message = Mapping[str, Any]
_TOKENS_OF_AN_OPENING = 32
_INSTRUCTIONS = """You can call these functions:
{tools}

To call one, reply with its name and arguments as JSON, like this:
<tool_call>
{{"name": "NAME", "arguments": {{"KEY": "VALUE"}}}}
</tool_call>
Its result then comes between <tool_response> and </tool_response>."""


@dataclass(frozen=True)
class Turn:
    """Give `grammar` and `spelt` to `Engine.submit`, and the reply's text to a `parser()`."""

    prompt_ids: list[int]
    grammar: Grammar | None
    spelt: frozenset[str]
    _format: Format
    _tools: Mapping[str, Tool]
    _thinking: bool

    def parser(self) -> ReplyParser:
        return ReplyParser(self._format, self._tools, self._thinking)


def next_turn(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    context: int | None = None,
    *,
    tools: Sequence[Tool] = (),
    must_call: Sequence[str] = (),
    parallel_calls: bool = True,
    schema: Schema | None = None,
    variables: Mapping[str, Any] | None = None,
) -> Turn:
    """The reply calls one of `must_call`, if that names any. An answer is JSON of the `schema`, if there is one.

    Messages are as OpenAI's, but a call's arguments are a dict. `variables` go to `Tokenizer.encode_chat`.
    """
    format, by_name = format_of(tokenizer.chat_template), {tool.name: tool for tool in tools}
    if len(by_name) < len(tools):
        raise PromptError("two tools have the same name")
    if unknown := [name for name in must_call if name not in by_name]:
        raise PromptError(f"the reply cannot call {unknown[0]!r}, which is not among the tools")
    described, variables = [_described(tool) for tool in tools], dict(variables or {})
    messages = list(map(with_parts_joined, messages))
    if format.native:
        variables |= {"tools": described} if tools else {}
    else:
        messages = _with_tools_as_text(messages, described)
    ids = tokenizer.encode_chat(messages, context, **variables)
    opening, closing = format.thinking
    if variables.get("continue_final_message"):
        if schema is not None or must_call:
            raise PromptError("a continued message cannot be held to a response format or a tool choice")
        ending, tools = messages[-1]["content"], ()
    else:
        ending = tokenizer.decode(ids[-_TOKENS_OF_AN_OPENING:], controls=True).rstrip()[-len(opening) :]
    thinking, grammar = ending.rfind(opening) > ending.rfind(closing), None
    if tools or schema is not None:
        rules, callable_ = Rules(), [by_name[name] for name in must_call] or tools
        reply = _reply_rule(format, rules, callable_, bool(must_call), parallel_calls, schema)
        start = (
            f"{_thinking_rule(format, rules, thinking, opening in tokenizer.chat_template, reply.free)} ({reply.text})"
        )
        grammar = Grammar(tokenizer, "\n".join([f"start: {start}", *rules.lines]), format.spelt)
    return Turn(ids, grammar, format.spelt, format, by_name, thinking)


def _described(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _with_tools_as_text(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """For a template that knows no tools. Such a one may also lack a system role, and want the roles to alternate."""
    plain: list[dict[str, Any]] = []
    for at, message in enumerate(messages):
        role, parts = message["role"], [message.get("content") or ""]
        if role == "tool":
            role, parts = "user", [f"<tool_response>\n{parts[0]}\n</tool_response>"]
        for call in (each["function"] for each in message.get("tool_calls") or ()):
            written = json.dumps({"name": call["name"], "arguments": call["arguments"]}, ensure_ascii=False)
            parts.append(f"<tool_call>\n{written}\n</tool_call>")
        if at and messages[at - 1]["role"] == "tool" and role == "user":
            parts.insert(0, plain.pop()["content"])
        kept = {key: value for key, value in message.items() if key not in ("tool_calls", "tool_call_id")}
        plain.append(kept | {"role": role, "content": "\n".join(filter(None, parts))})
    if tools and plain:
        instructions = _INSTRUCTIONS.format(
            tools="\n".join(json.dumps(each["function"], ensure_ascii=False) for each in tools)
        )
        texts = (plain[0]["content"], instructions)
        plain[0]["content"] = "\n\n".join(texts if plain[0]["role"] == "system" else texts[::-1])
    return list(plain)


def _enforceable(tool: Tool) -> Tool:
    problem = problem_with_schema(tool.parameters)
    if problem and tool.strict:
        raise PromptError(f"the parameters of the strict tool {tool.name!r} cannot be enforced: {problem}")
    if problem:
        keys = tool.parameters.get("properties")
        loose: dict[str, Any] = {"properties": {key: {} for key in keys}} if isinstance(keys, Mapping) else {}
        return replace(tool, parameters={"type": "object", **loose})
    closed = {"additionalProperties": False} if "properties" in tool.parameters else {}
    return replace(tool, parameters={"type": "object", **closed, **tool.parameters})


@dataclass(frozen=True)
class _Reply:
    text: str
    free: bool
    """Whether it may be any text, and so may hold reasoning with no rule for that."""


def _reply_rule(
    format: Format, rules: Rules, tools: Sequence[Tool], must_call: bool, parallel: bool, schema: Schema | None
) -> _Reply:
    ways, opening = [], format.call_openings[0]
    free = not must_call and schema is None and not format.answer_opening
    if not must_call:
        any_text = "TEXT" if opening else "/[^{](.|\\n)*/"
        ways.append(f"{literal(format.answer_opening)} {any_text if schema is None else rules.json(schema)}")
    if tools:
        one = rules.add(" | ".join(f"({format.syntax.rule(_enforceable(tool), rules)})" for tool in tools))
        call = f"{one} {literal(format.call_closing)}"
        more = (
            f"({literal(format.between_calls + opening)} {call})*"
            if parallel and format.between_calls is not None
            else ""
        )
        ways.append(f"{rules.text_through(opening) if free and opening else literal(opening)} {call} {more}")
    return _Reply(" | ".join(ways), free)


def _thinking_rule(format: Format, rules: Rules, opened: bool, possible: bool, free: bool) -> str:
    opening, closing = format.thinking
    space = "" if free else "/[ \\n]{1,4}/?"
    rest = f"{rules.text_through(closing)} {literal(format.after_thinking) or space}"
    if opened:
        return rest
    return f"({literal(opening)} {rest})?" if possible and not free else ""
