"""Verdicts in the shape of OpenAI's moderation results."""

from pydantic import BaseModel

from guard.decision.verdict import Decision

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


class ModerationResult(BaseModel):
    flagged: bool
    categories: dict[str, bool]
    category_scores: dict[str, float]
    category_applied_input_types: dict[str, list[str]]


class Moderations(BaseModel):
    id: str
    model: str
    results: list[ModerationResult]


def moderation_result(decision: Decision) -> ModerationResult:
    """A category that the heads never learnt scores 0, and applies to no input type."""
    verdict, applying = decision.verdict, {*decision.verdict.labels, decision.category}
    known = {name: verdict.categories.keys() & {name, *ours} for name, ours in CATEGORIES.items()}
    return ModerationResult(
        flagged=decision.blocked,
        categories={name: not found.isdisjoint(applying) for name, found in known.items()},
        category_scores={
            name: max((verdict.categories[ours] for ours in found), default=0.0)
            for name, found in known.items()
        },
        category_applied_input_types={name: ["text"] * bool(k) for name, k in known.items()},
    )
