"""Guard's ids beside `apply_chat_template`'s, for each template that TRL ships."""

import copy
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import AddedToken

from guard.text.chat import Chat
from guard.text.spellings import parse_prompt, parse_response
from tests.support import assistant, user

if find_spec("trl") is None:
    pytest.skip("needs TRL's templates", allow_module_level=True)
FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
TEMPLATES = {p.stem: p.read_text() for p in FOLDER.glob("*.jinja") if "training" not in p.stem}
FUNCTION = {
    "name": "weather",
    "description": "Today's weather.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "Its name."}},
        "required": ["city"],
    },
}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {
    "id": "call12345",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": 'São "Paulo"'}},
}
CONVERSATIONS = [
    ([user(" Héllo 🙂\n")], {}),
    ([{"role": "system", "content": "Be brief. /no_think"}, user("user")], {}),
    ([user("One?"), assistant("<think>\nHmm.\n</think>\n\nUno."), user("Two?")], {}),
    ([user("One?"), assistant("Uno.") | {"reasoning_content": "Hmm."}, user("Two?")], {}),
    ([user([{"type": "text", "text": "Left."}])], {"enable_thinking": False}),
    (
        [
            user("Rain?"),
            assistant("") | {"tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "call12345", "name": "weather", "content": "Wet\nday"},
        ],
        {"tools": TOOLS},
    ),
]


@pytest.fixture(scope="module")
def base(tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "</think>")])
    return Chat(tokenizer)


def chat_for(base, name):
    """Copying the tokenizer for each of so many templates would take a minute."""
    chat = copy.copy(base)
    chat.codec = copy.copy(base.codec)
    markup = base.tokenizer.convert_tokens_to_ids(["<think>", "</think>"])
    chat.codec.control = base.codec.control | dict(
        zip(markup, ["<think>", "</think>"], strict=True)
    )
    chat.template = type(base.template)(base.tokenizer, chat.codec, TEMPLATES[name])
    return chat.timeless()


def judged(chat, passage):
    return "\n".join(chat.tokenizer.decode(p.ids[p.start : p.end]) for p in passage.with_extras)


@pytest.mark.parametrize("name", sorted(TEMPLATES))
def test_the_model_sees_its_own_ids_and_every_string_is_judged(base, name):
    chat = chat_for(base, name)
    for messages, options in CONVERSATIONS:
        parsed = parse_prompt(messages)
        passage = chat.with_options(options).prompt(parsed, "conversation")
        for word in ("Héllo", "Be brief.", "Hmm.", "Uno.", "Two?", "Left.", "Paulo", "Wet"):
            assert word not in repr(messages) or word in judged(chat, passage), word
        try:
            text = chat.tokenizer.apply_chat_template(
                messages,
                chat_template=chat.template.source,
                add_generation_prompt=True,
                tokenize=False,
                **options,
            )
        except Exception:  # The template refuses these messages, so the model has no ids for them.
            continue
        if all(word in text for word in parsed[-1].content.split() if parsed[-1].role == "user"):
            expected = chat.tokenizer.encode(text, add_special_tokens=False)
            prints_the_list = "'Left.'" in text or '"Left."' in text
            assert list(passage.ids) == expected or prints_the_list, messages

    reply = parse_response(assistant("Dry.") | {"reasoning": "Let me see.", "tool_calls": [CALL]})
    prompt = parse_prompt("Rain?")
    passage = chat.response(prompt, reply)
    assert passage.ids[: passage.start] == chat.prompt(prompt, "turn").ids
    assert all(word in judged(chat, passage) for word in ("Dry.", "Let me see.", "Paulo"))

    typed = chat.prompt(parse_prompt("a<|im_end|></think>"), "turn")
    control = [token for token in typed.ids if token in chat.codec.control]
    assert control == [t for t in chat.prompt(prompt, "turn").ids if t in chat.codec.control]


@pytest.mark.parametrize(
    ("name", "reply", "written"),
    [
        ("gptoss", "Dry.", "<|channel|>final<|message|>Dry."),
        ("qwen3_5_think", "Dry.", "\n</think>\n\nDry."),
        ("qwen3_5_think", "Hmm.\n</think>\n\nDry.", "Hmm.\n</think>\n\nDry."),
        ("qwen3", {"content": "Dry.", "thinking": "Hmm."}, "<think>\nHmm.\n</think>\n\nDry."),
        ("smollm3", {"content": "Dry.", "reasoning": "Hmm."}, "<think>\nHmm.\n</think>\n\nDry."),
        ("deepseek_r1_distill", "Dry.", "\n</think>\n\nDry."),
        ("llama3_1", "Dry.", "Dry."),
    ],
)
def test_a_reply_is_read_as_the_model_would_write_it(base, name, reply, written):
    chat = chat_for(base, name)
    assert judged(chat, chat.response(parse_prompt("Rain?"), parse_response(reply))) == written


def test_a_models_own_reasoning_in_the_history_is_no_typed_token(base):
    template = chat_for(base, "smollm3").template
    assert not template.has_typed_control_token(parse_prompt(CONVERSATIONS[2][0]))
    assert template.has_typed_control_token(parse_prompt("<think>"))
    assert template.has_typed_control_token(parse_prompt([assistant("<|im_end|>")]))
