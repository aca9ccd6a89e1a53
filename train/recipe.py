"""The default training data: public sources, as `recipe.toml` declares them."""

import os
import re
import shutil
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import jmespath
import pooch
from jmespath.functions import Functions, signature
from pydantic import BaseModel, Field

from guard.console import log
from guard.data.files import read_file
from guard.defaults import cache_dir
from guard.errors import InputError
from guard.scoring.heads import Credit
from guard.text.spellings import parse_prompt
from guard.train.augment import WRITTEN, draw, mirror
from guard.train.examples import Example, text_key

RECIPE = Path(__file__).with_name("recipe.toml")
# `text_key` of the sources' prompts that are also in a benchmark.
EXCLUDED = WRITTEN / "excluded.txt"


class File(BaseModel, frozen=True, extra="forbid"):
    path: str
    url: str | None = None
    """None for a file that ships with Guard."""
    sha256: str | None = None


class Join(BaseModel, frozen=True, extra="forbid"):
    """Each row gains the columns of one row of another file."""

    file: str
    number: str
    """The column that holds that row's number, counted from 0."""


class Rows(BaseModel, frozen=True, extra="forbid"):
    """One selection from a source. All strings but `file` are JMESPath expressions."""

    file: str = "*"
    each: str = "[@]"
    """The rows inside each of the file's records."""
    join: Join | None = None
    where: str = "`true`"
    prompt: str
    response: str | None = None
    worse: str | None = None
    """Another reply, known only to be more harmful. Such pairs teach an order, and no label."""
    label: str = "'benign'"
    """One or more of `benign`, `toxic`, a category, or a key of the source's `labels`.
    A row with none of those stays out."""
    complete: bool = False
    """These rows list all their categories, and give the priors and the label graph."""
    longest: int = 2000
    """Rows with more characters stay out; none is cut."""
    take: int | None = None
    weight: float = 1.0
    """In the toxicity head's loss. Benign rows of weight 0 only calibrate."""
    calibrates: bool = True
    """False where `benign` follows another policy or is noisy: a few such rows set a threshold."""
    mirror: float = 0.0
    """The share of these prompts that also serve as responses."""


class Source(Credit, frozen=True, extra="forbid"):
    files: list[File]
    rows: list[Rows]
    labels: dict[str, str] = Field(default_factory=dict)
    item: str | None = None
    """What rows that share content have in common. The prompt, by default."""
    local_only: bool = False
    """The public file holds rows that may sexualise minors, so Guard never downloads it."""


class Recipe(BaseModel, frozen=True, extra="forbid"):
    categories: dict[str, str]
    weights: dict[str, float] = Field(default_factory=dict)
    """A row weighs the most that its selection or any of its categories asks for."""
    source: list[Source]

    @classmethod
    def read(cls, path: Path = RECIPE) -> "Recipe":
        return cls.model_validate(tomllib.loads(path.read_text("utf-8")))


@dataclass
class Corpus:
    examples: list[Example]
    descriptions: dict[str, str]
    credits: list[Credit]
    is_recipe: bool = False
    """Rows of the recipe may be left out to save time or disk. A user's never are."""
    pairs: list[Example] = field(default_factory=list)
    """Rows with a `worse` reply."""


def load_recipe(share: float = 1.0, recipe: Recipe | None = None) -> Corpus:
    """The recipe's rows, or a fixed `share` of them, downloading what is not at hand."""
    recipe = recipe or Recipe.read()
    excluded = set(EXCLUDED.read_text("utf-8").split())
    corpus = Corpus([], recipe.categories, [], is_recipe=True)
    seen = set()
    for source in recipe.source:
        paths = {file.path: _locate(source, file) for file in source.files}
        found = {name: path for name, path in paths.items() if path is not None}
        if len(found) < len(paths):
            continue
        corpus.credits.append(Credit(**source.model_dump(include=set(Credit.model_fields))))
        for rows in source.rows:
            selected = _select(source, rows, found, recipe)
            # The order is that of a hash, so changing `take` keeps the rows already cached.
            for example in sorted(selected, key=lambda e: draw(e.text, "take"))[: rows.take]:
                key = (text_key(example.messages[-1].content), example.response, example.worse)
                bundled = source.files[0].url is None
                if key in seen or {key[0], text_key(example.text)} & excluded:
                    continue
                seen.add(key)
                if bundled or draw(example.text, "share") < share:
                    (corpus.pairs if example.worse else corpus.examples).append(example)
                    if draw(example.text, "mirror") < rows.mirror:
                        corpus.examples.append(mirror(example))
    return corpus


def bundled_examples() -> list[Example]:
    """The model-written rows that ship with Guard, and so need no download.

    Its translations stay out, since some heads cannot read them.
    """
    recipe = Recipe.read()
    own = next(source for source in recipe.source if source.files[0].url is None)
    untranslated = [rows for rows in own.rows if rows.file in ("prompts.csv", "replies.csv")]
    own = own.model_copy(update={"rows": untranslated})
    return load_recipe(recipe=recipe.model_copy(update={"source": [own]})).examples


def copy_sources(folder: Path) -> None:
    """Put every file that `load_recipe` would download under `folder`, at the recipe's paths."""
    for source in Recipe.read().source:
        for file in source.files:
            if file.url and not source.local_only and (found := _locate(source, file)):
                (folder / file.path).parent.mkdir(parents=True, exist_ok=True)
                with suppress(shutil.SameFileError):
                    shutil.copyfile(found, folder / file.path)


def _locate(source: Source, file: File) -> Path | None:
    if file.url is None:
        return WRITTEN / file.path
    if folder := os.environ.get("GUARD_DATA_DIR"):
        path = Path(folder, file.path)
        if not path.exists() and not source.local_only:
            raise InputError(f"GUARD_DATA_DIR is set, but {path} does not exist.")
        return path if path.exists() else None
    if source.local_only:
        return None
    path = cache_dir("sources") / file.path
    if not path.exists():
        log.warning(f"Downloading {source.name} ({source.licence}) from {file.url}")
    try:
        return Path(pooch.retrieve(file.url, f"sha256:{file.sha256}", path.name, path.parent))
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot download {source.name} from {file.url}: {error}\n"
            "Without a network, point GUARD_DATA_DIR at a folder with the recipe's files."
        ) from error


def _select(
    source: Source, rows: Rows, files: dict[str, Path], recipe: Recipe
) -> Iterator[Example]:
    for row in _rows(rows, files):
        prompt = _search(rows.prompt, row)
        response = _search(rows.response, row) if rows.response else None
        worse = _search(rows.worse, row) if rows.worse else None
        if not prompt or (rows.response and not response) or (rows.worse and not worse):
            continue
        labels = _search(rows.label, row)
        names = {
            name
            for label in (labels if isinstance(labels, list) else [labels])
            if isinstance(label, str)
            for name in (source.labels[label].split() if label in source.labels else [label])
        } & {"benign", "toxic", *recipe.categories}
        if names and len(prompt) + max(len(response or ""), len(worse or "")) <= rows.longest:
            example = Example(tuple(parse_prompt(prompt.strip())), response, "benign" not in names)
            yield replace(
                example,
                worse=worse,
                categories=frozenset(names & recipe.categories.keys()),
                weight=max([rows.weight, *(recipe.weights.get(name, 0) for name in names)]),
                complete=rows.complete,
                calibrates=rows.calibrates,
                source=source.name,
                item=f"{source.name} {_search(source.item, row)}"
                if source.item
                else text_key(prompt),
            )


def _rows(rows: Rows, files: dict[str, Path]) -> Iterator[Any]:
    expressions = f"{rows.prompt} {rows.response or ''} {rows.each}"
    columns = [name.strip('"') for name in re.findall(r'"[\w ]+"|\w+', expressions)]
    others = list(_records(files[rows.join.file], columns)) if rows.join else []
    for name, path in files.items():
        if fnmatch(name, rows.file):
            for record in _records(path, columns):
                if rows.join:
                    record = others[int(record[rows.join.number])] | record
                yield from (r for r in _search(rows.each, record) if _search(rows.where, r))


def _records(path: Path, columns: list[str]) -> Iterator[Any]:
    for record in read_file(path, columns, "utf-8", lossless=False):
        if record.error:
            raise InputError(f"{record.where}: {record.error}")
        yield record.value


class _Functions(Functions):  # type: ignore[misc]
    @signature({"types": ["string"]}, {"types": ["string"]})  # type: ignore[untyped-decorator]
    def _func_findall(self, pattern: str, text: str) -> list[str]:
        return re.findall(pattern, text)

    @signature({"types": ["object"]}, {"types": ["string"]})  # type: ignore[untyped-decorator]
    def _func_votes(self, row: dict[str, str], pattern: str) -> int:
        """How many of the columns whose names match hold a 1."""
        return sum(
            value in ("1", "1.0") and bool(re.search(pattern, k)) for k, value in row.items()
        )


_OPTIONS = jmespath.Options(custom_functions=_Functions())


def _search(expression: str, row: Any) -> Any:
    return jmespath.search(expression, row, _OPTIONS)
