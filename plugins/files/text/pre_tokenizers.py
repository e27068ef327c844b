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

# DeepSeek lists the cased letters of an old Unicode, and leaves out some scripts.
_UNLISTED = (
    "\u0560\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7fa\uab30-\uab68"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001df2a"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?(?:(?![{_UNLISTED}])[\p{{Lu}}\p{{Ll}}\p{{Lt}}])+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[\u0800-\u9fa5\uac00-\ud7ff]+",
    r"\p{N}+",
)
_UNPUNCTUATED = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_SEED_CODER = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{_DIGIT}| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"

_FAMILIES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 olmo mpt phi-2 gigachat a.x-4.0 mellum trillion granite-docling": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 pixtral midm-2.0": PreTokenizer(
        _words(_THREE_DIGITS), whole_words=True, add_bos=True
    ),
    "dbrx smaug-bpe": PreTokenizer(_words(_THREE_DIGITS)),
    "minicpm5": PreTokenizer((_THREE_DIGITS, *_words(r"\p{N}+")), whole_words=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer(_words(_DIGIT), composed=True),
    "megrez kormo f2llmv2 stablelm2": PreTokenizer(_words(_DIGIT)),
    "qwen35": PreTokenizer(_words(_DIGIT, r"\p{L}\p{M}"), composed=True),
    "tekken": PreTokenizer(_cased_words(_DIGIT), whole_words=True, add_bos=True),
    "gpt-4o llama4 kanana2": PreTokenizer(_cased_words(_THREE_DIGITS, _CONTRACTION + "?")),
    "deepseek-v3": PreTokenizer(_DEEPSEEK_V3),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "seed-coder": PreTokenizer((_SEED_CODER,)),
    "poro-chat bloom gpt3-finnish": PreTokenizer((_UNPUNCTUATED,)),
    "viking": PreTokenizer((_UNPUNCTUATED, _DIGIT)),
}
PRE_TOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}
