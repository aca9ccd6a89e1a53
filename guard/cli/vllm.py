from typing import Annotated, Literal

from typer import Argument, Context, Option

from guard import defaults
from guard.cli.options import Fpr, Heads
from guard.decision.policy import Policy

Action = Literal["block", "tag"]


def command(
    context: Context,
    model: Annotated[str, Argument(help="A hub id or a folder.")],
    heads: Heads = None,
    fpr: Fpr = defaults.FPR,
    action: Annotated[Action, Option(help="For flagged prompts and responses.")] = "block",
    response_action: Annotated[Action | None, Option(help="If it differs for responses.")] = None,
    refusal: str = Policy().refusal,
    ignore: Annotated[list[str] | None, Option(help="A category to let through.")] = None,
) -> None:
    """Start vLLM's OpenAI-compatible server with the guard inside. Other options go to vLLM."""
    from guard.integrations.vllm.launch import launch

    policy = Policy(
        prompt=action,
        response=response_action or action,
        refusal=refusal,
        ignore=frozenset(ignore or ()),
    )
    launch(model, context.args, heads, fpr, policy)
