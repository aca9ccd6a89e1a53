"""`GuardMiddleware`: guards an agent's input, tool results and output, whatever its model."""

import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from typing import Any

from langchain.agents.middleware import (
    AgentMiddleware,
    AgentState,
    ModelRequest,
    ModelResponse,
    ToolCallRequest,
    hook_config,
)
from langchain.agents.structured_output import StructuredOutputError
from langchain_core.callbacks import AsyncCallbackManager, CallbackManager
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_messages
from langgraph.types import Command

from guard.core import Guard
from guard.decision.callbacks import in_thread
from guard.decision.enforcer import raise_if_asked
from guard.decision.policy import Action, Policy
from guard.decision.verdict import Decision, Verdict
from guard.integrations.langchain.checker import Checker, Outcome
from guard.integrations.langchain.messages import (
    conversation,
    refusal,
    reply_of,
    tagged,
    unobserved,
    with_artifact,
)
from guard.integrations.langchain.models import filtered, silenced
from guard.text.messages import turn_start

WITHHELD = "[Withheld by the content filter.]"


class GuardMiddleware(AgentMiddleware):
    """Tool results follow the policy for prompts. List this middleware last, next to the model.

    With `raise`, the turn first ends as with `block`, so that a saved thread can go on.
    """

    def __init__(
        self,
        guard: Guard,
        action: Action | None = None,
        policy: Policy | None = None,
        record: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        self.guard, self._checker = guard, Checker(guard, action, policy, record)
        self.policy = self._checker.policy

    @hook_config(can_jump_to=["end"])
    def before_model(self, state: AgentState[Any], runtime: Any) -> dict[str, Any] | None:
        messages, withheld = state["messages"], []
        results = takewhile(lambda message: isinstance(message, ToolMessage), reversed(messages))
        decision = next(filter(None, map(self._to_raise, results)), None)
        if decision is None:
            outcome = self._checker.check("prompt", lambda: (conversation(messages), None), False)
            if not (decision := outcome.refused):
                return {"messages": [tagged(messages[-1], outcome.facts)]}
            # Left in the state, the text would reach the model with the next turn.
            first = turn_start(conversation(messages)) if self.guard.scope == "turn" else 0
            withheld = [_withheld(m) for m in messages[first:] if m.type != "system"]
        # An earlier turn's answer must not pass for this one's.
        stale = {"structured_response": None} if "structured_response" in state else {}
        return {"messages": [*withheld, refusal(decision)], "jump_to": "end", **stale}

    @hook_config(can_jump_to=["end"])
    async def abefore_model(self, state: AgentState[Any], runtime: Any) -> dict[str, Any] | None:
        return await in_thread(self.before_model, state, runtime)

    def after_agent(self, state: AgentState[Any], runtime: Any) -> None:
        if decision := self._to_raise(state["messages"][-1]):
            raise_if_asked(decision)

    async def aafter_agent(self, state: AgentState[Any], runtime: Any) -> None:
        self.after_agent(state, runtime)

    def wrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], ModelResponse]
    ) -> ModelResponse:
        seen: list[Outcome] = []
        response = ModelResponse([])
        with self._filtered(request, seen) as guarded:
            response = handler(guarded)
        return self._judge_response(request, response, seen)

    async def awrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        seen: list[Outcome] = []
        response = ModelResponse([])
        with self._filtered(request, seen) as guarded:
            response = await handler(guarded)
        return await in_thread(self._judge_response, request, response, seen)

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]
    ) -> Any:
        if not self.policy.can_stop("prompt"):
            return self._judge_result(handler(request))
        run = _tool_callbacks(CallbackManager, request).on_tool_start(**_tool_start(request))
        try:
            with _unobserved_tool(request) as silent:
                result = self._judge_result(handler(silent))
        except BaseException as error:
            run.on_tool_error(error)
            raise
        run.on_tool_end(result)
        return result

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        if not self.policy.can_stop("prompt"):
            return await in_thread(self._judge_result, await handler(request))
        run = await _tool_callbacks(AsyncCallbackManager, request).on_tool_start(
            **_tool_start(request)
        )
        try:
            with _unobserved_tool(request) as silent:
                result = await in_thread(self._judge_result, await handler(silent))
        except BaseException as error:
            await run.on_tool_error(error)
            raise
        await run.on_tool_end(result)
        return result

    @contextmanager
    def _filtered(self, request: ModelRequest, seen: list[Outcome]) -> Iterator[ModelRequest]:
        """A model that is no plain chat model cannot stream through the filter, and runs unseen."""
        hides = self.policy.can_stop("response")
        model = filtered(request.model, self._checker, seen) if hides else request.model
        try:
            with unobserved(model is None):
                yield request.override(model=model or silenced(request.model))
        except StructuredOutputError:  # The refusal is not in the format that was asked for.
            if not seen or not seen[-1].refused:
                raise

    def _judge_response(
        self, request: ModelRequest, response: ModelResponse, seen: list[Outcome]
    ) -> ModelResponse:
        replies = [message for message in response.result if isinstance(message, AIMessage)]
        system = [request.system_message] if request.system_message else []
        outcome = (
            seen[-1]
            if seen
            else self._checker.check(
                "response",
                lambda: (
                    conversation([*system, *request.messages]),
                    reply_of(replies[0] if len(replies) == 1 else replies),
                ),
            )
        )
        asked = request.messages[-1].response_metadata.get("guard", {}) if request.messages else {}
        prompt = {"prompt": asked["prompt"]} if "prompt" in asked else {}
        facts = outcome.facts | {"guard": prompt | outcome.facts["guard"]}
        if decision := outcome.refused:
            # With the same id, a stream of messages does not show the refusal twice.
            kept = (
                {"id": replies[0].id, "usage_metadata": replies[0].usage_metadata}
                if replies
                else {}
            )
            return ModelResponse([tagged(refusal(decision).model_copy(update=kept), facts)])
        return replace(response, result=[tagged(message, facts) for message in response.result])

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
        outcome = self._checker.check("prompt", lambda: ([with_artifact(result)], None), False)
        if outcome.refused:
            result = _withheld(result).model_copy(update={"status": "error"})
        return tagged(result, outcome.facts)

    def _to_raise(self, message: BaseMessage) -> Decision | None:
        """The decision that a message was withheld or made for, if that asked to raise."""
        facts = message.response_metadata.get("guard", {})
        if not facts.get("action"):
            return None
        decision = self._checker.enforcer.decide(
            Verdict(**facts.get("response") or facts["prompt"])
        )
        return decision if decision.raises else None


def _withheld(message: BaseMessage) -> BaseMessage:
    """The message's place in the thread, without any of its text."""
    update: dict[str, Any] = {"content": WITHHELD, "additional_kwargs": {}, "response_metadata": {}}
    if isinstance(message, AIMessage):  # Each result that follows must still have its call.
        calls = [{**call, "name": "withheld", "args": {}} for call in message.tool_calls]
        update |= {"tool_calls": calls, "invalid_tool_calls": []}
    if isinstance(message, ToolMessage):
        update["artifact"] = None
    if " " in (message.name or ""):
        update["name"] = None
    return message.model_copy(update=update)


@contextmanager
def _unobserved_tool(request: ToolCallRequest) -> Iterator[ToolCallRequest]:
    # The tool node invokes the tool with this very dict, one for each call.
    config = request.runtime.config
    callbacks, config["callbacks"] = config.get("callbacks"), []
    try:
        tool = request.tool and request.tool.model_copy(update={"callbacks": None})
        yield request.override(tool=tool) if tool else request
    finally:
        config["callbacks"] = callbacks


def _tool_callbacks(manager: Any, request: ToolCallRequest) -> Any:
    """For a run that stands for the tool's own, and ends with the result as it was judged."""
    config, own = request.runtime.config, request.tool and request.tool.callbacks
    return manager.configure(
        config.get("callbacks"),
        own,
        inheritable_tags=config.get("tags"),
        inheritable_metadata=config.get("metadata"),
    )


def _tool_start(request: ToolCallRequest) -> dict[str, Any]:
    name, arguments = request.tool_call["name"], request.tool_call["args"]
    facts = {"name": name, "inputs": arguments, "tool_call_id": request.tool_call["id"]}
    return {"serialized": {"name": name}, "input_str": str(arguments), **facts}
