"""Errors in OpenAI's shape."""

from typing import Any

from fastapi.responses import JSONResponse

import crosstie as ct


class ApiError(ct.Error):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "rate_limit_error" if self.status == 429 else None
        # What a client sent may be quoted here, and JSON lets it send half of a surrogate pair.
        message, param = (text and text.encode(errors="replace").decode() for text in (str(self), self.param))
        return {
            "error": {"message": message, "type": kind or "invalid_request_error", "param": param, "code": self.code}
        }

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}.get(
            self.status
        )
        return JSONResponse(self.body(), self.status, headers)
