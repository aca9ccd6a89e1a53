from pathlib import Path
from typing import Annotated

from typer import Option

from guard.cli.options import ColumnOptions, ModelOptions, grouped
from guard.console import stderr


@grouped
def command(
    model: ModelOptions,
    columns: ColumnOptions,
    data: Annotated[list[Path], Option(help="Examples and counter-examples, or corrections.")],
    output: Annotated[Path, Option("--output", "-o", help="The folder for the new heads.")],
) -> None:
    """Add categories, or correct mistakes, from a few labelled rows."""
    from guard.train.teach import teach

    examples = columns.read(data)
    output.mkdir(parents=True, exist_ok=True)
    guard = model.guard()
    lesson = teach(guard.judge, guard.runner, examples)
    lesson.heads.save(output)
    stderr.print(str(lesson), f"Wrote {output}.", sep="\n")
