"""What the guarded routes accept, and the little that Guard changes in a request."""

from typing import Any

from guard.decision.policy import Policy
from guard.errors import InputError
from guard.integrations.openai import responses
from guard.integrations.openai.history import unrefused
from guard.integrations.vllm.settings import RESPONSE_START
from guard.text.chat import Chat
from guard.text.messages import Message
from guard.text.spellings import parse_message

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
# These would hide text from the guard, or take the reply out by another way.
REFUSED = (
    "background",
    "kv_transfer_params",
    "prompt_embeds",
    "truncate_prompt_tokens",
    "use_beam_search",
    RESPONSE_START,
)
_NEEDS_RENDERING = ("echo", "return_prompt_text", "previous_response_id")
_TEMPLATE_FIELDS = ("tools", "documents", "reasoning_effort")


def prepare(fields: Any, path: str, chat: Chat, policy: Policy) -> list[Message] | None:
    """Checks and changes `fields` in place. Returns the messages, if the route has any."""
    if not isinstance(fields, dict):
        raise InputError("The body must be a JSON object.")
    extra = fields.get("vllm_xargs")
    for name in REFUSED:
        if fields.get(name) or (isinstance(extra, dict) and name in extra):
            raise InputError(f"{name} is not available on a guarded server.")
    if path == COMPLETIONS:
        return None

    key = "messages" if path == CHAT else "input"
    items = fields.get(key) if path == CHAT else responses.input_items(fields)
    if not isinstance(items, list) or not items:
        raise InputError(f"{key} must be a list that is not empty.")
    spelt = items if path == CHAT else map(responses.as_message, items)
    messages = [parse_message(item, f"Message {i}", "user") for i, item in enumerate(spelt)]
    if len(kept := unrefused(messages, policy)) < len(messages):
        fields[key], messages = [items[i] for i in kept], [messages[i] for i in kept]
    if path == RESPONSES and isinstance(fields.get("instructions"), str):
        messages = [Message("system", fields["instructions"]), *messages]
    if policy.can_stop("prompt"):
        _keep_text_as_text(fields, path, messages, chat)
    return messages


def _keep_text_as_text(
    fields: dict[str, Any], path: str, messages: list[Message], chat: Chat
) -> None:
    """vLLM would turn a typed control token into a real one. Guard's own ids do not."""
    given = fields.get("chat_template_kwargs")
    options = {name: fields[name] for name in _TEMPLATE_FIELDS if fields.get(name)}
    if path == RESPONSES and isinstance(options.get("tools"), list):
        options["tools"] = list(map(responses.as_chat_tool, options["tools"]))
    options |= given if isinstance(given, dict) else {}
    if not chat.template.has_typed_control_token(messages, options):
        return
    if any(map(fields.get, _NEEDS_RENDERING)) or any(message.media for message in messages):
        raise InputError(f"A control token in a message rules out images and {_NEEDS_RENDERING}.")
    ids = chat.with_options(options).prompt(messages, "conversation").ids
    fields["kv_transfer_params"] = {"prompt_token_ids": ids}
