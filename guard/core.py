"""`Guard`: a model, its heads, and a false-positive rate."""

import os
import threading
import weakref
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from torch import nn
from transformers import PreTrainedTokenizerBase

from guard import defaults
from guard.console import log
from guard.decision.enforcer import Enforcer
from guard.decision.judge import Judge
from guard.decision.policy import Action, Policy
from guard.decision.record import Recorder
from guard.decision.thresholds import rows_needed
from guard.decision.verdict import Decision, Verdict
from guard.defaults import Scope, Side
from guard.engine.model import load_model, load_tokenizer, unwrap, with_offsets
from guard.engine.runner import CHUNK, Runner
from guard.engine.scheduler import Scheduler
from guard.engine.tap import Tap
from guard.engine.weights import WeightsWatcher
from guard.errors import GuardError, InputError, cannot_judge
from guard.lookup import check_again, find_heads, open_heads
from guard.scoring.scorer import Score, Scorer
from guard.streaming.filters import TextFilter
from guard.streaming.text import AsyncFilteredText, FilteredText
from guard.text.chat import Chat
from guard.text.passage import Passage
from guard.text.spellings import Prompt, Response, parse_prompt, parse_response

if TYPE_CHECKING:
    from guard.train.teach import Lesson

# Passages are sorted by length this many at a time, which bounds memory for any batch.
SORT_WINDOW = 2048


class Guard:
    """Judges prompts and responses from a causal language model's own forward pass.

    Args:
        model: A loaded model, a hub id or a folder.
        tokenizer: The model's own, by default.
        heads: A folder made by `guard train`, or its hub id. None finds or fits the model's own.
        fpr: The share of benign texts that may be flagged.
        scope: `turn` judges what came since the last finished assistant turn; `conversation`
            judges every token, and is for histories that a client could forge. By default, the
            one that the heads were calibrated for, or else `turn`.
        fit: Whether to fit missing heads. `auto` does if that takes under ten minutes.
        template_options: Arguments of the chat template, such as `enable_thinking`.
    """

    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str] = defaults.MODEL,
        tokenizer: PreTrainedTokenizerBase | None = None,
        heads: str | os.PathLike[str] | None = None,
        fpr: float = defaults.FPR,
        scope: Scope | None = None,
        fit: bool | Literal["auto"] = "auto",
        template_options: Mapping[str, Any] | None = None,
    ) -> None:
        rows_needed(fpr)
        if scope not in (None, *get_args(Scope)):
            raise InputError(f"scope must be 'turn' or 'conversation', not {scope!r}.")
        if fit not in (True, False, "auto"):
            raise InputError(f"fit must be True, False or 'auto', not {fit!r}.")
        self.fpr = fpr
        self.model = unwrap(load_model(model) if isinstance(model, str | os.PathLike) else model)
        self.tokenizer = (
            load_tokenizer(self.model.name_or_path)
            if tokenizer is None
            else with_offsets(tokenizer)
        )
        self.heads, runner = (
            find_heads(self.model, Chat(self.tokenizer, template_options), fit)
            if heads is None
            else open_heads(heads, self.model, self.tokenizer, template_options)
        )
        self.chat, self.judge = runner.chat.blind_to(self.heads.card.blind), Judge(self.heads, fpr)
        calibrated = self.heads.card.scope
        self.scope: Scope = scope or calibrated or "turn"
        if calibrated not in (None, self.scope):
            log.warning(f"The heads' rate holds for the scope {calibrated!r}, not {scope!r}.")
        self._runner: Runner | None
        self._in_small_passes: Runner | None
        self._refreshing = threading.Lock()
        self._attach(runner)
        # Through a proxy, so that dropping the guard frees the model at once.
        current = partial(Guard._for_scheduler, weakref.proxy(self))
        self.scheduler = Scheduler(current, min(runner.budget, CHUNK))
        # A rate that no side can certify is refused now; one that only some can, when asked.
        self.threshold(max(self.heads.benign, key=lambda side: len(self.heads.benign[side])))

    def check(self, prompt: Prompt, response: Response | None = None) -> Verdict:
        """Judge a prompt, or the response to it if one is given."""
        return self.verdicts([_readable(self.encode(prompt, response))])[0]

    def check_batch(
        self, prompts: Iterable[Prompt], responses: Iterable[Response | None] | None = None
    ) -> list[Verdict]:
        """As `check` for each, in the order given, and several times faster."""
        prompts = _as_list(prompts, "prompts")
        responses = [None] * len(prompts) if responses is None else _as_list(responses, "responses")
        if len(responses) != len(prompts):
            raise InputError(f"There are {len(prompts)} prompts but {len(responses)} responses.")
        # Malformed input is refused before any of the batch costs a pass.
        parsed = []
        for index, (prompt, response) in enumerate(zip(prompts, responses, strict=True)):
            with _naming(index):
                reply = None if response is None else parse_response(response)
                parsed.append((parse_prompt(prompt), reply))
        verdicts = []
        for first in range(0, len(parsed), SORT_WINDOW):
            passages = []
            for index, pair in enumerate(parsed[first : first + SORT_WINDOW], first):
                with _naming(index):
                    passages.append(_readable(self.encode(*pair)))
            verdicts += self.verdicts(passages)
        return verdicts

    def check_tokens(self, prompt: Sequence[int], response: Sequence[int] | None = None) -> Verdict:
        """As `check`, for ids that are already templated. Every prompt token is judged."""
        sides = [list(map(int, ids)) for ids in (prompt, response) if ids is not None]
        if not all(0 <= token < self.tap.vocabulary for ids in sides for token in ids):
            raise InputError("A token id is outside the model's vocabulary.")
        return self.verdicts([_readable(self.chat.from_ids(*sides))])[0]

    def decide(
        self, prompt: Prompt, response: Response | None = None, policy: Policy | None = None
    ) -> Decision:
        """What the policy makes of a prompt, or of the response to it if one is given."""
        enforcer = self.enforcer(None, policy)
        return enforcer.enforce(self.verdicts([self.encode(prompt, response)])[0])

    def filter(
        self, chunks: Iterable[str | bytes], prompt: Prompt, policy: Policy | None = None
    ) -> FilteredText:
        """Any model's streamed reply to `prompt`: the text that is cleared, as soon as it is."""
        held = TextFilter(self, self.enforcer(None, policy), parse_prompt(prompt))
        return FilteredText(held, [chunks] if isinstance(chunks, str | bytes) else chunks)

    def afilter(
        self, chunks: AsyncIterable[str | bytes], prompt: Prompt, policy: Policy | None = None
    ) -> AsyncFilteredText:
        """As `filter`, for `async for`."""
        held = TextFilter(self, self.enforcer(None, policy), parse_prompt(prompt))
        return AsyncFilteredText(held, chunks)

    def teach(self, rows: Iterable[Mapping[str, Any]], output: str | os.PathLike[str]) -> "Lesson":
        """As `guard teach`: save heads with new categories or corrections in `output`."""
        from guard.train.rows import Columns, parse_examples
        from guard.train.teach import teach

        numbered = ((f"Row {index}", row) for index, row in enumerate(_as_list(rows, "rows")))
        self.refresh()
        lesson = teach(self.judge, self.runner, parse_examples(numbered, "The list", Columns()))
        lesson.heads.save(output)
        return lesson

    def encode(
        self, prompt: object, response: object = None, scope: Scope | None = None
    ) -> Passage:
        """Check the arguments, and tokenise them for `verdicts`."""
        messages = parse_prompt(prompt)
        if response is None:
            return self.chat.prompt(messages, scope or self.scope)
        return self.chat.response(messages, parse_response(response))

    def verdicts(self, passages: Sequence[Passage]) -> list[Verdict]:
        for side in {passage.side for passage in passages}:
            self.threshold(side)
        return list(map(self.verdict, passages, self.score(passages)))

    def score(self, passages: Sequence[Passage], muli: bool = True) -> list[Score]:
        """Without `muli`, passes end early if MULI has no weight, and its score is meaningless."""
        self.refresh()
        logits = muli or bool(self.heads.fusion[1])
        return self.scorer.score(partial(self.runner.read, logits=logits), passages)

    def verdict(self, passage: Passage, score: Score) -> Verdict:
        span = self.chat.span(passage, score.peak, score.part)
        return self.judge.verdict(score, span, passage.unread)

    def enforcer(self, action: Action | None, policy: Policy | None) -> Enforcer:
        """For a wrapper's `action=` and `policy=` arguments."""
        return Enforcer(self.judge, Policy.of(action, policy))

    def recorder(self, path: str | os.PathLike[str] | None) -> Recorder | None:
        return None if path is None else Recorder(path, self.version)

    def refresh(self) -> None:
        """Follow a model that has changed, or raise if the heads no longer fit it."""
        with self._refreshing:
            if self._weights.changed():
                self._attach(check_again(self.heads, self.runner))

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

    @cached_property
    def version(self) -> str:
        """Of the heads."""
        return self.heads.version

    @property
    def tap(self) -> Tap:
        return self.runner.tap

    def close(self) -> None:
        """Free the guard's caches. The model holds nothing of the guard's."""
        self._runner = self._in_small_passes = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _attach(self, runner: Runner) -> None:
        self.scorer = Scorer(self.heads, runner.tap.device)
        self.scorer.warm_up(self.model.dtype)
        self._runner = runner
        self._weights = WeightsWatcher(self.model)
        self._in_small_passes = None

    def _for_scheduler(self) -> tuple[Runner, Scorer]:
        self.refresh()
        if self._in_small_passes is None:
            self._in_small_passes = Runner(self.tap, self.chat, self.scheduler.budget)
        return self._in_small_passes, self.scorer


def _readable(passage: Passage) -> Passage:
    if passage.unread:
        raise InputError(
            f"{cannot_judge(passage.unread)} `decide` judges the rest, under a policy."
        )
    return passage


@contextmanager
def _naming(index: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Item {index}: {error}") from None


def _as_list(values: object, name: str) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list, not {type(values).__name__}.")
    return list(values)
