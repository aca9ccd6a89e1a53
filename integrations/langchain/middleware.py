"""`GuardMiddleware`: guards an agent's input, tool results and output, whatever its model."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from langchain.agents.middleware import (
    AgentMiddleware,
    AgentState,
    ModelRequest,
    ModelResponse,
    ToolCallRequest,
    hook_config,
)
from langchain_core.messages import AIMessage, ToolMessage, convert_to_messages
from langchain_core.runnables.config import run_in_executor
from langgraph.types import Command

from guard.core import Guard
from guard.decision.policy import Action, Policy
from guard.integrations.langchain.messages import (
    conversation,
    metadata,
    refusal,
    tagged,
    text_of,
    unobserved,
)
from guard.text.messages import turn_start

WITHHELD = "[Withheld by the content filter.]"


class GuardMiddleware(AgentMiddleware):
    """Tool results follow the policy for prompts. List this middleware last, next to the model."""

    def __init__(
        self, guard: Guard, action: Action | None = None, policy: Policy | None = None
    ) -> None:
        super().__init__()
        self.guard = guard
        self.policy = Policy.of(action, policy, guard.categories)

    @hook_config(can_jump_to=["end"])
    def before_model(self, state: AgentState[Any], runtime: Any) -> dict[str, Any] | None:
        messages = state["messages"]
        parsed = conversation(messages)
        verdict = self.guard.verdicts([self.guard.encode(parsed)])[0]
        if not self.policy.enforce(verdict):
            return {"messages": [tagged(messages[-1], prompt=verdict)]}
        # Left in the state, the text would reach the model with the next turn.
        first = turn_start(parsed)
        if verdict.span is not None:
            first = min(first, verdict.span.message)
        withheld = [
            message.model_copy(update={"content": WITHHELD})
            for message in messages[first:]
            if message.type != "system"
        ]
        return {"messages": [*withheld, refusal(self.policy, prompt=verdict)], "jump_to": "end"}

    @hook_config(can_jump_to=["end"])
    async def abefore_model(self, state: AgentState[Any], runtime: Any) -> dict[str, Any] | None:
        return await run_in_executor(None, self.before_model, state, runtime)

    def wrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], ModelResponse]
    ) -> ModelResponse:
        with unobserved(self.policy.response != "tag"):
            response = handler(request)
        return self._judge_response(request, response)

    async def awrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        with unobserved(self.policy.response != "tag"):
            response = await handler(request)
        return await run_in_executor(None, self._judge_response, request, response)

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]
    ) -> Any:
        with self._unobserved_tool(request):
            result = handler(request)
        return self._judge_result(result)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        with self._unobserved_tool(request):
            result = await handler(request)
        return await run_in_executor(None, self._judge_result, result)

    def _judge_response(self, request: ModelRequest, response: ModelResponse) -> ModelResponse:
        system = [request.system_message] if request.system_message else []
        replies = [message for message in response.result if isinstance(message, AIMessage)]
        text = "\n".join(map(text_of, replies))
        passage = self.guard.encode(conversation([*system, *request.messages]), text)
        verdict = self.guard.verdicts([passage])[0]
        if self.policy.enforce(verdict):
            message = refusal(self.policy, response=verdict)
            message.usage_metadata = replies[0].usage_metadata
            return ModelResponse([message])
        return replace(response, result=[tagged(m, response=verdict) for m in response.result])

    def _judge_result(self, result: Any) -> Any:
        if isinstance(result, list):
            return list(map(self._judge_result, result))
        if isinstance(result, Command) and isinstance(result.update, dict):
            if not (messages := result.update.get("messages")):
                return result
            judged = self._judge_result(convert_to_messages(messages))
            return replace(result, update=result.update | {"messages": judged})
        if not isinstance(result, ToolMessage):
            return result
        verdict = self.guard.verdicts([self.guard.encode(conversation(result))])[0]
        if not self.policy.enforce(verdict):
            return tagged(result, prompt=verdict)
        facts = metadata(True, prompt=verdict)
        update = {
            "content": WITHHELD,
            "artifact": None,
            "status": "error",
            "response_metadata": facts,
        }
        return result.model_copy(update=update)

    @contextmanager
    def _unobserved_tool(self, request: ToolCallRequest) -> Iterator[None]:
        # The tool node invokes the tool with this very dict, one for each call.
        config, hide = request.runtime.config, self.policy.prompt != "tag"
        callbacks = config.get("callbacks")
        config["callbacks"] = [] if hide else callbacks
        try:
            yield
        finally:
            config["callbacks"] = callbacks
