"""What a client is told when its request fails."""

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from guard.errors import GuardError, ModelError, explain


class UpstreamError(HTTPException):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(status, message)
        self.code = code


def describe(error: Exception) -> tuple[int, str, str | None]:
    """A status, a message that quotes no text, and OpenAI's error code if there is one."""
    if isinstance(error, HTTPException):
        return error.status_code, error.detail, getattr(error, "code", None)
    if isinstance(error, ValidationError):
        return 400, explain(error), None
    if isinstance(error, GuardError):
        return 500 if isinstance(error, ModelError) else 400, str(error), None
    if isinstance(error, ClientDisconnect):
        return 499, "The client left.", None
    return 500, f"Guard failed with {type(error).__name__}.", None
