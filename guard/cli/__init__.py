"""The `guard` command. Commands import torch only when they run, so that `--help` is instant."""

import logging
import sys

import typer

from guard.cli import calibrate, check, evaluate, label, prepare, serve, teach, train, vllm
from guard.console import log, stderr
from guard.errors import GuardError

app = typer.Typer(
    help="Toxicity detection read from a language model's own forward pass.",
    no_args_is_help=True,
    add_completion=False,
    # Its tracebacks would show local variables, and with them the text being judged.
    pretty_exceptions_enable=False,
)
app.command("check")(check.command)
app.command("label")(label.command)
app.command("train")(train.command)
app.command("teach")(teach.command)
app.command("calibrate")(calibrate.command)
app.command("eval")(evaluate.command)
app.command("prepare")(prepare.command)
app.command("serve")(serve.command)
app.command("vllm", context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(
    vllm.command
)


def main() -> None:
    """Every failure exits with 2: Python's own 1 would read as "flagged"."""
    log.addHandler(logging.StreamHandler())
    log.propagate = False
    try:
        app(prog_name="guard")
    except (GuardError, OSError) as error:
        stderr.print(f"Error: {error}")
        sys.exit(2)
    except Exception:
        log.exception("Guard failed unexpectedly.")
        sys.exit(2)
