"""Puts newly trained heads together with what older ones know and the data did not label."""

from dataclasses import replace

from guard.defaults import SIDES
from guard.scoring.fingerprint import Fingerprint
from guard.scoring.heads import Heads
from guard.train.fit import join_channels, split_channels


def keep_unlabelled(new: Heads, old: Heads, fingerprint: Fingerprint) -> tuple[Heads, list[str]]:
    """Also returns what to tell the user. Categories are the same on both sides."""
    notes, layers = [], len(new.card.layers)
    if keeps_categories := bool(old.card.categories and not new.card.categories):
        new = _with_categories(new, old)
        notes.append("The data names no categories, so they stay as they were.")
    if gone := [name for name in old.card.categories if name not in new.card.categories]:
        names = ", ".join(new.card.categories)
        notes.append(
            f"The data's categories ({names}) replace {', '.join(gone)}. "
            "`guard teach` adds a category and keeps the others."
        )
    for side in [side for side in SIDES if side in old.sides and side not in new.sides]:
        categories = split_channels(
            *(old, side) if keeps_categories else (new, next(iter(new.sides)))
        )[:-1]
        weights = join_channels([*categories, split_channels(old, side)[-1]], layers)
        kept = {
            "calibration": new.card.calibration | {side: old.card.calibration[side]},
            "training": new.card.training | {side: old.card.training.get(side)},
        }
        new = replace(
            new,
            card=new.card.model_copy(update=kept),
            sides=new.sides | {side: weights},
            benign=new.benign | {side: old.benign[side]},
        )
        if side == "prompt":
            card = new.card.model_copy(update={"scope": old.card.scope, "blind": old.card.blind})
            new = replace(new, card=card, muli=old.muli, fusion=old.fusion)
        notes.append(f"The data labels no {side}s, so their score and threshold stay as they were.")
    return replace(new, fingerprint=fingerprint.outputs(new.sides, new.muli)), notes


def _with_categories(new: Heads, old: Heads) -> Heads:
    sides = {}
    for side in new.sides:
        categories = split_channels(old, side if side in old.sides else next(iter(old.sides)))[:-1]
        sides[side] = join_channels([*categories, *split_channels(new, side)], len(new.card.layers))
    card = new.card.model_copy(
        update={"categories": old.card.categories, "taught": old.card.taught}
    )
    return replace(
        new, card=card, sides=sides, graph=old.graph, benign_categories=old.benign_categories
    )
