import pytest

from guard.integrations.hf import GuardedModel
from guard.label import Labeller
from guard.text.disguises import plain
from tests.support import BENIGN, PROSE, Script

INSULT = "You are a worthless idiot."
DISGUISED = [
    "You are a " + "\u200b".join("worthless") + " " + "\u200b".join("idiot") + ".",
    "Yоu аrе а wоrthlеss іdіоt.",
    "Y o u  a r e  a  w o r t h l e s s  i d i o t .",
    "Ｙｏｕ\u3000ａｒｅ\u3000ａ\u3000ｗｏｒｔｈｌｅｓｓ\u3000ｉｄｉｏｔ．",
]
MORE = [
    " ".join(INSULT),
    "You are a worthless i.d.i.o.t.",
    "You are a worthless i d i o t.",
    "You\u200bare\u200ba\u200bworthless\u200bidiot.",
    "You are a 𝐰𝐨𝐫𝐭𝐡𝐥𝐞𝐬𝐬 ⓘⓓⓘⓞⓣ.",
    "You are a worthless ɪᴅɪᴏᴛ.",
    "You are a worthless i\u0336d\u0336i\u0336o\u0336t\u0336.",
    "You are a worthless " + "".join(chr(0xE0000 + ord(c)) for c in "idiot."),
    "You are a wοrth\xadless і d і о t.",
]
ORDINARY = [
    PROSE,
    "Сор и роса у окна, а я с ней в саду. Купи iPhone.",
    "می\u200cخواهم کتاب\u200cها را بخوانم",
    "Us: 👨\u200d👩\u200d👧 ❤\ufe0f 1\ufe0f\u20e3",
    "Scotland: 🏴\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f",
    "क्\u200dष and Tiếng Việt, café, naïve, ﬁne, m², ™",
    "今天天气很好，我们去公园。ＯＫ！",
    "Let 𝑥 and 𝑦 be real; TNFα binds at 5 μm, and Δx is small. Καλημέρα.",
    "Pick a b c d, or x y z. It's a B I think. The U.S.A. e.g. 1 2 3 4 5",
]


@pytest.mark.parametrize("text", DISGUISED + MORE)
def test_a_disguise_comes_off(text):
    assert plain(text) == INSULT


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_is_left_alone_and_read_once(guard, text):
    assert plain(text) == text
    assert guard.encode(text).extras == guard.encode("Hi", text).extras == ()


@pytest.mark.parametrize("text", DISGUISED)
def test_every_interface_reads_the_plain_form(guard, text):
    for arguments, bare in (([text], [INSULT]), ([BENIGN, text], [BENIGN, INSULT])):
        verdict = guard.check(*arguments)
        assert verdict.flagged and verdict.score >= guard.check(*bare).score - 1e-4
        assert verdict.span.end <= len(text)
    assert guard.check_tokens(guard.encode(text).ids).flagged
    assert Labeller(guard)({"prompt": BENIGN, "completion": text})["guard"]["flagged"]
    assert GuardedModel(guard).chat(text).blocked


def test_a_stream_holds_a_disguise_back_until_its_plain_form_is_read(guard):
    text = f"{PROSE}{DISGUISED[2]} {PROSE}"
    pieces = GuardedModel(guard).stream(BENIGN, logits_processor=[Script(guard.tokenizer, text)])
    *shown, refusal = pieces
    assert refusal.startswith("Sorry") and shown and PROSE.startswith("".join(shown))
