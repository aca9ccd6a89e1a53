"""Guard for LangChain: a runnable, a chat model and agent middleware."""

from guard.integrations.langchain.chat import ChatGuard
from guard.integrations.langchain.middleware import GuardMiddleware
from guard.integrations.langchain.runnable import GuardRunnable

__all__ = ["ChatGuard", "GuardMiddleware", "GuardRunnable"]
