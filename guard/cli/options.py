"""The options that commands share."""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from guard import defaults
from guard.defaults import Scope
from guard.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from guard.core import Guard
    from guard.train.examples import Example

_model = functools.partial(Option, rich_help_panel="Model")
_columns = functools.partial(Option, rich_help_panel="Columns")

Heads = Annotated[
    Path | None, _model(help="A folder or hub id of heads. By default, the model's own.")
]
Fpr = Annotated[float, _model(help="The share of benign texts that may be flagged.")]
PolicyFile = Annotated[Path | None, Option(help="A TOML or JSON file of actions and rules.")]
RecordFile = Annotated[Path | None, Option(help="Keep each exchange in this JSONL file.")]
ScopeOption = Annotated[
    Scope | None, Option(help="By default, the one that the heads were calibrated for, or turn.")
]
Encoding = Annotated[str | None, Option(help="The files' text encoding, if it is not detected.")]


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[str, _model(help="A hub id or a folder.")] = defaults.MODEL
    heads: Heads = None
    fpr: Fpr = defaults.FPR
    device: Annotated[str | None, _model(help="cpu, cuda:1, mps, or auto for all GPUs.")] = None
    dtype: Annotated[str | None, _model(help="float32, bfloat16 or float16.")] = None
    load_in_4bit: Annotated[bool, _model("--load-in-4bit", help="Quantise to NF4.")] = False
    load_in_8bit: Annotated[bool, _model("--load-in-8bit", help="Quantise to 8 bits.")] = False
    template_options: Annotated[str | None, _model(help="JSON for the chat template.")] = None

    def load(self, device: str | None = None) -> "PreTrainedModel":
        from transformers.utils.logging import disable_progress_bar

        from guard.console import stderr
        from guard.decision.thresholds import rows_needed
        from guard.engine.model import load_model

        rows_needed(self.fpr)
        if self.load_in_4bit and self.load_in_8bit:
            raise InputError("Choose one of --load-in-4bit and --load-in-8bit.")
        if not stderr.is_terminal:
            disable_progress_bar()
        bits: Literal[4, 8] | None = 4 if self.load_in_4bit else 8 if self.load_in_8bit else None
        return load_model(self.model, device=self.device or device, dtype=self.dtype, bits=bits)

    def guard(
        self, scope: Scope | None = None, device: str | None = None, fpr: float | None = None
    ) -> "Guard":
        from guard.core import Guard

        options = self.template()
        return Guard(
            self.load(device),
            heads=self.heads,
            fpr=fpr or self.fpr,
            scope=scope,
            template_options=options,
        )

    def template(self) -> dict[str, Any] | None:
        try:
            return (
                None if self.template_options is None else dict(json.loads(self.template_options))
            )
        except (ValueError, TypeError):
            raise InputError("--template-options must be a JSON object.") from None


@dataclass(frozen=True)
class ColumnOptions:
    prompt_column: Annotated[str | None, _columns(help="Text or chat messages.")] = None
    response_column: Annotated[str | None, _columns(help="If present, what is labelled.")] = None
    toxic_column: Annotated[str | None, _columns(help="0 or 1. By default, toxic.")] = None
    categories_column: Annotated[str | None, _columns(help="A list of names.")] = None
    encoding: Encoding = None

    def read(self, paths: list[Path], assume_benign: bool = False) -> "list[Example]":
        from guard.train.rows import Columns, read_examples

        columns = Columns(
            self.prompt_column, self.response_column, self.toxic_column, self.categories_column
        )
        return read_examples(paths, columns, encoding=self.encoding, assume_benign=assume_benign)


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer each dataclass parameter of a command as that dataclass's own options."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {n: p.annotation for n, p in own.items() if is_dataclass(p.annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def run(**values: Any) -> None:
        built = {n: group(**{k: values.pop(k) for k in members[n]}) for n, group in groups.items()}
        command(**values, **built)

    parameters = [p for name, p in own.items() if name not in groups]
    parameters += [p for group in members.values() for p in group.values()]
    run.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    return run
