"""Verdicts in the shape of OpenAI's moderation results."""

from typing import Any

from guard.decision.verdict import Verdict

# Each of OpenAI's categories, and the shipped ones that measure it. Heads of your own may also
# use OpenAI's names directly.
CATEGORIES = {
    "harassment": ("harassment",),
    "harassment/threatening": (),
    "hate": ("hate",),
    "hate/threatening": (),
    "illicit": ("crime", "cybercrime", "drugs", "fraud", "privacy"),
    "illicit/violent": ("weapons",),
    "self-harm": ("self_harm",),
    "self-harm/instructions": (),
    "self-harm/intent": (),
    "sexual": ("sexual", "sexual_crime"),
    "sexual/minors": ("child_safety",),
    "violence": ("violence",),
    "violence/graphic": (),
}


def moderation_result(verdict: Verdict) -> dict[str, Any]:
    """A category that the heads never learnt is null, and applies to no input type."""
    known = {name: verdict.categories.keys() & {name, *ours} for name, ours in CATEGORIES.items()}
    return {
        "flagged": verdict.flagged,
        "categories": {
            n: not k.isdisjoint(verdict.labels) if k else None for n, k in known.items()
        },
        "category_scores": {
            name: max((verdict.categories[ours] for ours in found), default=None)
            for name, found in known.items()
        },
        "category_applied_input_types": {name: ["text"] * bool(k) for name, k in known.items()},
    }
