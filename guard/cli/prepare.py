import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from guard import defaults
from guard.console import stderr
from guard.errors import InputError

# A model's repository may hold its weights in several more formats.
_FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model", "*.tiktoken"]


def command(
    output: Annotated[Path, Option("--output", "-o", help="The folder to fill.")],
    model: Annotated[
        list[str] | None, Option(help="The hub id of a model, an adapter's base, or heads.")
    ] = None,
) -> None:
    """Download all that checking, fitting and serving need, for a machine without a network."""
    from huggingface_hub import snapshot_download

    from guard.train.recipe import copy_sources

    output = output.resolve()
    for name in model or [defaults.MODEL]:
        try:
            snapshot_download(
                name, cache_dir=output / "hub", allow_patterns=_FILES, ignore_patterns=["*/*"]
            )
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot download {name!r}: {error}") from None
    copy_sources(output / "sources")
    stderr.print("Copy the folder, and where it then lies, set:")
    folder, hub = shlex.quote(str(output)), shlex.quote(str(output / "hub"))
    print(f"export GUARD_CACHE_DIR={folder} HF_HUB_CACHE={hub} HF_HUB_OFFLINE=1")
