"""Errors in the format that OpenAI's clients understand."""

from starlette.responses import JSONResponse

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


def error_response(status: int, message: str) -> JSONResponse:
    kind = _TYPES.get(status, "invalid_request_error")
    error = {
        "message": message.encode(errors="replace").decode(),
        "type": kind,
        "param": None,
        "code": None,
    }
    return JSONResponse({"error": error}, status, {"Retry-After": "1"} if status == 429 else None)
