"""`guard serve`: OpenAI's `/v1/moderations`, and a guarding proxy for chat completions."""

from guard.integrations.server.app import create_app

__all__ = ["create_app"]
