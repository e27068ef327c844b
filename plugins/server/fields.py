"""Reads a request's body. An unknown field is ignored, and a known one that cannot be honoured is refused."""

import logging
from typing import Any, ClassVar, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from crosstie.plugins.server.errors import ApiError

MAX_FIELDS = 256
"""Of one object, and of the unknown ones that are logged."""

_log = logging.getLogger(__name__)
_logged: set[str] = set()


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    WITHOUT_EFFECT: ClassVar[tuple[str, ...]] = ()
    """Known, and no part of what a reply says."""
    NEUTRAL: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Values that are as if the field were absent. A field that is named only here is refused with any other."""

    @model_validator(mode="before")
    @classmethod
    def _sort_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > MAX_FIELDS:
            raise ApiError(400, "invalid_value", f"an object has {len(given):,} fields, and the limit is {MAX_FIELDS}")
        kept, known = {}, {field.alias or name for name, field in cls.model_fields.items()}
        for key, value in given.items():
            if value is None or key in cls.WITHOUT_EFFECT or value in cls.NEUTRAL.get(key, ()):
                continue
            if key in known:
                kept[key] = value
            elif key in cls.NEUTRAL:
                raise ApiError(
                    400, "unsupported_parameter", f"{key} is not supported by this server; leave it out", key
                )
            elif key[:80] not in _logged and len(_logged) < MAX_FIELDS:
                _logged.add(key[:80])
                _log.warning("the field %a is unknown, and is ignored", key[:80])
        return kept


Schema = TypeVar("Schema", bound=Fields)


def parse(schema: type[Schema], body: bytes) -> Schema:
    """In two steps, between and within which other threads run."""
    try:
        given = pydantic_core.from_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise ApiError(400, "invalid_json", f"the body must be a JSON object: {error}") from None
    if not isinstance(given, dict):
        raise ApiError(400, "invalid_json", "the body must be a JSON object")
    try:
        return schema.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
    place = ".".join(map(str, first["loc"]))[:200]
    code = "missing_required_parameter" if first["type"] == "missing" else "invalid_value"
    raise ApiError(
        400, code, f"{place}: {first['msg']}".removeprefix(": "), str(first["loc"][0]) if first["loc"] else None
    )
