"""A model's tokenizer, whichever file it came from."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from crosstie.plugins.files.errors import PromptError, PromptTooLong
from crosstie.plugins.files.text.stream import TextStream

if TYPE_CHECKING:
    from crosstie.plugins.files.text.template import ChatTemplate

# Files often name only one of the tokens that end a turn.
_ENDINGS = (
    "<|im_end|>",
    "<|endoftext|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|end|>",
    "<end_of_turn>",
    "<turn|>",
)
# In gpt-oss's format, <|end|> closes only one of a reply's messages.
_ENDINGS_WITH_CHANNELS = ("<|return|>", "<|call|>", "<|endoftext|>")
# A noncharacter, which Unicode sets aside for a program's own use.
_BREAK = "\ufdd0"
_CUT = "\ufdd1"
_ALWAYS_READ = 2**16


class Vocabulary(Protocol):
    size: int

    @property
    def controls(self) -> Mapping[str, int]:
        """The tokens that give a conversation its structure, and are not part of any text."""

    def encode(self, text: str) -> list[int]: ...

    def spelling(self, token: int) -> str: ...

    def token_bytes(self, token: int) -> bytes: ...


class Tokenizer:
    """It may be shared between threads."""

    def __init__(
        self,
        source: str,
        vocabulary: Vocabulary,
        *,
        bos_id: int | None = None,
        eos_id: int | None = None,
        stop_ids: Iterable[int] = (),
        add_bos: bool = False,
        chat_template: str | None = None,
    ) -> None:
        self._source, self._vocabulary, self._template_text = source, vocabulary, chat_template
        self._control_ids = frozenset(vocabulary.controls.values())
        self._add_bos = add_bos
        self.size, self.bos_id, self.eos_id = vocabulary.size, bos_id, eos_id
        usual = _ENDINGS_WITH_CHANNELS if "<|channel|>" in vocabulary.controls else _ENDINGS
        endings = (eos_id, *stop_ids, *map(vocabulary.controls.get, usual))
        self.stop_ids = frozenset(token for token in endings if token is not None)
        """The tokens that end a reply."""

    @property
    def has_chat_template(self) -> bool:
        return bool(self._template_text)

    @property
    def chat_template(self) -> str:
        return self._template_text or ""

    def encode(self, text: str, context: int | None = None) -> list[int]:
        """Raw text, in which a control token's spelling stands for it. One BOS leads, if the model wants it.

        Given the `context` that the text must fit, one that is far longer is refused without being read in full.
        """
        self._refuse_far_too_long(text, context)
        return self._with_bos(self._encode(text))

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        context: int | None = None,
        /,
        *,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> list[int]:
        """A conversation and the start of the reply. What a message says stays text, even if it spells a control.

        With `continue_final_message`, the reply goes on from the end of the last message.
        """
        guarded = [self._guard(with_parts_joined(message)) for message in messages]
        if "tools" in variables:
            variables["tools"] = self._guard(variables["tools"])
        if continue_final_message:
            if not guarded or not isinstance(guarded[-1].get("content"), str):
                raise PromptError("there is no last message with a text to continue")
            guarded[-1]["content"] += _CUT
            text, found, _ = self.render_chat(guarded, **variables | {"add_generation_prompt": False}).rpartition(_CUT)
            if not found:
                raise PromptError(f"the chat template of {self._source} leaves out the message that is to be continued")
        else:
            text = self.render_chat(guarded, **variables)
        self._refuse_far_too_long(text, context)
        first, *others = text.split(_BREAK)
        return self._with_bos(self._encode(first) + [token for piece in others for token in self._continue(piece)])

    def encode_piece(self, text: str) -> list[int]:
        """Tokens for the middle of a reply, none of which is a control."""
        return [token for piece in self._guard(text).split(_BREAK) for token in self._continue(piece)]

    def render_chat(self, messages: Sequence[Mapping[str, Any]], /, **variables: Any) -> str:
        """`variables` reach the template, as `enable_thinking=False` does Qwen's."""
        marks = {"bos_token": self.bos_id, "eos_token": self.eos_id}
        spelt = {name: "" if token is None else self._vocabulary.spelling(token) for name, token in marks.items()}
        return self._template.render({"add_generation_prompt": True, **variables, **spelt, "messages": messages})

    def token_bytes(self, token: int) -> bytes:
        """Nothing for a control token, or for a row that pads the model's vocabulary."""
        plain = 0 <= token < self.size and token not in self._control_ids
        return self._vocabulary.token_bytes(int(token)) if plain else b""

    def speller(self, spelt: Collection[str]) -> Callable[[int], bytes]:
        """`token_bytes`, but for these control tokens, which it spells out."""
        shown = {token: name.encode() for name, token in self._vocabulary.controls.items() if name in spelt}
        return lambda token: shown.get(token) or self.token_bytes(token)

    def stream(self, stop: Iterable[str] = (), *, controls: bool = False, spelt: Collection[str] = ()) -> TextStream:
        """`controls` spells out the control tokens. Otherwise only those in `spelt` are, but any may be in a stop."""
        stops = [stop] if isinstance(stop, str) else list(stop)
        if controls:
            return TextStream(self.spelt_bytes, stops)
        unshown = {name for each in stops for name in self._any_control.findall(each)}.difference(spelt)
        return TextStream(self.speller({*spelt, *unshown}), stops, unshown)

    def decode(self, tokens: Iterable[int], *, controls: bool = False) -> str:
        """The same text as a stream gives."""
        return "".join(map(self.stream(controls=controls).push, tokens))

    @cached_property
    def _template(self) -> "ChatTemplate":
        from crosstie.plugins.files.text.template import ChatTemplate

        if not self._template_text:
            raise PromptError(f"{self._source} has no chat template; give it raw text to continue")
        return ChatTemplate(self._template_text, self._source)

    def spelt_bytes(self, token: int) -> bytes:
        return self._vocabulary.spelling(int(token)).encode() if token in self._control_ids else self.token_bytes(token)

    def _encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise PromptError(f"the prompt is not valid UTF-8 near {text[error.start : error.start + 8]!a}") from None
        return self._vocabulary.encode(text)

    def _continue(self, text: str) -> list[int]:
        """Tokens for the middle of a text, without the space that some vocabularies put at its start."""
        lead, tokens = self._encode("\n"), self._encode("\n" + text)
        return tokens[len(lead) :] if tokens[: len(lead)] == lead else self._encode(text)

    def _refuse_far_too_long(self, text: str, context: int | None) -> None:
        length = max((context or len(text)) * 16, _ALWAYS_READ)
        while context and length < len(text):
            if len(self._encode(text[:length])) > 2 * context:
                raise PromptTooLong(
                    f"the prompt has {len(text):,} characters, far more than fit the context of {context:,} tokens; "
                    "shorten it, or raise --ctx"
                )
            length *= 2

    def _with_bos(self, tokens: list[int]) -> list[int]:
        if self._add_bos and self.bos_id is not None and tokens[:1] != [self.bos_id]:
            return [self.bos_id, *tokens]
        return tokens

    @cached_property
    def _any_control(self) -> re.Pattern[str]:
        names = sorted((name for name in self._vocabulary.controls if len(name) > 1), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, names)) or "(?!)")

    def _guard(self, value: Any) -> Any:
        """With a break in each spelling of a control, in texts at any depth."""
        if isinstance(value, Mapping):
            return {self._guard(key): self._guard(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._guard(each) for each in value]
        while isinstance(value, str) and self._any_control.search(value):
            value = self._any_control.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)
        return value


def with_parts_joined(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """The message with one text as its content, where that is a list of parts."""
    parts = message.get("content")
    if not isinstance(parts, list | tuple):
        return message
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        raise PromptError("a message's content may hold only text parts")
    return {**message, "content": "".join(part["text"] for part in parts)}
