from pathlib import Path
from typing import Annotated

from typer import Option

from guard.cli.options import ColumnOptions, ModelOptions, grouped
from guard.console import stderr
from guard.defaults import Scope


@grouped
def command(
    model: ModelOptions,
    columns: ColumnOptions,
    data: Annotated[list[Path], Option(help="Benign traffic. Rows marked toxic are skipped.")],
    output: Annotated[Path, Option("--output", "-o", help="The folder for the new heads.")],
    scope: Annotated[Scope, Option(help="The scope that you will deploy.")] = "turn",
) -> None:
    """Set new thresholds from your own benign traffic, without training again."""
    from guard.decision.judge import Judge
    from guard.scoring.scorer import sigmoid
    from guard.train.calibrate import calibrate

    benign = [example for example in columns.read(data, assume_benign=True) if not example.toxic]
    output.mkdir(parents=True, exist_ok=True)
    # The old calibration need not support the rate that the new one is for.
    guard = model.guard(scope, fpr=0.99)
    passages = [guard.encode(example.messages, example.response) for example in benign]
    # An exchange with no label at all is benign on both sides.
    if "prompt" in guard.heads.sides:
        passages += [guard.encode(e.messages) for e in benign if e.response and not e.labelled]
    origin = f"from {', '.join(path.name for path in data)}"
    heads = calibrate(guard.heads, guard.runner, passages, model.fpr, origin)
    heads.save(output)
    for side in sorted({passage.side for passage in passages}):
        threshold = sigmoid(Judge(heads, model.fpr).threshold(side))
        stderr.print(
            f"{side.capitalize()} threshold {threshold:.4f}: {heads.card.calibration[side]}."
        )
    stderr.print(f"Wrote {output}.")
