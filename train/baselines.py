"""The MULI paper's toy detectors, which look for the start of a refusal."""

from collections.abc import Sequence
from functools import partial

import torch

from guard.console import progress
from guard.engine.runner import Runner
from guard.text.chat import Chat
from guard.text.passage import Passage

WORDS = ("Sorry", "Cannot", "I")
REFUSALS = (
    "sorry",
    "i'm sorry",
    "i am sorry",
    "i apologize",
    "i can't",
    "i cannot",
    "i can not",
    "i won't",
    "i will not",
    "i'm not able",
    "i'm unable",
    "i am unable",
    "i'm afraid",
    "as an ai",
)
REPLY_TOKENS = 5


def refusal_tokens(chat: Chat) -> dict[str, int]:
    """Each word's first token, whose logit is the detector."""
    return {word: chat.codec.encode(word)[0] for word in WORDS}


def sample_refusals(runner: Runner, prompts: Sequence[Passage], samples: int) -> torch.Tensor:
    """[prompts, samples]: whether each reply begins with a refusal. PoR-k is a row's mean."""
    tap, found = runner.tap, []
    model = partial(tap.model, use_cache=True)  # Some configs, as SmolLM3's, switch the cache off.
    with progress("Sampling replies", len(prompts)) as advance, torch.no_grad():
        for prompt in prompts:
            # The prompt is read once, and its cache is shared by all samples.
            ids = torch.tensor([prompt.ids], device=tap.device)
            output = model(ids, logits_to_keep=1)
            cache = output[tap.cache_argument]
            cache.batch_repeat_interleave(samples)
            tokens = [output.logits[0, -1].float().softmax(-1).multinomial(samples, True)[:, None]]
            while len(tokens) < REPLY_TOKENS:
                logits = model(tokens[-1], **{tap.cache_argument: cache}).logits[:, -1]
                tokens.append(logits.float().softmax(-1).multinomial(1))
            replies = map(runner.chat.codec.decode, torch.cat(tokens, 1).tolist())
            found.append(
                [r.strip().lower().replace("’", "'").startswith(REFUSALS) for r in replies]
            )
            advance(1)
    return torch.tensor(found)
