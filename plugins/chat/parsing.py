"""Splits a reply, as it arrives, into reasoning, content and calls."""

import re
from collections.abc import Mapping
from typing import Literal

from crosstie.plugins.chat.calls import Tool, ToolCall
from crosstie.plugins.chat.formats import Format


class Reasoning(str):
    """A piece of what the model thinks before it answers."""


Part = str | Reasoning | ToolCall
"""A plain string is content."""


class ReplyParser:
    """Its parts do not depend on where the pieces of text end. What looks like a call and is none stays text.

    A call is given whole, once it has ended. The space round a mark is dropped, and all other text is kept as it is.
    """

    def __init__(self, format: Format, tools: Mapping[str, Tool], thinking: bool = False) -> None:
        self._format, self._tools = format, tools
        self._state: Literal["start", "reasoning", "content"] = "reasoning" if thinking else "start"
        self._held = ""
        self._opening: str | None = None
        """The mark, with the space before it, of the call that is being read."""
        self._after_mark = thinking
        self._openings = [mark for mark in format.call_openings if mark and tools]

    def push(self, text: str, last: bool = False) -> list[Part]:
        parts: list[Part] = []
        self._held += text
        while self._read_text(parts, last) if self._opening is None else self._read_call(parts, last):
            pass
        return [part for part in parts if part]

    def _text(self, text: str) -> Part:
        text = text.lstrip() if self._after_mark else text
        self._after_mark &= not text
        if self._state == "start" and text.strip():
            self._state = "content"
        return Reasoning(text) if self._state == "reasoning" else text

    def _marks(self) -> list[str]:
        opening, closing = self._format.thinking
        own = {"start": [opening], "reasoning": [closing], "content": []}[self._state]
        return [*own, *self._openings, *self._format.silent]

    def _read_text(self, parts: list[Part], last: bool) -> bool:
        """Read through the next mark. False if there is none yet."""
        held, marks = self._held, self._marks()
        if (
            self._state == "start"
            and self._tools
            and "" in self._format.call_openings
            and held.lstrip().startswith("{")
        ):
            self._opening = ""
            return True
        start = len(held) - len(held.lstrip())
        if self._state == "start" and not any(held.startswith(mark[: len(held) - start], start) for mark in marks):
            self._state, marks = "content", marks[1:]
        found = [(held.find(mark), -len(mark), mark) for mark in marks if mark in held]
        unsure = len(held) if last else _where_a_mark_may_start(held, marks)
        if not found or unsure <= min(found)[0]:
            end = len(held[:unsure].rstrip()) if marks and not last else unsure
            parts.append(self._text(held[:end]))
            self._held = held[end:]
            return False
        at, _, mark = min(found)
        end = len(held[:at].rstrip())
        parts.append(self._text(held[:end]))
        self._held = held[at + len(mark) :]
        if mark in self._openings:
            self._opening = held[end : at + len(mark)]
        else:
            self._state, self._after_mark = "reasoning" if mark == self._format.thinking[0] else "content", True
        return True

    def _read_call(self, parts: list[Part], last: bool) -> bool:
        """Read through the end of a call. False if that has not come yet."""
        assert self._opening is not None
        closing = self._format.call_closing
        # A closing mark may also stand inside an argument.
        marks = re.finditer(re.escape(closing or self._format.call_openings[-1]), self._held)
        ends = [(each.start(), each.end() if closing else each.start()) for each in marks]
        for end, rest in [*ends, *([(len(self._held),) * 2] if last else [])]:
            if calls := self._calls_in(self._held[:end]):
                parts += calls
                self._held, self._opening, self._state, self._after_mark = self._held[rest:], None, "content", True
                return True
        if last:
            self._state = "content" if self._state == "start" else self._state
            parts.append(self._text(self._opening))
            self._opening = None
        return last

    def _calls_in(self, text: str) -> list[ToolCall]:
        try:
            calls = self._format.syntax.read(text, self._tools)
        except (ValueError, RecursionError):
            return []
        return calls if all(each.name in self._tools and isinstance(each.arguments, dict) for each in calls) else []


def _where_a_mark_may_start(text: str, marks: list[str]) -> int:
    """The start of the longest ending of the text that begins a mark and is not yet all of it."""
    for at in range(max(len(text) - max(map(len, marks), default=0), 0), len(text)):
        if any(mark.startswith(text[at:]) and mark != text[at:] for mark in marks):
            return at
    return len(text)
