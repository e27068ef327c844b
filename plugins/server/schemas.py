"""What a request may ask for. Whatever would be ignored, and so give another reply than was meant, is refused."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from crosstie.plugins.generation import Sampling
from crosstie.plugins.generation.sampling import MAX_TOP_K
from crosstie.plugins.server.errors import ApiError

MAX_STOPS, MAX_STOP_LENGTH = 16, 256

_WITHOUT_EFFECT = ("user", "metadata", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")
# Parameters that are not supported, with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "best_of"), (1,)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "logprobs", "top_logprobs", "echo", "store"), (0,)),
    **dict.fromkeys(("tools", "functions", "tool_calls", "annotations"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "suffix": ("",),
}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            key: value
            for key, value in given.items()
            if value is not None and key not in _WITHOUT_EFFECT and value not in _NEUTRAL.get(key, ())
        }


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Generation(_Strict):
    model: str = ""
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=0, le=MAX_TOP_K)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]] = Field([], max_length=MAX_STOPS)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature, top_k=self.top_k, top_p=self.top_p, min_p=self.min_p, seed=self.seed
        )


class Completion(Generation):
    prompt: str | list[int]
    max_tokens: int | None = Field(16, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _refuse_logprobs(cls, given: Any) -> Any:
        # Here, unlike in a chat, 0 asks for the chosen tokens' probabilities.
        if isinstance(given, dict) and type(given.get("logprobs")) is int:
            raise _unsupported("logprobs")
        return given

    @field_validator("prompt", mode="before")
    @classmethod
    def _only_one(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if prompt[1:]:
                raise ApiError(400, "unsupported_value", "send one prompt in each request", "prompt")
            return prompt[0]
        return prompt


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None
    reasoning_content: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ApiError(400, "unsupported_value", "a message's content may hold only text parts", "messages")
        return "".join(part["text"] for part in content)

    def for_template(self) -> dict[str, str]:
        return self.model_dump(exclude_none=True) | {"role": "system" if self.role == "developer" else self.role}


class Chat(Generation):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    chat_template_kwargs: dict[str, bool | int | float | str] = {}

    @model_validator(mode="after")
    def _one_limit(self) -> "Chat":
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self


Schema = TypeVar("Schema", bound=Generation)


def parse(schema: type[Schema], body: bytes) -> Schema:
    try:
        return schema.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
    param = ".".join(map(str, first["loc"]))[:200]
    if first["type"] == "extra_forbidden":
        raise _unsupported(param)
    if not param:
        raise ApiError(400, "invalid_json", f"the body must be a JSON object: {first['msg']}")
    code = "missing_required_parameter" if first["type"] == "missing" else "invalid_value"
    raise ApiError(400, code, f"{param}: {first['msg']}", str(first["loc"][0]))


def _unsupported(param: str) -> ApiError:
    return ApiError(400, "unsupported_parameter", f"{param} is not supported by this server; leave it out", param)
