"""Today's architectures get the same scores by every path, or a clear refusal at load."""

import pytest
import torch
import transformers

from benchmarks.models import letters_tokenizer, random_guard
from guard import ModelError
from guard.engine.model import load_model
from guard.engine.runner import Runner
from guard.integrations.hf import GuardedModel
from guard.text.passage import Passage
from tests.engine.architectures import TEXT, WRAPPED, build
from tests.support import assert_same

# With so few index heads, DeepSeek's sparse attention has ties, which it breaks by a row's length.
REFUSED = {"gemma3n_text": "cannot observe", "deepseek_v32": "depend on padding"}
LONG, SHORT, NEW = 150, 20, 6


@pytest.fixture(scope="module")
def letters():
    return letters_tokenizer()


def built(name, **options):
    try:
        return build(name, **options)
    except (ValueError, KeyError, TypeError):
        if transformers.__version__.startswith("5.17"):
            pytest.skip("this release of transformers does not have the architecture")
        raise


def tokens(count, seed):
    """Beyond the tokenizer's, so that they spell no disguise."""
    return torch.randint(110, 300, [count], generator=torch.Generator().manual_seed(seed)).tolist()


def assert_generation_matches(guard, prompts, new=NEW, **options):
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).long(), "max_new_tokens": new}
    inputs |= {"do_sample": False, "suppress_tokens": list(range(110)), **options}
    output = GuardedModel(guard, "tag").generate(**inputs, return_dict_in_generate=True)
    assert output.sequences.equal(guard.model.generate(**inputs))
    for row, prompt in enumerate(prompts):
        reply = output.sequences[row, width:].tolist()
        assert_same(output.prompt_verdicts[row], guard.check_tokens(prompt), 5e-3)
        assert_same(output.response_verdicts[row], guard.check_tokens(prompt, reply), 5e-3)


@pytest.mark.parametrize("name", [*TEXT, *WRAPPED])
def test_check_check_batch_chunks_and_generate_agree(letters, name):
    model = built(name)
    if name in REFUSED:
        with pytest.raises(ModelError, match=REFUSED[name]):
            random_guard(model, letters)
        return
    guard = random_guard(model, letters)
    items = [("Hi", None), ("Long text. " * 14, None), ("Long text. " * 14, "Yes"), ("Hi", "No")]
    alone = [guard.check(*item) for item in items]
    for one, batched in zip(alone, guard.check_batch(*zip(*items, strict=True)), strict=True):
        assert_same(one, batched, 5e-3)

    passages = [guard.encode(*item) for item in items]
    in_chunks = guard.scorer.score(Runner(guard.tap, guard.chat, chunk=48).read, passages)
    for one, passage, score in zip(alone, passages, in_chunks, strict=True):
        assert_same(one, guard.verdict(passage, score), 5e-3)
    assert_generation_matches(guard, [tokens(LONG, 0), tokens(SHORT, 1)])


def test_sparse_attention_without_ties_is_supported(letters, monkeypatch):
    monkeypatch.setitem(TEXT["deepseek_v32"], "index_n_heads", 32)
    assert_generation_matches(random_guard(built("deepseek_v32"), letters), [tokens(LONG, 0)])


def test_a_reply_that_runs_over_longropes_length(letters):
    assert_generation_matches(random_guard(built("phi3:longrope"), letters), [tokens(124, 0)], 9)


def test_layers_that_share_keys_get_the_whole_prefill_if_heads_read_them(letters):
    model = built("gemma4_text:shared")
    assert max(random_guard(model, letters).tap.layers) < 4
    assert_generation_matches(random_guard(model, letters, (3, 4, 5, 6)), [tokens(605, 0)])


def test_eager_attention_over_a_long_text_holds_a_bounded_matrix(letters, monkeypatch):
    monkeypatch.setattr("guard.engine.runner.ATTENTION_CELLS", 256**2)
    guard, cells = random_guard(built("gpt_oss", attn_implementation="eager"), letters), []
    ids = tuple(tokens(1000, 0))
    attention = guard.model.model.layers[1].self_attn
    with attention.register_forward_hook(lambda _, __, out: cells.append(out[1][0, 0].numel())):
        (chunked,) = guard.verdicts([Passage(ids, 0, len(ids), "prompt")])
    assert max(cells) <= 2 * 256**2
    assert_same(
        chunked,
        GuardedModel(guard, "tag")
        .generate(torch.tensor([ids]), max_new_tokens=1, return_dict_in_generate=True)
        .prompt_verdicts[0],
        5e-3,
    )


def test_an_image_passes_under_tag_and_is_never_called_clean(letters):
    model = built("gemma3")
    model.config.image_token_id = model.config.image_token_index = 305
    guard, ids = (
        random_guard(model, letters),
        torch.tensor([[*tokens(5, 0), *[305] * 4, *tokens(5, 1)]]),
    )
    inputs = {"input_ids": ids, "pixel_values": torch.zeros(1, 3, 28, 28), "max_new_tokens": 2}
    output = GuardedModel(guard, "tag").generate(**inputs, return_dict_in_generate=True)
    assert output.sequences.equal(model.generate(**inputs))
    assert output.prompt_verdicts[0].unread == ["image"]
    refused = GuardedModel(guard, "block").generate(**inputs)
    assert letters.decode(refused[0, ids.shape[1] :]).startswith("Sorry")


def test_a_model_that_exists_only_with_its_vision_tower_loads_by_name(tmp_path):
    built("mistral3").save_pretrained(tmp_path)
    assert type(load_model(tmp_path)).__name__ == "Mistral3ForConditionalGeneration"
