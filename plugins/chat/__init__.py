"""Conversations with tools and reasoning, in each model family's own format."""

from crosstie.plugins.chat.calls import Tool, ToolCall
from crosstie.plugins.chat.conversation import Turn, next_turn
from crosstie.plugins.chat.parsing import Part, Reasoning, ReplyParser

__all__ = ["Part", "Reasoning", "ReplyParser", "Tool", "ToolCall", "Turn", "next_turn"]
