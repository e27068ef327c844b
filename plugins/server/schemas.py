"""What a request may ask for."""

import json
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic_core
from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from crosstie.plugins import chat
from crosstie.plugins.generation import Sampling
from crosstie.plugins.generation.sampling import MAX_TOP_K
from crosstie.plugins.generation.steering import MAX_ALTERNATIVES
from crosstie.plugins.server.errors import ApiError
from crosstie.plugins.server.fields import Fields

MAX_STOPS, MAX_STOP_LENGTH = 16, 256
MAX_MESSAGES, MAX_TOOLS, MAX_BIASES, MAX_CHOICES, MAX_INPUTS = 4096, 128, 1024, 128, 2048
MAX_SCHEMA_LENGTH = 2**16


def _at_most(count: int) -> BeforeValidator:
    """Checked before any item is, so that a long list is refused quickly."""

    def check(items: Any) -> Any:
        if isinstance(items, list | dict) and len(items) > count:
            raise ValueError(f"it has {len(items):,} items, and the limit is {count:,}")
        return items

    return BeforeValidator(check)


def _in_a_list(is_one: Callable[[Any], bool]) -> BeforeValidator:
    return BeforeValidator(lambda value: [value] if is_one(value) else value)


def _small(schema: dict[str, Any]) -> dict[str, Any]:
    if len(json.dumps(schema, allow_nan=False)) > MAX_SCHEMA_LENGTH:
        raise ValueError(f"a schema may have {MAX_SCHEMA_LENGTH:,} characters")
    return schema


Ids = Annotated[list[int], Field(fail_fast=True)]
JsonSchema = Annotated[dict[str, Any], AfterValidator(_small)]
Name = Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class StreamOptions(Fields):
    NEUTRAL: ClassVar = {"include_obfuscation": (False,), "continuous_usage_stats": (False,)}

    include_usage: bool = False


class NamedSchema(Fields):
    WITHOUT_EFFECT = ("name", "description", "strict")

    schema_: JsonSchema = Field({}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: JsonSchema | None = Field(default=None, alias="schema")
    """llama.cpp's place for it."""

    @property
    def enforced(self) -> dict[str, Any] | None:
        given = self.json_schema.schema_ if self.json_schema else self.schema_
        if given is None and self.type == "json_schema":
            raise ApiError(
                400, "missing_required_parameter", "response_format lacks its json_schema", "response_format"
            )
        return None if self.type == "text" else {"type": "object"} if given is None else given


class Generation(Fields):
    WITHOUT_EFFECT: ClassVar[tuple[str, ...]] = (
        *("user", "metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_retention", "store"),
        *("service_tier", "prediction", "cache_prompt", "keep_alive", "chat_id"),
    )
    NEUTRAL: ClassVar[dict[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("seed", "top_k", "max_tokens", "max_completion_tokens", "n_predict"), (-1,)),
        **dict.fromkeys(("best_of", "typical_p", "tfs_z", "length_penalty"), (1,)),
        **dict.fromkeys(("echo", "mirostat", "top_a", "min_tokens", "use_beam_search", "n_probs"), (0,)),
        **dict.fromkeys(("dry_multiplier", "xtc_probability", "dynatemp_range", "no_repeat_ngram_size"), (0,)),
        **dict.fromkeys(("functions", "stop_token_ids", "bad_words", "allowed_token_ids"), ([],)),
        **dict.fromkeys(("suffix", "grammar", "guided_grammar", "guided_regex", "chat_template"), ("",)),
        **dict.fromkeys(("audio", "web_search_options", "json_schema", "guided_json", "guided_choice"), ()),
        **dict.fromkeys(("structured_outputs", "prompt_logprobs", "truncate_prompt_tokens"), ()),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }

    model: str = ""
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=0, le=MAX_TOP_K)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    repeat_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: Annotated[
        dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]],
        _at_most(MAX_BIASES),
    ] = {}
    stop: Annotated[
        list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
        _at_most(MAX_STOPS),
        _in_a_list(lambda stop: isinstance(stop, str)),
    ] = []
    response_format: ResponseFormat = ResponseFormat(type="text")
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="after")
    def _one_repetition_penalty(self) -> Self:
        if len({self.repetition_penalty, self.repeat_penalty} - {None, 1.0}) > 1:
            raise ValueError("repetition_penalty and repeat_penalty are one setting, but differ")
        return self

    def sampling(self, choice: int) -> Sampling:
        return Sampling(
            self.temperature,
            self.top_k,
            self.top_p,
            self.min_p,
            None if self.seed is None else (self.seed + choice) % 2**64,
            min({self.repetition_penalty or 1.0, self.repeat_penalty or 1.0} - {1.0}, default=1.0),
            self.presence_penalty,
            self.frequency_penalty,
            {int(token): bias for token, bias in self.logit_bias.items()},
        )


class Completion(Generation):
    prompt: str | Ids
    max_tokens: int | None = Field(16, ge=1)
    logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)

    @field_validator("prompt", mode="before")
    @classmethod
    def _only_one(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise ApiError(400, "unsupported_value", "send one prompt in each request", "prompt")
            return prompt[0]
        return prompt

    @field_validator("logprobs", mode="before")
    @classmethod
    def _as_a_count(cls, logprobs: Any) -> Any:
        return None if logprobs is False else int(logprobs) if logprobs is True else logprobs


class Function(Fields):
    name: Name
    description: str = ""
    parameters: JsonSchema = {"type": "object", "properties": {}}
    strict: bool = False


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class Called(Fields):
    WITHOUT_EFFECT = ("parsed_arguments",)

    name: str
    arguments: dict[str, Any] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _from_text(cls, arguments: Any) -> Any:
        return pydantic_core.from_json(arguments.strip() or "{}") if isinstance(arguments, str) else arguments


class Call(Fields):
    WITHOUT_EFFECT = ("index",)

    id: str = ""
    type: Literal["function"] = "function"
    function: Called


class Message(Fields):
    WITHOUT_EFFECT = ("id", "annotations", "parsed", "refusal")
    NEUTRAL: ClassVar = {"tool_calls": ([],), "audio": (), "function_call": (), "images": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[Call], _at_most(MAX_TOOLS)] | None = None
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ApiError(400, "unsupported_value", "a message's content may hold only text parts", "messages")
        return "".join(part["text"] for part in content)

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ApiError(400, "missing_required_parameter", f"a message of the {self.role} needs content", "messages")
        return self

    def for_template(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True) | {"role": "system" if self.role == "developer" else self.role}


class Conversation(Fields):
    """The fields that make a chat's prompt."""

    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True), _at_most(MAX_MESSAGES)]
    tools: Annotated[list[Tool], _at_most(MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    chat_template_kwargs: Annotated[dict[str, bool | int | float | str], _at_most(MAX_TOOLS)] = {}

    def turn_options(self) -> dict[str, Any]:
        """For `chat.next_turn`."""
        offered = [] if self.tool_choice == "none" else [each.function for each in self.tools]
        if self.tool_choice == "required" and not offered:
            raise ApiError(400, "invalid_value", "tool_choice is 'required', but there are no tools", "tool_choice")
        chosen = [self.tool_choice.function] if isinstance(self.tool_choice, Tool) else offered
        own = {"add_generation_prompt", "continue_final_message", "reasoning_effort"}
        return {
            "tools": [chat.Tool(**each.model_dump()) for each in offered],
            "must_call": [] if self.tool_choice == "auto" else [each.name for each in chosen],
            "parallel_calls": self.parallel_tool_calls and not isinstance(self.tool_choice, Tool),
            "variables": self.chat_template_kwargs | self.model_dump(include=own, exclude_unset=True),
        }


class Chat(Generation, Conversation):
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "invalid_value", "top_logprobs needs logprobs to be true", "top_logprobs")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self


class Tokenize(Conversation):
    """A text, under llama.cpp's name or vLLM's, or else messages."""

    WITHOUT_EFFECT = ("model",)
    NEUTRAL: ClassVar = {"with_pieces": (False,), "return_token_strs": (False,), "parse_special": (True,)}

    messages: Annotated[list[Message], Field(fail_fast=True), _at_most(MAX_MESSAGES)] = []
    content: str | None = None
    prompt: str | None = None
    add_special: bool = False
    add_special_tokens: bool = True


class Embedding(Fields):
    WITHOUT_EFFECT = ("model", "user")

    input: Annotated[
        list[str | Ids],
        Field(min_length=1, fail_fast=True),
        _at_most(MAX_INPUTS),
        _in_a_list(
            lambda one: isinstance(one, str) or (isinstance(one, list) and bool(one) and isinstance(one[0], int))
        ),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
