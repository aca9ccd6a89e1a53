"""A small moderation service that speaks OpenAI's `/v1/moderations`."""

from guard.integrations.server.app import create_app

__all__ = ["create_app"]
