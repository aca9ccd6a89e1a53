"""What LangChain's wrappers share: a guard with a policy, and perhaps a record."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from guard.core import Guard
from guard.decision.policy import Action, Policy
from guard.decision.verdict import Decision
from guard.defaults import Side
from guard.errors import InputError
from guard.integrations.langchain.messages import metadata
from guard.text.messages import Message

Exchange = tuple[Sequence[Message], Message | None]


class Outcome(NamedTuple):
    decision: Decision | None
    """None if the input could not be judged, and the policy only tags."""
    facts: dict[str, Any]
    """For `response_metadata`."""

    @property
    def refused(self) -> Decision | None:
        return self.decision if self.decision and self.decision.blocked else None


class Checker:
    def __init__(
        self,
        guard: Guard,
        action: Action | None,
        policy: Policy | None,
        record: str | os.PathLike[str] | None,
    ) -> None:
        self.guard, self.enforcer = guard, guard.enforcer(action, policy)
        self.policy, self._recorder = self.enforcer.policy, guard.recorder(record)

    def check(self, side: Side, read: Callable[[], Exchange], records: bool = True) -> Outcome:
        (outcome,) = self.check_all([(side, read)], records)
        if isinstance(outcome, InputError):
            raise outcome
        return outcome

    def check_all(
        self, asked: Sequence[tuple[Side, Callable[[], Exchange]]], records: bool = True
    ) -> list[Outcome | InputError]:
        """In shared passes. Without `records`, a clean prompt is left for its reply's row."""
        found: dict[int, Outcome | InputError] = {}
        exchanges, passages = {}, []
        for index, (side, read) in enumerate(asked):
            try:
                exchange = read()
                passages.append(self.guard.encode(*exchange))
                exchanges[index] = exchange
            except InputError as error:
                excused = Outcome(None, {"guard": {"error": str(error)}})
                found[index] = error if self.policy.can_stop(side) else excused
        for index, verdict in zip(exchanges, self.guard.verdicts(passages), strict=True):
            decision = self.enforcer.report(verdict)
            found[index] = self.outcome(exchanges[index], decision, records or decision.blocked)
        return [found[index] for index in range(len(asked))]

    def outcome(self, exchange: Exchange, decision: Decision, records: bool = True) -> Outcome:
        facts = metadata(decision)
        if self._recorder and records:
            facts["guard"]["id"] = self._recorder.write(*exchange, [decision])
        return Outcome(decision, facts)
