"""The syntaxes in which models call tools. Each can be read, and given as a grammar."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from crosstie.plugins.generation.grammars import json_rule

Schema = Mapping[str, Any]
_DESCRIPTIVE = {"description", "title", "default", "examples"}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Schema = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False
    """A schema that cannot be enforced is an error. Otherwise such a tool takes any object."""


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Rules:
    """The rules of a grammar that is being put together."""

    def __init__(self) -> None:
        self.lines = ["TEXT: /(.|\\n)*/"]

    def add(self, expansion: str, lazy: bool = False) -> str:
        name = f"r{len(self.lines)}"
        self.lines.append(f"{name}{'[lazy]' if lazy else ''}: {expansion}")
        return name

    def json(self, schema: Schema, root: Schema | None = None) -> str:
        """`root` holds the definitions that a part of a schema refers to."""
        return self.add(
            json_rule({**{key: root[key] for key in ("$defs", "definitions") if root and key in root}, **schema})
        )

    def text_through(self, end: str) -> str:
        return self.add(f"TEXT {literal(end)}", lazy=True)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _is_just(schema: Any, kind: str, *keywords: str) -> bool:
    return (
        isinstance(schema, Mapping)
        and schema.get("type") == kind
        and schema.keys() <= {"type", *keywords, *_DESCRIPTIVE}
    )


def _not_json(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _loaded(text: str) -> Any:
    return json.loads(text, parse_constant=_not_json, strict=False)


class Syntax(ABC):
    """Of what stands between the marks that open and close a call."""

    @abstractmethod
    def read(self, text: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
        """Raises ValueError if the text is not in this syntax."""

    @abstractmethod
    def rule(self, tool: Tool, rules: Rules) -> str: ...


@dataclass(frozen=True)
class JsonObjects(Syntax):
    """{"name": NAME, "arguments": {...}}. Several may follow each other, or stand in a list."""

    key: str = "arguments"
    before: str = ""
    after: str = ""

    def read(self, text: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
        found, decoder = [], json.JSONDecoder(parse_constant=_not_json, strict=False)
        while text := text.lstrip(" \n;"):
            value, end = decoder.raw_decode(text)
            found += value if isinstance(value, list) else [value]
            text = text[end:]
        if not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in found):
            raise ValueError("a call has no name")
        arguments = [each.get("arguments", each.get("parameters", {})) for each in found]
        return [
            ToolCall(each["name"], _loaded(given) if isinstance(given, str) else given)
            for each, given in zip(found, arguments, strict=True)
        ]

    def rule(self, tool: Tool, rules: Rules) -> str:
        head = f'{self.before}{{"name": {json.dumps(tool.name)}, "{self.key}": '
        return f"{literal(head)} {rules.json(tool.parameters)} {literal('}' + self.after)}"


@dataclass(frozen=True)
class NameThenJson(Syntax):
    """`head` has {} in the place of the name. `pattern` matches every form of the head, with the name as its group."""

    head: str
    pattern: str

    def read(self, text: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
        if not (head := re.match(self.pattern, text)):
            raise ValueError("a call has no name")
        return [ToolCall(head[1], _loaded(text[head.end() :]))]

    def rule(self, tool: Tool, rules: Rules) -> str:
        return f"{literal(self.head.format(tool.name))} {rules.json(tool.parameters)}"


class Tags(Syntax):
    """<function=NAME>, then each value between <parameter=KEY> and </parameter>. A plain string has no quotes."""

    def read(self, text: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
        call = re.fullmatch(r"\s*<function=([^>]+)>(.*)</function>\s*", text, re.DOTALL)
        if not call or call[1] not in tools:
            raise ValueError("it is no call of a known function")
        schemas = tools[call[1]].parameters.get("properties", {})
        pairs = re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", call[2], re.DOTALL)
        return [ToolCall(call[1], {key: self._value(value, schemas.get(key)) for key, value in pairs})]

    @staticmethod
    def _value(text: str, schema: Any) -> Any:
        if _is_just(schema, "string", "enum"):
            return text
        try:
            value = _loaded({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
        except ValueError:
            return text
        wants_text = isinstance(schema, Mapping) and schema.get("type") == "string"
        return text if wants_text and not isinstance(value, str) else value

    def rule(self, tool: Tool, rules: Rules) -> str:
        parts, end = [literal(f"\n<function={tool.name}>\n")], "\n</parameter>\n"
        for key, schema in tool.parameters.get("properties", {}).items():
            if _is_just(schema, "string"):
                value = rules.text_through(end)
            elif _is_just(schema, "string", "enum"):
                value = f"({' | '.join(literal(str(each) + end) for each in schema['enum'])})"
            else:
                value = f"{rules.json(schema, tool.parameters)} {literal(end)}"
            opening = literal(f"<parameter={key}>\n")
            parts.append(f"({opening} {value}){'' if key in tool.parameters.get('required', ()) else '?'}")
        return " ".join([*parts, literal("</function>\n")])


class BareKeys(Syntax):
    """call:NAME{key:value}, which is JSON but for its bare keys and the token that quotes its strings."""

    QUOTE = '<|"|>'
    _PIECE = re.compile(r'<\|"\|>(.*?)<\|"\|>|"(?:[^"\\]|\\.)*"|([\w.-]+)(?=\s*:)', re.DOTALL)

    def read(self, text: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
        def quoted(piece: re.Match[str]) -> str:
            return piece[0] if piece.lastindex is None else json.dumps(piece[piece.lastindex])

        if not (call := re.fullmatch(r"\s*call:([^{]+)(\{.*)", text, re.DOTALL)):
            raise ValueError("a call has no name")
        return [ToolCall(call[1], _loaded(self._PIECE.sub(quoted, call[2])))]

    def rule(self, tool: Tool, rules: Rules) -> str:
        return f"{literal('call:' + tool.name)} {self._value(tool.parameters, tool.parameters, rules)}"

    def _value(self, schema: Any, root: Schema, rules: Rules) -> str:
        """What this syntax has no grammar for is written as JSON, which `read` also takes."""
        if _is_just(schema, "string"):
            return f"{literal(self.QUOTE)} {rules.text_through(self.QUOTE)}"
        if _is_just(schema, "string", "enum"):
            return f"({' | '.join(literal(self.QUOTE + str(each) + self.QUOTE) for each in schema['enum'])})"
        if _is_just(schema, "array", "items") and "items" in schema:
            item = rules.add(self._value(schema["items"], root, rules))
            return f'"[" ({item} ("," {item})*)? "]"'
        if not (
            _is_just(schema, "object", "properties", "required", "additionalProperties") and schema.get("properties")
        ):
            return rules.json(schema, root)
        members = [
            (rules.add(f"{literal(key + ':')} {self._value(each, root, rules)}"), key in schema.get("required", ()))
            for key, each in sorted(schema["properties"].items())
        ]
        ways = []
        for at, (first, required) in enumerate(members):
            ways.append(
                " ".join([first, *(f'("," {member}){"" if needed else "?"}' for member, needed in members[at + 1 :])])
            )
            if required:
                return f'"{{" ({" | ".join(ways)}) "}}"'
        return f'"{{" ({" | ".join(ways)})? "}}"'
