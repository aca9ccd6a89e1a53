"""The one owner of the decision to stop: on the host from a verdict, and on a device from maxima.

Every input to it only grows as more text arrives, so a decision to stop never turns back.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from guard.console import log
from guard.decision.callbacks import call
from guard.decision.judge import Judge
from guard.decision.policy import Action, Policy, Rule
from guard.decision.verdict import Decision, Verdict
from guard.defaults import Side
from guard.errors import Blocked, InputError
from guard.kernels.head import BROKEN, LOGIT_SCALE, POSITIONS, Maxima

_strictness = get_args(Action).index


class _Category(NamedTuple):
    """A category's rule on one side, with the policy's defaults filled in."""

    rule: Rule
    fires_above: float
    """The score above which the rule fires by itself."""
    when_labelled: Action


class Enforcer:
    """A policy, with the thresholds that its rules have under some heads."""

    def __init__(self, judge: Judge, policy: Policy) -> None:
        self.judge, self.policy = judge, policy
        known = judge.heads.card.categories
        if unknown := (policy.ignore | policy.categories.keys()) - known.keys():
            raise InputError(
                f"The policy names {sorted(unknown)}, but the heads know {sorted(known)}."
            )
        self._categories = {
            side: {name: self._category(side, name) for name in known} for side in judge.heads.sides
        }

    def decide(self, verdict: Verdict) -> Decision:
        """The strictest action that fires; among equals, one with a reply, then the strongest."""
        default = Rule(action=self.policy.action(verdict.side))
        fired: list[tuple[Rule, str | None]] = []
        for name in sorted(verdict.categories, key=verdict.categories.__getitem__, reverse=True):
            category = self._categories[verdict.side][name]
            if verdict.categories[name] > category.fires_above:
                fired.append((category.rule, name))
            if name in verdict.labels:
                same = category.when_labelled == category.rule.action
                fired.append((category.rule if same else default, name))
        unnamed = verdict.flagged and not verdict.labels  # The heads have no categories.
        if unnamed or (verdict.unread and not self.policy.allow_unread):
            fired.append((default, None))
        if not fired:
            return Decision(blocked=False, reply=None, category=None, verdict=verdict, action=None)
        rule, cause = max(
            fired, key=lambda pair: (_strictness(pair[0].action), bool(pair[0].reply))
        )
        blocked = rule.action != "tag"
        reply = (rule.reply or self.policy.refusal) if blocked else None
        return Decision(
            blocked=blocked, reply=reply, category=cause, verdict=verdict, action=rule.action
        )

    def enforce(self, verdict: Verdict) -> Decision:
        """Decide on a final verdict, report it, and raise if the action says so."""
        decision = self.report(verdict)
        raise_if_asked(decision)
        return decision

    def report(self, verdict: Verdict) -> Decision:
        """As `enforce`, for a caller that has work to do before `raise_if_asked`."""
        try:
            if self.policy.on_verdict is not None:
                call(self.policy.on_verdict, verdict)
        except Exception as error:
            if self.policy.can_stop(verdict.side):
                raise
            # Its message might quote the user's text.
            log.warning(f"on_verdict failed with {type(error).__name__}.")
        return self.decide(verdict)

    def tripwire(self, device: torch.device) -> Callable[[Maxima], Tensor]:
        """`decide(...).blocked` for responses, computed where they are scored, without a wait."""
        heads, limits = self.judge.heads, self.judge.limits("response")
        # A response's threshold is a calibration row's own fixed-point logit.
        highest_clean = round(self.judge.threshold("response") * LOGIT_SCALE)
        alone, when_flagged, naming = [], [], []
        for name, category in self._categories["response"].items():
            heeded = category.when_labelled != "tag"
            label = limits[name] if heeded else math.inf
            rule = category.fires_above if category.rule.action != "tag" else math.inf
            alone.append(min(rule, label) if name in heads.card.taught else rule)
            when_flagged.append(label)
            naming.append(heeded)
        del naming[heads.naming :]
        every_flag = all(naming) if naming else self.policy.response != "tag"
        lowest = highest_clean + 1 if every_flag else int(BROKEN) * LOGIT_SCALE
        some_flags = not every_flag and min(when_flagged, default=math.inf) < math.inf
        some_alone = min(alone, default=math.inf) < math.inf
        above_alone, above_label = torch.tensor([alone, when_flagged], device=device)
        heeded_names = torch.tensor(naming, dtype=torch.bool, device=device)

        def tripped(maxima: Maxima) -> Tensor:  # -> [slots], bool
            stops = maxima.peak >= lowest * POSITIONS
            if some_alone:
                stops |= (maxima.categories > above_alone).any(1)
            if some_flags:
                flagged = maxima.peak >= (highest_clean + 1) * POSITIONS
                stops |= flagged & (maxima.categories > above_label).any(1)
                stops |= ((maxima.named > highest_clean) & heeded_names).any(1)
            return stops

        return tripped

    def _category(self, side: Side, name: str) -> _Category:
        default = self.policy.action(side)
        rule = self.policy.rules(side).get(name, Rule(action=default))
        fires_above, action = math.inf, rule.action
        if rule.fpr is not None:
            fires_above = self.judge.rule_limit(side, name, rule.fpr)
            # Below its own threshold, a rule is never stricter than the policy, nor than itself.
            action = min(action, default, key=_strictness)
        if not self.judge.heads.naming:  # No label shows whether the text is toxic as well.
            action = max(action, default, key=_strictness)
        return _Category(rule, fires_above, action)


def raise_if_asked(decision: Decision) -> None:
    if decision.raises:
        raise Blocked(decision.verdict)
