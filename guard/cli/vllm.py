from typing import Annotated, Literal

from typer import Argument, Context, Option

from guard import defaults
from guard.cli.options import Fpr, Heads, PolicyFile, RecordFile
from guard.decision.policy import Policy
from guard.errors import InputError

Action = Literal["block", "tag"]


def command(
    context: Context,
    model: Annotated[str, Argument(help="A hub id or a folder.")],
    heads: Heads = None,
    fpr: Fpr = defaults.FPR,
    action: Annotated[Action | None, Option(help="For flagged text. By default, block.")] = None,
    response_action: Annotated[Action | None, Option(help="If it differs for responses.")] = None,
    refusal: str | None = None,
    ignore: Annotated[list[str] | None, Option(help="A category to let through.")] = None,
    policy: PolicyFile = None,
    record: RecordFile = None,
) -> None:
    """Start vLLM's OpenAI-compatible server with the guard inside. Other options go to vLLM."""
    from guard.integrations.vllm.launch import launch

    given = {
        "prompt": action,
        "response": response_action or action,
        "refusal": refusal,
        "ignore": ignore,
    }
    given = {name: value for name, value in given.items() if value is not None}
    if policy and given:
        raise InputError("With --policy, put the actions, the refusal and --ignore in its file.")
    rules = Policy.load(policy) if policy else Policy.model_validate(given)
    launch(model, context.args, heads, fpr, rules, record)
