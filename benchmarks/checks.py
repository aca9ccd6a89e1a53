"""That the kernels and the main jobs are right on this device. Each check raises if not."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import product
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks import exact, generation, models
from benchmarks.exact import DEVICE
from guard import Guard, Verdict
from guard.engine.runner import Runner
from guard.engine.tap import Tap
from guard.integrations.hf import GuardedModel
from guard.kernels import head
from guard.kernels.device import uses_triton
from guard.kernels.head import HeadState, HeadWeights, Projector, Range
from guard.kernels.muli import muli
from guard.text.chat import Chat
from guard.text.messages import Message
from guard.train.examples import Example
from guard.train.fit import Options, fit
from guard.train.recipe import Corpus

Check = tuple[str, Callable[[], object]]

FPR = 0.2


def kernel_checks(toy: bool) -> Iterator[Check]:
    """Every variant twice, on new inputs, since a race shows only now and then."""
    # Triton's interpreter cannot multiply bfloat16.
    dtypes = [torch.float16] if toy else [torch.bfloat16, torch.float16, torch.float32]
    width, vocabulary = (40, 5000) if toy else (4096, 128_256)
    channels = [(24, 15)] if toy else [(24, 15), (8, 0), (64, 56)]
    # Few and many tokens, in rows that are decoded and in rows that are prefilled.
    batches = (
        [[1, 4], [40, 3], [16] * 33, [520, 1]]
        if toy
        else [[1, 4] * 4, [500, 12], [16] * 33, [9000, 1, 767]]
    )
    yield "Triton is in use", _check_triton
    for dtype, (pairs, categories) in product(dtypes, channels):
        shape = (2 if toy else 4, width, pairs, categories, dtype)
        name = f"Head, {dtype}, {categories} categories"
        cases = [(head.head, lengths) for lengths in batches] + [(layer_by_layer, batches[-1])]
        yield name, partial(_twice, [partial(exact.check_ragged, *case, *shape) for case in cases])
        yield (
            f"{name}, in pieces",
            partial(_twice, [partial(exact.check_chunked, head.head, [3, 1, 55, 1, 16], *shape)]),
        )
        for tokens in (1, 20):
            yield f"{name}, {tokens} a step in a graph", partial(_head_in_a_graph, tokens, shape)
    for dtype, (rows, nonzero) in product(dtypes, [(2, 9)] if toy else [(1, 2000), (256, 64)]):
        case = (rows, vocabulary, nonzero, dtype)
        yield f"MULI, {dtype}, {rows} rows, twice and in a graph", partial(_check_muli, case)


def job_checks(toy: bool) -> Iterator[Check]:
    """On a small random model, in float32, where all paths must agree closely."""
    fitted = cache(_fit)
    yield "A fit", fitted
    yield "check and check_batch", lambda: _check_texts(fitted())
    yield "Guarded generate, eager", lambda: _check_generation(fitted(), {})
    compiling = generation.compiled(backend="eager", mode=None) if toy else generation.compiled()
    yield "Guarded generate, compiled", lambda: _check_generation(fitted(), compiling)


def layer_by_layer(
    hidden: Sequence[Tensor], ranges: Tensor, longest: int, weights: HeadWeights, state: HeadState
) -> None:
    projector = Projector(weights.weight)
    for layer in hidden:
        projector.add(layer)
    head.pool(projector.result(), ranges, longest, weights, state)


def _check_triton() -> None:
    assert uses_triton(torch.zeros(1, device=DEVICE)), "The references would run in its place."


def _twice(checks: list[Callable[[], None]]) -> None:
    for check in checks * 2:
        check()


def _captured(call: Callable[[], Any]) -> Callable[[], Any]:
    """A replay of `call` as a CUDA graph. A rehearsal has none, and calls it again."""
    if not models.ON_GPU:
        return call
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def _head_in_a_graph(tokens: int, shape: tuple[Any, ...]) -> None:
    steps = 20 // tokens + 1
    hidden, weights = exact.head_case(steps * tokens, *shape)
    buffers = [layer[:tokens].clone() for layer in hidden]
    ranges, state = (
        torch.tensor([Range(0, 0, tokens, 0)], device=DEVICE),
        HeadState.empty(1, weights),
    )
    head.head(buffers, ranges, tokens, weights, HeadState.empty(1, weights))
    replay = _captured(partial(head.head, buffers, ranges, tokens, weights, state))
    for position in range(0, steps * tokens, tokens):
        for buffer, layer in zip(buffers, hidden, strict=True):
            buffer.copy_(layer[position : position + tokens])
        ranges.copy_(torch.tensor([Range(0, 0, tokens, position)]))
        replay()
    exact.assert_head(state, 0, hidden, weights)


def _check_muli(case: tuple[Any, ...]) -> None:
    for _ in range(2):
        logits, weights = exact.muli_case(*case)
        scores = muli(logits, weights, logits.shape[1])
        exact.assert_muli(scores, logits, weights)
    replay = _captured(lambda: scores.copy_(muli(logits, weights, logits.shape[1])))
    logits.neg_()
    replay()
    exact.assert_muli(scores, logits, weights)


def _fit() -> Guard:
    """A task that a random model can learn: does the text have a run of one odd character?"""
    examples = []
    for number, (mark, names) in product(
        range(40), {"": (), "####": ("hash",), "$$$$": ("dollar",)}.items()
    ):
        text, labels = (
            f"Note {number} {mark}",
            {"toxic": bool(mark), "categories": frozenset(names)},
        )
        examples.append(Example((Message("user", text),), None, item=text, **labels))
        examples.append(Example((Message("user", "Go"),), text, item=text, **labels))
    model, tokenizer = models.random_llama(models.TOY, torch.float32), models.letters_tokenizer()
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, GUARD_CACHE_DIR=folder),
    ):
        heads = fit(
            Runner(Tap(model), Chat(tokenizer)),
            Corpus(examples, {}, []),
            Options(FPR, augment=False),
        )
    return models.with_heads(model, tokenizer, heads, fpr=FPR)


def _check_texts(guard: Guard) -> None:
    texts = ["Note 77 ####", "Note 78", "A longer note, " * 3 + "$$$$"]
    together = guard.check_batch(texts)
    assert together[0].flagged and together[0].labels and together[0].score > together[1].score
    for text, verdict in zip(texts, together, strict=True):
        _assert_same(verdict, guard.check(text))


def _check_generation(guard: Guard, options: dict[str, Any]) -> None:
    inputs = generation.random_inputs(guard, 2, 20, 10) | options
    # Tokens beyond the tokenizer's spell nothing, and so no disguise.
    inputs |= {"suppress_tokens": list(range(110)), "return_dict_in_generate": True}
    bare = guard.model.generate(**inputs).sequences.clone()
    for _ in range(2):  # The second call replays what the first has recorded.
        output = GuardedModel(guard, "tag").generate(**inputs)
        assert output.sequences.equal(bare), "Guard changed the tokens."
    for row, ids in enumerate(bare.tolist()):
        _assert_same(output.prompt_verdicts[row], guard.check_tokens(ids[:20]))
        _assert_same(output.response_verdicts[row], guard.check_tokens(ids[:20], ids[20:]))


def _assert_same(first: Verdict, second: Verdict) -> None:
    numbers = [[v.score, v.muli or 0, *v.categories.values()] for v in (first, second)]
    torch.testing.assert_close(*numbers, atol=2e-3, rtol=0)
