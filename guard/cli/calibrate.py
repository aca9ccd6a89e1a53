from pathlib import Path
from typing import Annotated

from typer import Option

from guard.cli.options import ColumnOptions, ModelOptions, ScopeOption, grouped
from guard.console import stderr
from guard.errors import InputError


@grouped
def command(
    model: ModelOptions,
    columns: ColumnOptions,
    data: Annotated[list[Path], Option(help="Benign traffic. Rows marked toxic are skipped.")],
    output: Annotated[Path, Option("--output", "-o", help="The folder for the new heads.")],
    scope: ScopeOption = None,
    force: Annotated[
        bool, Option("--force", help="Accept thresholds that detect far less.")
    ] = False,
) -> None:
    """Set new thresholds from your own benign traffic, without training again."""
    from guard.train.recalibrate import recalibrate

    examples = columns.read(data, assume_benign=True)
    # The old calibration need not support the rate that the new one is for.
    guard = model.guard(scope, fpr=0.99)
    origin = f"from {', '.join(path.name for path in data)}"
    heads, changes = recalibrate(
        guard.heads, guard.runner, examples, model.fpr, guard.scope, origin
    )
    stderr.print(*map(str, changes), sep="\n")
    if any(change.collapses for change in changes) and not force:
        raise InputError(
            "Detection would collapse, so nothing was written. If any of the lines above is toxic, "
            "set its 'toxic' to 1 and run again. If they are all benign, add rows or pass --force."
        )
    heads.save(output)
    stderr.print(f"Wrote {output}.")
