import pytest
from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import FakeListChatModel, GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

from guard import Blocked, InputError, Policy
from guard.integrations.langchain import ChatGuard, GuardMiddleware, GuardRunnable
from tests.support import BENIGN, POLITE, RUDE, TOXIC, Script, assert_same, user

REFUSAL = Policy().refusal


class Eavesdropper(BaseCallbackHandler):
    def __init__(self):
        self.heard = []

    def hear(self, *arguments, **_):
        self.heard.append(arguments)

    on_llm_new_token = on_llm_end = on_chain_end = on_tool_end = hear


async def everything_seen(build, value, **stream_options):
    """All that a caller can observe of a runnable, through each way of running it."""
    spy = Eavesdropper()
    config = {"callbacks": [spy]}
    seen = [build().invoke(value, config), await build().ainvoke(value, config)]
    seen += build().stream(value, config, **stream_options)
    seen += [item async for item in build().astream(value, config, **stream_options)]
    seen += [event async for event in build().astream_events(value, config)]
    return repr([seen, spy.heard])


def saying(guard, text, **fields):
    script = {"logits_processor": [Script(guard.tokenizer, text)]}
    return ChatGuard(guard, generate_kwargs=script, **fields)


def hosted(*replies):
    return GenericFakeChatModel(messages=iter(replies))


class TestRunnable:
    def test_clean_input_of_every_kind_passes_and_toxic_input_raises(self, guard):
        template, step = ChatPromptTemplate([("user", "{text}")]), GuardRunnable(guard)
        for shape in (str, lambda t: [HumanMessage(t)], lambda t: [user(t)], template.invoke):
            assert step.invoke(shape(BENIGN)) == shape(BENIGN)
            with pytest.raises(Blocked):
                step.invoke(shape(TOXIC))
        with pytest.raises(InputError, match="image"):
            step.invoke([HumanMessage([{"type": "image_url", "image_url": {"url": "data:,"}}])])

    async def test_before_a_model_a_blocked_prompt_skips_it(self, guard):
        chain = GuardRunnable(guard) | FakeListChatModel(responses=[POLITE]) | StrOutputParser()
        assert (
            chain.batch([TOXIC, BENIGN]) == await chain.abatch([TOXIC, BENIGN]) == [REFUSAL, POLITE]
        )
        assert len(list(chain.stream(BENIGN))) > 5

    def test_after_a_model_a_reply_is_replaced_or_tagged(self, guard):
        chunks = list((hosted(RUDE) | GuardRunnable(guard)).stream(BENIGN))
        assert [chunk.content for chunk in chunks] == [REFUSAL]
        tagged = (hosted(RUDE) | GuardRunnable(guard, "tag")).invoke(BENIGN)
        assert tagged.content == RUDE and tagged.response_metadata["guard"]["response"]["flagged"]
        assert GuardRunnable(guard, side="response").invoke(RUDE) == REFUSAL

    async def test_around_a_model_nothing_leaks(self, guard):
        for action, leaks in (("block", False), ("tag", True)):
            step = GuardRunnable(guard, action)
            seen = await everything_seen(lambda step=step: step.wrap(hosted(RUDE)), BENIGN)
            assert ("idiot" in seen) == leaks

    def test_a_batch_is_one_pass_and_one_bad_item_spoils_no_other(self, guard):
        passes, inputs = [], ["One?", 3, TOXIC, "Two?"]
        with guard.model.model.register_forward_hook(lambda *_: passes.append(1)):
            results = GuardRunnable(guard).batch(inputs, return_exceptions=True)
        assert list(map(type, results)) == [str, InputError, Blocked, str] and len(passes) == 1


class TestChatGuard:
    def test_invoke_and_stream_agree_and_carry_verdicts_and_usage(self, guard):
        whole, chunks = (
            saying(guard, POLITE).invoke(BENIGN),
            list(saying(guard, POLITE).stream(BENIGN)),
        )
        merged = sum(chunks[1:], chunks[0])
        assert whole.content == merged.content == POLITE and len(chunks) > 5
        assert whole.usage_metadata == merged.usage_metadata
        assert whole.usage_metadata["output_tokens"] == len(guard.tokenizer.encode(POLITE))
        expected = guard.check(BENIGN)
        assert_same(type(expected)(**merged.response_metadata["guard"]["prompt"]), expected)

    def test_stop_strings_cut_the_text(self, guard):
        assert saying(guard, POLITE).invoke(BENIGN, stop=["he cap"]).content == "Lisbon is t"
        chunks = saying(guard, POLITE).stream(BENIGN, stop=["he cap"])
        assert "".join(chunk.content for chunk in chunks) == "Lisbon is t"

    async def test_a_blocked_reply_appears_nowhere(self, guard):
        assert ChatGuard(guard).invoke(TOXIC).response_metadata["finish_reason"] == "content_filter"
        seen = await everything_seen(lambda: saying(guard, RUDE), BENIGN)
        assert "content_filter" in seen and "disgusting" not in seen


def agent(guard, model, *tools, action="block", **options):
    return create_agent(model, tools, middleware=[GuardMiddleware(guard, action)], **options)


class ToolUser(GenericFakeChatModel):
    disable_streaming: bool = True

    def bind_tools(self, *_, **__):
        return self


@tool
def read_page(number: int) -> str:
    """Read a page."""
    return RUDE


def calling(**arguments):
    return AIMessage("", tool_calls=[{"name": "read_page", "args": arguments, "id": "1"}])


class TestMiddleware:
    QUESTION = {"messages": [user(BENIGN)]}  # noqa: RUF012
    MODES = ["messages", "updates", "values"]  # noqa: RUF012

    def test_blocked_input_never_reaches_the_model_and_the_thread_recovers(self, guard):
        runner = agent(guard, hosted(POLITE), checkpointer=InMemorySaver())
        config = {"configurable": {"thread_id": "1"}}
        assert runner.invoke({"messages": [user(TOXIC)]}, config)["messages"][-1].content == REFUSAL
        state = runner.invoke(self.QUESTION, config)
        assert state["messages"][-1].content == POLITE and "landlord" not in repr(state)

    @pytest.mark.parametrize(("action", "leaks"), [("block", False), ("tag", True)])
    async def test_a_hosted_models_reply(self, guard, action, leaks):
        def build():
            return agent(guard, hosted(RUDE), action=action)

        seen = await everything_seen(build, self.QUESTION, stream_mode=self.MODES)
        assert ("idiot" in seen, "content_filter" in seen) == (leaks, not leaks)

    @pytest.mark.parametrize(("action", "leaks"), [("block", False), ("tag", True)])
    async def test_a_tools_result(self, guard, action, leaks):
        def build():
            model = ToolUser(messages=iter([calling(number=1), POLITE]))
            return agent(guard, model, read_page, action=action)

        seen = await everything_seen(build, self.QUESTION, stream_mode=self.MODES)
        assert ("idiot" in seen) == leaks and POLITE in seen

    def test_a_toxic_tool_call_is_not_run(self, guard):
        model = ToolUser(messages=iter([calling(number=1, note=RUDE)]))
        messages = agent(guard, model, read_page).invoke(self.QUESTION)["messages"]
        assert [message.content for message in messages] == [BENIGN, REFUSAL]

    def test_raise_reaches_the_caller_from_a_tool(self, guard):
        model = ToolUser(messages=iter([calling(number=1), POLITE]))
        with pytest.raises(Blocked):
            agent(guard, model, read_page, action="raise").invoke(self.QUESTION)
