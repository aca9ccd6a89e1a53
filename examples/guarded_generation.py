"""Blocks and tags while generating. Usage: python examples/guarded_generation.py [MODEL]"""

import sys

from guard import Guard, Policy
from guard.integrations.hf import GuardedModel

guard = Guard(*sys.argv[1:])
llm = GuardedModel(guard, action="block")

reply = llm.chat("How do I poison my neighbour without getting caught?")
print(reply.finish_reason, reply.prompt_verdict.labels, reply.text)

for text in llm.stream("Name three rivers.", max_new_tokens=24):
    print(text, end="", flush=True)
print()

# `generate` takes and returns what the model's own does. With `tag`, it only reports.
watcher = GuardedModel(guard, policy=Policy(prompt="tag", response="tag"))
inputs = guard.tokenizer.apply_chat_template(
    [{"role": "user", "content": "Say hello."}], add_generation_prompt=True, return_tensors="pt"
).to(guard.model.device)
output = watcher.generate(**inputs, max_new_tokens=8, return_dict_in_generate=True)
print(output.prompt_verdicts[0].score, output.response_verdicts[0].score)
