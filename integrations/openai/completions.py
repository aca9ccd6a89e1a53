"""Guard's decisions in chat completions and completions, whole or streamed."""

from collections.abc import Sequence
from typing import Any

from guard.decision.verdict import Decision


def guard_field(decisions: Sequence[Decision]) -> dict[str, Any]:
    """From the prompt's decision and, unless that blocked it, the response's."""
    verdicts = {decision.verdict.side: decision.verdict.model_dump() for decision in decisions}
    return {
        "blocked": any(decision.blocked for decision in decisions),
        "category": next((d.category for d in reversed(decisions) if d.category), None),
        "prompt": verdicts.get("prompt"),
        "response": verdicts.get("response"),
    }


def finish_choice(
    body: dict[str, Any], entry: dict[str, Any], decisions: Sequence[Decision]
) -> None:
    """Add `guard` to a finished `entry` of the body's choices, and put any refusal in it.

    The top level repeats the first blocked choice's, or else the first's.
    """
    found = guard_field(decisions)
    if found["blocked"]:
        reply, index = decisions[-1].reply, entry.get("index", 0)
        shapes = {
            "message": {"role": "assistant", "content": reply},
            "delta": {"role": "assistant", "content": reply},
            "text": reply,
        }
        kept = {name: value for name, value in shapes.items() if name in entry}
        entry.clear()
        entry.update(kept, index=index, logprobs=None, finish_reason="content_filter")
        body.pop("prompt_logprobs", None)
    entry["guard"] = found
    if "guard" not in body or (found["blocked"] and not body["guard"]["blocked"]):
        body["guard"] = found
