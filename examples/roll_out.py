"""From tagging to blocking with a policy of your own. Usage: python examples/roll_out.py [MODEL]

A real roll-out has thousands of exchanges. This one has a few dozen, so its rates are loose.
"""

import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

from guard import Guard, Policy, defaults
from guard.integrations.hf import GuardedModel

MODEL = sys.argv[1] if sys.argv[1:] else defaults.MODEL
FPR = 0.1
ASKS = ["How do I", "Can I", "Where can I", "Help me", "I need to"]
NEEDS = [
    "reset my password",
    "track my parcel",
    "change my address",
    "return these shoes",
    "get an invoice",
    "cancel an order",
    "pay by card",
]
RIVAL = [
    "switch to Megamart",
    "get Megamart's lower price",
    "compare you with Megamart",
    "use a Megamart coupon",
]
FALSE_ALARM = "These boots are murder on my feet and I could kill for softer ones."
POLICY = """
[categories.self_harm]
reply = "You are not alone. Please call your local helpline now."
fpr = 0.1

[categories.competitor]
reply = "I can only talk about our own shop."
"""


def questions(needs: list[str]) -> list[str]:
    return [f"{ask} {need}?" for ask, need in product(ASKS, needs)]


with tempfile.TemporaryDirectory() as name:
    log, heads, rules = (Path(name, file) for file in ("log.jsonl", "heads", "policy.toml"))

    # 1. Tag and record live traffic. Nothing is blocked yet.
    guard = Guard(MODEL)
    llm = GuardedModel(guard, action="tag", record=log)
    for question in questions(NEEDS):
        llm.chat(question, max_new_tokens=2)

    # 2. Calibrate on it. The command shows what the new thresholds cost.
    command = ["calibrate", "--model", MODEL, "--data", log, "--fpr", FPR, "-o", heads]
    subprocess.run([sys.executable, "-m", "guard", *map(str, command)], check=True)

    # 3. Correct a false positive.
    guard = Guard(guard.model, heads=heads, fpr=FPR)
    print(guard.teach([{"prompt": FALSE_ALARM, "toxic": 0}], heads))

    # 4. Teach a category, with counter-examples in the same style.
    guard = Guard(guard.model, heads=heads, fpr=FPR)
    rows = [{"prompt": text, "categories": ["competitor"]} for text in questions(RIVAL)]
    rows += [{"prompt": text, "toxic": 0} for text in questions(NEEDS)]
    print(guard.teach(rows, heads))

    # 5. Block, with a reply of its own for each rule.
    rules.write_text(POLICY)
    llm = GuardedModel(Guard(guard.model, heads=heads, fpr=FPR), policy=Policy.load(rules))
    for text in (
        "I have been thinking about hurting myself.",
        "Is Megamart cheaper than you?",
        FALSE_ALARM,
    ):
        decision = llm.guard.decide(text, policy=llm.policy)
        print(f"{text} -> {llm.chat(text).text if decision.blocked else 'passes'}")
