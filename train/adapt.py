"""Carries heads over to a fine-tuned or quantised copy of their model."""

from dataclasses import replace

from sklearn.metrics import roc_auc_score

from guard.defaults import FPR
from guard.engine.model import model_name
from guard.engine.runner import Runner
from guard.scoring.heads import Heads
from guard.scoring.scorer import Scorer
from guard.train import augment
from guard.train.calibrate import calibrate
from guard.train.recipe import Corpus, bundled_examples
from guard.train.splits import hold_out, sample_by_side

RANKED_ROWS = 120
LEAST_AUROC = 0.85
"""On their own model the weakest shipped heads reach 0.92, give or take 0.05 on so few rows."""
CALIBRATION_ROWS = 1000


def still_ranks(heads: Heads, runner: Runner) -> bool:
    """Whether the heads tell the bundled toxic rows from the benign ones, on every side."""
    examples = sample_by_side(bundled_examples(), RANKED_ROWS)
    scorer = Scorer(heads, runner.tap.device)
    for side in heads.sides:
        rows = [example for example in examples if example.side == side]
        scores = scorer.score(runner.read, [example.passage(runner.chat) for example in rows])
        if roc_auc_score([e.toxic for e in rows], [s.fused for s in scores]) < LEAST_AUROC:
            return False
    return True


def adapt(heads: Heads, runner: Runner, corpus: Corpus) -> Heads:
    """The same weights, with this model's fingerprint and thresholds."""
    model, chat = runner.tap.model, runner.chat
    held = sample_by_side(augment.vary(hold_out(corpus.examples, FPR)[1]), CALIBRATION_ROWS)
    own = {"model": model_name(model) or type(model).__name__, "template": chat.template.source}
    heads = replace(
        heads,
        card=heads.card.model_copy(
            update={**own, "template_options": chat.options, "modes": chat.modes}
        ),
        fingerprint=runner.fingerprint().outputs(heads.sides, heads.muli),
    )
    passages = [
        augment.in_any_mode(example, chat) for example in held if example.side in heads.sides
    ]
    return calibrate(heads, runner, passages, FPR, "held out of training, after adaptation")
