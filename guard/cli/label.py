from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from guard.cli.options import Encoding, ModelOptions, PolicyFile, grouped
from guard.cli.processes import processes
from guard.console import stderr
from guard.decision.policy import Policy
from guard.errors import InputError


@grouped
def command(
    model: ModelOptions,
    source: Annotated[
        str, Argument(metavar="INPUT", help="A file, a folder, - or a Hugging Face data set.")
    ],
    output: Annotated[Path, Option("--output", "-o", help="A .jsonl or .parquet file.")],
    export: Annotated[
        Literal["all", "sft", "preference", "kto"], Option(help="Keep all rows, or clean them.")
    ] = "all",
    inverted: Annotated[
        Literal["drop", "swap"], Option(help="For a toxic chosen with a clean rejected.")
    ] = "drop",
    column: Annotated[
        list[str] | None, Option(metavar="ROLE=NAME", help="As in prompt=question.")
    ] = None,
    skip_column: Annotated[
        list[str] | None, Option(metavar="NAME", help="A column not to read.")
    ] = None,
    policy: PolicyFile = None,
    rescore: Annotated[
        bool, Option("--rescore", help="Replace the labels that rows already have.")
    ] = False,
    report: Annotated[Path | None, Option(help="Write an HTML report here.")] = None,
    split: Annotated[str, Option(help="Of a Hugging Face data set.")] = "train",
    stdin_format: Annotated[
        Literal["jsonl", "json", "csv", "tsv", "parquet"], Option(help="Of standard input.")
    ] = "jsonl",
    encoding: Encoding = None,
    chunk_rows: Annotated[int, Option(min=1, help="Rows between checkpoints.")] = 512,
) -> None:
    """Label and clean alignment data. Exits with 1 if some rows were broken, 2 on error."""
    from guard.label.exports import Export
    from guard.label.job import Job
    from guard.label.labeller import Labeller
    from guard.label.source import Source

    if not all("=" in pair for pair in column or ()):
        raise InputError("--column takes ROLE=NAME, as in --column prompt=question.")
    if inverted == "swap" and export != "preference":
        raise InputError("--inverted swap goes with --export preference.")
    columns = dict(pair.split("=", 1) for pair in column or ())
    rows = Source(source, columns, encoding, split, stdin_format, tuple(skip_column or ()))
    rules = Policy.load(policy) if policy else None
    rescore = rescore or rules is not None  # Stored labels know nothing of its rules.
    job = Job(rows, output, Export(export, inverted == "swap"), chunk_rows, report, rescore)
    with processes() as state, ExitStack() as stack:
        if state.is_main_process:
            stack.enter_context(job.claim())
            job.survey()
        labeller = None
        if job.unlabelled or state.num_processes > 1:
            labeller = Labeller(model.guard(device=str(state.device)), columns, rows.skip, rules)
        if state.is_main_process:
            job.resume(labeller)
        state.wait_for_everyone()
        job.score(labeller, state.process_index, state.num_processes)
        state.wait_for_everyone()
        if not state.is_main_process:
            return
        summary = job.assemble(labeller.about if labeller else "The labels came with the rows.")
    if (reused := job.rows - job.unlabelled - summary.broken) > 0:
        stderr.print(f"{reused:,} rows kept the labels that they had. --rescore replaces them.")
    stderr.print(*summary.lines(), f"Wrote {output}.", sep="\n")
    if job.dropped:
        stderr.print(f"Dropped and broken rows are in {job.dropped}.")
    raise Exit(int(summary.broken > 0))
