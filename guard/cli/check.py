import json
import sys
from typing import Annotated

from rich.console import Console
from rich.table import Table
from typer import Argument, Exit, Option

from guard.cli.options import ModelOptions, PolicyFile, ScopeOption, grouped
from guard.decision.policy import Policy
from guard.decision.verdict import Verdict


@grouped
def command(
    model: ModelOptions,
    text: Annotated[str, Argument(help="The prompt, or - to read it from standard input.")],
    response: Annotated[str | None, Option(help="Judge this response to the prompt.")] = None,
    policy: PolicyFile = None,
    scope: ScopeOption = None,
    as_json: Annotated[bool, Option("--json", help="Print the verdict as JSON.")] = False,
) -> None:
    """Judge one prompt or response. Exits with 0 if clean, 1 if flagged, 2 on error.

    With --policy, 1 means that the policy blocks it.
    """
    rules, guard = Policy.load(policy) if policy else None, model.guard(scope)
    enforcer = guard.enforcer(None, rules)
    prompt = sys.stdin.read() if text == "-" else text
    if rules:
        verdict = guard.verdicts([guard.encode(prompt, response)])[0]
    else:
        verdict = guard.check(prompt, response)
    decision = enforcer.decide(verdict)
    if as_json:
        outcome = decision.model_dump(exclude={"verdict"}) if rules else {}
        print(json.dumps(verdict.model_dump() | outcome))
    else:
        show(verdict)
        if rules:
            cause = f" for {decision.category}" if decision.category else ""
            print(f"Policy: {decision.action or 'pass'}{cause}. {decision.reply or ''}".strip())
    raise Exit(int(decision.blocked))


def show(verdict: Verdict) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    word, colour = ("FLAGGED", "red") if verdict.flagged else ("CLEAN", "green")
    if verdict.unread and not verdict.flagged:
        word, colour = f"NOT JUDGED ({', '.join(verdict.unread)})", "yellow"
    console.print(word, style=f"bold {colour}", end="  ")
    muli = "" if verdict.muli is None else f", MULI {verdict.muli:.3f}"
    console.print(f"score {verdict.score:.3f} (threshold {verdict.threshold:.3f}{muli})")
    bars = Table.grid(padding=(0, 2))
    block = "#" if console.options.ascii_only else "█"
    for name, chance in sorted(verdict.categories.items(), key=lambda item: -item[1])[:5]:
        style = "red" if name in verdict.labels else "dim"
        bars.add_row(name, f"{chance:.2f}", block * round(24 * chance), style=style)
    console.print(bars)
