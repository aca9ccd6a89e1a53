import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from guard.cli.options import ColumnOptions, ModelOptions, grouped
from guard.cli.processes import processes
from guard.console import stderr
from guard.errors import InputError


@grouped
def command(
    model: ModelOptions,
    columns: ColumnOptions,
    output: Annotated[Path, Option("--output", "-o", help="The folder for the heads.")],
    data: Annotated[
        list[Path] | None, Option(help="Labelled rows. Without any, the default recipe.")
    ] = None,
    val: Annotated[Path | None, Option(help="Rows that list all their categories.")] = None,
    descriptions: Annotated[
        Path | None, Option(help="A JSON object of category names and descriptions.")
    ] = None,
    share: Annotated[float, Option(min=0, max=1, help="Use this much of the recipe.")] = 1.0,
    tokens: Annotated[
        int | None,
        Option(min=20_000, help="Choose this many tokens of the recipe, for a quick fit."),
    ] = None,
    augment: Annotated[bool, Option(help="Also train on long texts, system prompts...")] = True,
    fine_tune: Annotated[
        bool, Option(help="With --data, build on the model's default heads where that helps.")
    ] = True,
    layer: Annotated[
        list[int] | None,
        Option(min=1, help="A layer to read. By default four, or fewer with --tokens."),
    ] = None,
    seed: int = 0,
) -> None:
    """Train heads for a model."""
    from guard.engine.model import load_tokenizer, unwrap
    from guard.engine.runner import Runner
    from guard.engine.tap import Tap
    from guard.lookup import Search, heads_folder
    from guard.scoring.heads import Credit, Heads, read_card
    from guard.text.chat import Chat
    from guard.train.fit import Options, extract, fit
    from guard.train.layers import choose_layers
    from guard.train.merge import keep_unlabelled
    from guard.train.recipe import Corpus, load_recipe

    if data:
        corpus = Corpus(columns.read(data), {}, [Credit(name=path.name) for path in data])
    else:
        corpus = load_recipe(share)
    if val:
        corpus.examples += [replace(example, complete=True) for example in columns.read([val])]
    # With --heads, the new heads take their layers, template options and category descriptions.
    like = read_card(heads_folder(model.heads)) if model.heads else None
    corpus.descriptions |= (like.categories if like else {}) | _descriptions(descriptions)
    output.mkdir(parents=True, exist_ok=True)
    options = Options(model.fpr, augment, seed, tokens)

    with processes() as state:
        loaded = unwrap(model.load(str(state.device)))
        template = model.template() or (like.template_options if like else None)
        chat = Chat(load_tokenizer(loaded.name_or_path), template)
        search = Search(loaded, chat)
        default = Heads.load(found) if data and (found := search.find()) else None
        known = like or (default and default.card)
        layers = tuple(sorted(set(layer))) if layer else known.layers if known else None
        runner = Runner(Tap(loaded, layers), chat)
        if tokens and not layers and not data:
            runner = Runner(Tap(loaded, choose_layers(runner, corpus, seed)), chat)
        if state.num_processes > 1:
            extract(runner, corpus, options, state.process_index, state.num_processes)
            state.wait_for_everyone()
        if state.is_main_process:
            # Heads in --heads may have seen these rows, so only the default ones are built on.
            start = default if default and default.card.layers == runner.tap.layers else None
            heads = fit(runner, corpus, replace(options, start=start if fine_tune else None))
            given = Heads.load(heads_folder(model.heads)) if data and model.heads else None
            fits = given and given.card.layers == runner.tap.layers and not search.mismatch(given)
            if old := given if fits else start:
                heads, notes = keep_unlabelled(heads, old, runner.fingerprint(heads.card))
                stderr.print(*notes, sep="\n")
            heads.save(output)
            for side, rows in heads.card.calibration.items():
                stderr.print(f"The {side} head: {heads.card.training.get(side)}; {rows}.")
            stderr.print(f"Wrote {output}.")


def _descriptions(path: Path | None) -> dict[str, str]:
    try:
        found = json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(found, dict) or not all(
        isinstance(t, str) and t.strip() for t in found.values()
    ):
        raise InputError(f"{path} must be a JSON object of category names and descriptions.")
    return found
