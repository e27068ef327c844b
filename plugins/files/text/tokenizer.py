"""A model's tokenizer, whichever file it came from."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from crosstie.plugins.files.errors import PromptError, PromptTooLong
from crosstie.plugins.files.text.stream import TextStream

if TYPE_CHECKING:
    from crosstie.plugins.files.text.template import ChatTemplate

# Files often name only one of the tokens that end a turn.
_ENDINGS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>", "<end_of_turn>")
# A noncharacter, which Unicode sets aside for a program's own use.
_BREAK = "\ufdd0"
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
        endings = (eos_id, *stop_ids, *map(vocabulary.controls.get, _ENDINGS))
        self.stop_ids = frozenset(token for token in endings if token is not None)
        """The tokens that end a reply."""

    @property
    def has_chat_template(self) -> bool:
        return bool(self._template_text)

    def encode(self, text: str, context: int | None = None) -> list[int]:
        """Raw text, in which a control token's spelling stands for it. One BOS leads, if the model wants it.

        Given the `context` that the text must fit, one that is far longer is refused without being read in full.
        """
        self._refuse_far_too_long(text, context)
        return self._with_bos(self._encode(text))

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], context: int | None = None, /, **variables: Any
    ) -> list[int]:
        """A conversation and the start of the reply. What a message says stays text, even if it spells a control."""
        guarded = [
            {key: self._guard(value) if isinstance(value, str) else value for key, value in message.items()}
            for message in messages
        ]
        text = self.render_chat(guarded, **variables)
        self._refuse_far_too_long(text, context)
        first, *others = text.split(_BREAK)
        return self._with_bos(self._encode(first) + [token for piece in others for token in self._continue(piece)])

    def render_chat(self, messages: Sequence[Mapping[str, Any]], /, **variables: Any) -> str:
        """`variables` reach the template, as `enable_thinking=False` does Qwen's."""
        marks = {"bos_token": self.bos_id, "eos_token": self.eos_id}
        spelt = {name: "" if token is None else self._vocabulary.spelling(token) for name, token in marks.items()}
        return self._template.render({"add_generation_prompt": True, **variables, **spelt, "messages": messages})

    def token_bytes(self, token: int) -> bytes:
        """Nothing for a control token, or for a row that pads the model's vocabulary."""
        plain = 0 <= token < self.size and token not in self._control_ids
        return self._vocabulary.token_bytes(int(token)) if plain else b""

    def stream(self, stop: Iterable[str] = (), *, controls: bool = False) -> TextStream:
        """`controls` spells out the control tokens, which are otherwise left out."""
        return TextStream(self._spelt_bytes if controls else self.token_bytes, stop)

    def decode(self, tokens: Iterable[int], *, controls: bool = False) -> str:
        """The same text as a stream gives."""
        return "".join(map(self.stream(controls=controls).push, tokens))

    @cached_property
    def _template(self) -> "ChatTemplate":
        from crosstie.plugins.files.text.template import ChatTemplate

        if not self._template_text:
            raise PromptError(f"{self._source} has no chat template; give it raw text to continue")
        return ChatTemplate(self._template_text, self._source)

    def _spelt_bytes(self, token: int) -> bytes:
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

    def _guard(self, text: str) -> str:
        for control in self._vocabulary.controls:
            text = text.replace(control, control[:1] + _BREAK + control[1:]) if control[1:] else text
        return text
