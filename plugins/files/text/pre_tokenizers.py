"""How each family of byte-level BPE cuts a text into words. A GGUF file gives only the family's name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    """Each pattern cuts further the pieces that those before it made."""

    patterns: tuple[str, ...]
    whole_words: bool = False
    """A word that is in the vocabulary is not merged up from its bytes."""
    composed: bool = False
    """The text is put in Unicode's NFC first."""
    add_bos: bool = False


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}") -> tuple[str]:
    return (rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _cased_words(digits: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)

_FAMILIES = {
    "gpt-2 olmo mpt": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 pixtral": PreTokenizer(_words(_THREE_DIGITS), whole_words=True, add_bos=True),
    "dbrx smaug-bpe": PreTokenizer(_words(_THREE_DIGITS)),
    "qwen2 deepseek-r1-qwen": PreTokenizer(_words(_DIGIT), composed=True),
    "qwen35": PreTokenizer(_words(_DIGIT, r"\p{L}\p{M}"), composed=True),
    "tekken": PreTokenizer(_cased_words(_DIGIT), whole_words=True, add_bos=True),
    "gpt-4o llama4": PreTokenizer(_cased_words(_THREE_DIGITS, _CONTRACTION + "?")),
    "deepseek-v3": PreTokenizer(_DEEPSEEK_V3),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
}
PRE_TOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}
