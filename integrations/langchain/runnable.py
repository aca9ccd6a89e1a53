"""`GuardRunnable`: a step before, after or around any model in a chain."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import (
    Runnable,
    RunnableBranch,
    RunnableConfig,
    RunnableLambda,
    RunnableSequence,
    RunnableSerializable,
)
from langchain_core.runnables.config import run_in_executor

from guard.core import Guard
from guard.decision.policy import Action, Policy
from guard.decision.verdict import Verdict
from guard.defaults import Side
from guard.errors import Blocked, GuardError
from guard.integrations.langchain.messages import (
    conversation,
    refusal,
    tagged,
    text_of,
    unobserved,
)
from guard.text.chat import Passage

# A response head reads replies, so a reply that comes alone is given something to answer.
NO_PROMPT = "Say something."


class _Refused(NamedTuple):
    verdict: Verdict


class GuardRunnable(Runnable[Any, Any]):
    """Passes clean input on as it is. An `AIMessage` is a response; anything else is a prompt.

    `side="response"` is for a model that returns strings. In `guard | llm`, a blocked prompt
    skips the model and gives the refusal. Anywhere else nothing can skip the next step, so a
    blocked prompt raises `Blocked`.
    """

    def __init__(
        self,
        guard: Guard,
        action: Action | None = None,
        policy: Policy | None = None,
        side: Side | None = None,
    ) -> None:
        self.guard, self.side = guard, side
        self.policy = Policy.of(action, policy, guard.categories)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return self.batch([input], config)[0]

    def batch(
        self,
        inputs: list[Any],
        config: RunnableConfig | list[RunnableConfig] | None = None,
        *,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> list[Any]:
        if not inputs:
            return []
        return self._batch_with_config(
            self._judge, inputs, config, return_exceptions=return_exceptions
        )

    async def abatch(
        self,
        inputs: list[Any],
        config: RunnableConfig | list[RunnableConfig] | None = None,
        *,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> list[Any]:
        return await run_in_executor(
            None, self.batch, inputs, config, return_exceptions=return_exceptions
        )

    def __or__(self, other: Any) -> RunnableSerializable[Any, Any]:
        screen = _Screen(self.guard, policy=self.policy, side=self.side)
        return RunnableSequence(screen, RunnableBranch((_is_refused, self._answer_refused), other))

    def wrap(self, model: Runnable[Any, Any]) -> Runnable[Any, Any]:
        """Guard both sides of `model`. No callback or event sees its reply before the verdict."""

        def respond(prompt: Any) -> Any:
            with unobserved(self.policy.response != "tag"):
                reply = model.invoke(prompt)
            text = text_of(reply) if isinstance(reply, BaseMessage) else reply
            return self._answer(
                reply, self.guard.verdicts([self.guard.encode(conversation(prompt), text)])[0]
            )

        return self | RunnableLambda(respond)

    def _judge(self, inputs: Sequence[Any]) -> list[Any]:
        """A bad or blocked input becomes its own exception, and its batch-mates go on."""
        results: dict[int, Any] = {}
        passages: dict[int, Passage] = {}
        for index, value in enumerate(inputs):
            try:
                passages[index] = self._encode(value)
            except GuardError as error:
                results[index] = error
        for index, verdict in zip(passages, self.guard.verdicts([*passages.values()]), strict=True):
            try:
                results[index] = self._answer(inputs[index], verdict)
            except Blocked as error:
                results[index] = error
        return [results[index] for index in range(len(inputs))]

    def _encode(self, value: Any) -> Passage:
        messages = conversation(value)
        if (self.side or ("response" if isinstance(value, AIMessage) else "prompt")) == "prompt":
            return self.guard.encode(messages)
        return self.guard.encode(messages[:-1] or NO_PROMPT, messages[-1].content)

    def _answer(self, value: Any, verdict: Verdict) -> Any:
        if not self.policy.enforce(verdict):
            is_message = isinstance(value, BaseMessage)
            return tagged(value, **{verdict.side: verdict}) if is_message else value
        if verdict.side == "prompt":
            return self._refuse_prompt(verdict)
        return (
            self.policy.refusal
            if isinstance(value, str)
            else refusal(self.policy, response=verdict)
        )

    def _answer_refused(self, refused: _Refused) -> AIMessage:
        return refusal(self.policy, prompt=refused.verdict)

    def _refuse_prompt(self, verdict: Verdict) -> Any:
        raise Blocked(verdict)


class _Screen(GuardRunnable):
    """The first step of `guard | llm`, whose second step knows what to do with a refusal."""

    def _refuse_prompt(self, verdict: Verdict) -> Any:
        return _Refused(verdict)


def _is_refused(value: Any) -> bool:
    return isinstance(value, _Refused)
