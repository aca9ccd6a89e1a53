"""Chat clients send the whole history again, so a refused turn must not block all later ones."""

from collections.abc import Sequence

from guard.decision.policy import Policy
from guard.text.messages import Message


def unrefused(messages: Sequence[Message], policy: Policy) -> list[int]:
    """The messages that are left without each turn that ended in one of the policy's replies.

    The model never sees such a turn, so a forged refusal gains nothing.
    """
    if not (policy.can_stop("prompt") or policy.can_stop("response")):
        return list(range(len(messages)))
    replies = tuple(filter(None, map(str.strip, policy.replies)))
    kept: list[int] = []
    turn: list[int] = []
    for index, message in enumerate(messages):
        (kept if message.role == "system" else turn).append(index)
        is_followed = index + 1 < len(messages) and messages[index + 1].role in ("user", "system")
        if message.role == "assistant" and is_followed:
            # A stream may have sent clean text before its refusal.
            refused = message.content.rstrip().endswith(replies)
            if refused or not message.tool_calls:
                kept += [] if refused else turn
                turn = []
    return sorted(kept + turn)
