"""OpenAI's wire format, for every server. Nothing here knows an engine."""
