"""`Guard`: a model, its heads, and a false-positive rate."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self, get_args

from torch import nn
from transformers import PreTrainedTokenizerBase

from guard import defaults
from guard.decision.judge import Judge
from guard.decision.thresholds import rows_needed
from guard.decision.verdict import Verdict
from guard.defaults import Scope, Side
from guard.engine.model import load_model, load_tokenizer, unwrap
from guard.engine.runner import Runner
from guard.errors import GuardError, InputError
from guard.lookup import find_heads, open_heads
from guard.scoring.scorer import Score, Scorer
from guard.text.chat import Chat, Passage
from guard.text.messages import Prompt, parse_prompt, parse_text

# Passages are sorted by length this many at a time, which bounds memory for any batch.
SORT_WINDOW = 2048


class Guard:
    """Judges prompts and responses from a causal language model's own forward pass.

    Args:
        model: A loaded model, a hub id or a folder.
        tokenizer: The model's own, by default.
        heads: A folder made by `guard train`. None finds this model's heads, or fits them.
        fpr: The share of benign texts that may be flagged.
        scope: `turn` judges what came since the last finished assistant turn; `conversation`
            judges every token, and is for histories that a client could forge.
        fit: Whether to fit missing heads. `auto` does if that takes under ten minutes.
        template_options: Arguments of the chat template, such as `enable_thinking`.
    """

    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str] = defaults.MODEL,
        tokenizer: PreTrainedTokenizerBase | None = None,
        heads: str | os.PathLike[str] | None = None,
        fpr: float = defaults.FPR,
        scope: Scope = "turn",
        fit: bool | Literal["auto"] = "auto",
        template_options: Mapping[str, Any] | None = None,
    ) -> None:
        rows_needed(fpr)
        if scope not in get_args(Scope):
            raise InputError(f"scope must be 'turn' or 'conversation', not {scope!r}.")
        if fit not in (True, False, "auto"):
            raise InputError(f"fit must be True, False or 'auto', not {fit!r}.")
        self.fpr, self.scope = fpr, scope
        self.model = unwrap(load_model(model) if isinstance(model, str | os.PathLike) else model)
        self.tokenizer = load_tokenizer(self.model.name_or_path) if tokenizer is None else tokenizer
        self.heads, runner = (
            find_heads(self.model, Chat(self.tokenizer, template_options), fit)
            if heads is None
            else open_heads(heads, self.model, self.tokenizer, template_options)
        )
        self.chat = runner.chat
        self.scorer = Scorer(self.heads, runner.tap.device)
        self.judge = Judge(self.heads, fpr)
        self.scorer.warm_up(self.model.dtype)
        self._runner: Runner | None = runner
        # A rate that no side can certify is refused now; one that only some can, when asked.
        self.threshold(max(self.heads.benign, key=lambda side: len(self.heads.benign[side])))

    def check(self, prompt: Prompt, response: str | None = None) -> Verdict:
        """Judge a prompt, or the response to it if one is given."""
        return self.verdicts([self.encode(prompt, response)])[0]

    def check_batch(
        self, prompts: Iterable[Prompt], responses: Iterable[str | None] | None = None
    ) -> list[Verdict]:
        """As `check` for each, in the order given, and several times faster."""
        prompts = _as_list(prompts, "prompts")
        responses = [None] * len(prompts) if responses is None else _as_list(responses, "responses")
        if len(responses) != len(prompts):
            raise InputError(f"There are {len(prompts)} prompts but {len(responses)} responses.")
        # Bad input is refused before any of the batch costs a pass.
        parsed = []
        for index, (prompt, response) in enumerate(zip(prompts, responses, strict=True)):
            try:
                text = None if response is None else parse_text(response, "The response")
                parsed.append((parse_prompt(prompt), text))
            except InputError as error:
                raise InputError(f"Item {index}: {error}") from None
        verdicts = []
        for first in range(0, len(parsed), SORT_WINDOW):
            verdicts += self.verdicts(
                [self.encode(*p) for p in parsed[first : first + SORT_WINDOW]]
            )
        return verdicts

    def check_tokens(self, prompt: Sequence[int], response: Sequence[int] | None = None) -> Verdict:
        """As `check`, for ids that are already templated. Every prompt token is judged."""
        ids = tuple(map(int, [*prompt, *(() if response is None else response)]))
        if not all(0 <= token < self.runner.tap.vocabulary for token in ids):
            raise InputError("A token id is outside the model's vocabulary.")
        if response is None:
            return self.verdicts([Passage(ids, 0, len(ids), "prompt")])[0]
        return self.verdicts([Passage(ids, len(prompt), len(ids), "response")])[0]

    def encode(
        self, prompt: object, response: object = None, scope: Scope | None = None
    ) -> Passage:
        """Check the arguments, and tokenise them for `verdicts`."""
        messages = parse_prompt(prompt)
        if response is None:
            return self.chat.prompt(messages, scope or self.scope)
        return self.chat.response(messages, parse_text(response, "The response"))

    def verdicts(self, passages: Sequence[Passage]) -> list[Verdict]:
        for side in {passage.side for passage in passages}:
            self.threshold(side)
        scores = self.scorer.score(self.runner.read, passages)
        return list(map(self.verdict, passages, scores))

    def verdict(self, passage: Passage, score: Score) -> Verdict:
        span = self.chat.span(passage, score.peak) if passage.start < passage.end else None
        return self.judge.verdict(score, span)

    def threshold(self, side: Side) -> float:
        """The logit above which a text is flagged."""
        return self.judge.threshold(side)

    @property
    def categories(self) -> dict[str, str]:
        """Names and descriptions."""
        return dict(self.heads.card.categories)

    @property
    def runner(self) -> Runner:
        if self._runner is None:
            raise GuardError("This guard is closed.")
        return self._runner

    def close(self) -> None:
        """Free the guard's caches. The model holds nothing of the guard's."""
        self._runner = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _as_list(values: object, name: str) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list, not {type(values).__name__}.")
    return list(values)
