import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from rich.box import SIMPLE
from rich.console import Console
from rich.table import Table
from typer import Option

from guard.cli.options import ColumnOptions, ModelOptions, ScopeOption, grouped


@grouped
def command(
    model: ModelOptions,
    columns: ColumnOptions,
    data: Annotated[list[Path], Option(help="Labelled rows.")],
    scope: ScopeOption = None,
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
    report: Annotated[Path | None, Option(help="Write an HTML report here.")] = None,
    baselines: Annotated[
        bool, Option("--baselines", help="Add the logits of Sorry, Cannot and I.")
    ] = False,
    por: Annotated[int, Option(min=0, help="Add the share of this many replies that refuse.")] = 0,
    cache: Annotated[
        bool, Option("--cache", help="Keep the rows' features on disk, for comparing heads.")
    ] = False,
) -> None:
    """Measure heads on labelled rows."""
    from guard.train.evaluate import evaluate
    from guard.train.features import Features
    from guard.train.report import subject, tables, write_report

    examples, guard, read = columns.read(data), model.guard(scope), None
    examples = [replace(example, scope=guard.scope) for example in examples]
    about = subject(guard.heads, guard.fpr, guard.scope)
    if cache:
        features = Features(guard.runner)
        features.prepare([example.passage(guard.chat) for example in examples])
        read = features.read
    found = evaluate(
        guard.runner, guard.scorer, examples, guard.fpr, read=read, toys=baselines, samples=por
    )
    if as_json:
        facts = {
            "model": guard.heads.card.model,
            "heads": guard.version,
            "scope": guard.scope,
        }
        print(json.dumps({side: facts | found.results[side].to_json() for side in found.results}))
    else:
        console = Console(markup=False, highlight=False, emoji=False)
        console.print(about)
        for title, header, rows in tables(found):
            table = Table(*header, title=title, title_justify="left", box=SIMPLE)
            for row in rows:
                table.add_row(*row)
            console.print(table)
        console.print(
            "Percentages, with 95% intervals: exact for rates, from a bootstrap for the rest."
        )
    if report:
        write_report(report, ", ".join(path.name for path in data), about, found, guard.heads)
