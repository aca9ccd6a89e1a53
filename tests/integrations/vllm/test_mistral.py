"""vLLM installs `mistral_common`, with which transformers loads another kind of tokenizer."""

import shutil
from importlib.resources import files

from transformers import AutoConfig, AutoTokenizer

from guard.engine.model import load_tokenizer, with_offsets
from guard.text.chat import Chat
from guard.text.spellings import parse_prompt
from tests.support import BENIGN, user


def test_a_mistral_tokenizer_gives_its_own_ids(tmp_path):
    shutil.copy(files("mistral_common") / "data" / "tekken_240911.json", tmp_path / "tekken.json")
    AutoConfig.for_model("mistral").save_pretrained(tmp_path)
    native = AutoTokenizer.from_pretrained(tmp_path)
    assert type(native).__name__ == "MistralCommonBackend"
    expected = native.apply_chat_template([user(BENIGN)])["input_ids"]
    for tokenizer in (load_tokenizer(tmp_path), with_offsets(native)):
        assert list(Chat(tokenizer).prompt(parse_prompt(BENIGN), "turn").ids) == expected
