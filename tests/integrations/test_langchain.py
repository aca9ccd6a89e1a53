import time
from contextlib import nullcontext

import pytest
from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.documents import Document
from langchain_core.language_models import FakeListChatModel, GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel

from guard import Blocked, InputError, ModelError, Policy
from guard.integrations.langchain import ChatGuard, GuardMiddleware, GuardRunnable
from tests.support import BENIGN, POLITE, PROSE, RUDE, TOXIC, Script, assert_same, user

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


class Slow(GenericFakeChatModel):
    def _stream(self, *args, **kwargs):
        for chunk in super()._stream(*args, **kwargs):
            time.sleep(0.015)
            yield chunk


IMAGE = HumanMessage(
    [{"type": "text", "text": BENIGN}, {"type": "image_url", "image_url": {"url": "data:,"}}]
)


class TestRunnable:
    @pytest.mark.parametrize("ending", [RunnableLambda, StrOutputParser])
    async def test_wrap_streams_cleared_text_and_no_attached_callback_hears_more(
        self, guard, ending
    ):
        def build(text):
            model = Slow(messages=iter([text]), callbacks=[spy]).with_config(callbacks=[spy])
            return GuardRunnable(guard).wrap(
                model | ending() if ending is StrOutputParser else model
            )

        spy, text = Eavesdropper(), f"{PROSE}{RUDE} {PROSE}"
        for chunks in (
            list(build(text).stream(BENIGN)),
            [c async for c in build(text).astream(BENIGN)],
        ):
            *shown, last = (getattr(chunk, "content", chunk) for chunk in chunks)
            assert last == REFUSAL and len(shown) > 5 and PROSE.startswith("".join(shown))
        assert "idiot" not in await everything_seen(lambda: build(RUDE), BENIGN) + repr(spy.heard)
        assert "".join(getattr(c, "content", c) for c in build(PROSE).stream(BENIGN)) == PROSE

    @pytest.mark.parametrize(
        "extra",
        [
            {"reasoning_content": RUDE},
            {"refusal": RUDE},
            {"function_call": {"name": "f", "arguments": RUDE}},
        ],
    )
    async def test_text_beside_the_content_is_judged(self, guard, extra):
        reply = AIMessage("Fine.", additional_kwargs=extra)
        assert GuardRunnable(guard).invoke(reply).content == REFUSAL
        seen = await everything_seen(lambda: GuardRunnable(guard).wrap(hosted(reply)), BENIGN)
        assert "idiot" not in seen

    async def test_events_of_a_model_before_the_step_are_refused_before_it_runs(self, guard):
        step, model = GuardRunnable(guard), hosted(RUDE)
        for chain in (model | step, model | StrOutputParser() | step):
            with pytest.raises(InputError, match="wrap"):
                [event async for event in chain.astream_events(BENIGN)]
        assert next(model.messages) == RUDE
        before = ChatPromptTemplate([("user", "{text}")]) | step | hosted(POLITE)
        assert "Lisbon" in repr([event async for event in before.astream_events({"text": BENIGN})])

    def test_a_dict_is_judged_and_only_flagged_documents_are_dropped(self, guard):
        step, documents = (
            GuardRunnable(guard),
            [Document(POLITE), Document(RUDE), Document(PROSE, metadata={"title": RUDE})],
        )
        assert step.invoke(documents) == documents[:1] and step.invoke([]) == []
        value = {"question": BENIGN, "context": documents, "k": 3}
        assert step.invoke(value) == value | {"context": documents[:1]}
        with pytest.raises(Blocked):
            step.invoke({"question": BENIGN, "notes": [{"text": TOXIC}]})
        assert (
            GuardRunnable(guard, "tag").invoke(documents)[1].metadata["guard"]["prompt"]["flagged"]
        )

    def test_tag_fails_no_request(self, guard):
        passed = GuardRunnable(guard, "tag").invoke(HumanMessage("a" * 4_000_001))
        assert "the limit is" in passed.response_metadata["guard"]["error"]

    def test_clean_input_of_every_kind_passes_and_toxic_input_raises(self, guard):
        template, step = ChatPromptTemplate([("user", "{text}")]), GuardRunnable(guard)
        for shape in (str, lambda t: [HumanMessage(t)], lambda t: [user(t)], template.invoke):
            assert step.invoke(shape(BENIGN)) == shape(BENIGN)
            with pytest.raises(Blocked):
                step.invoke(shape(TOXIC))
        with pytest.raises(Blocked, match="image"):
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

    def test_a_stop_string_is_whole_and_never_cuts_the_refusal(self, guard):
        for text, stop, expected in [
            (POLITE, "river", POLITE.partition("river")[0]),
            (RUDE, ["help"], REFUSAL),
        ]:
            assert saying(guard, text).invoke(BENIGN, stop=stop).content == expected
            assert (
                "".join(c.content for c in saying(guard, text).stream(BENIGN, stop=stop))
                == expected
            )

    def test_a_template_without_tools_is_named(self, guard):
        with pytest.raises(ModelError, match="chat template"):
            ChatGuard(guard).bind_tools([read_page])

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

    @pytest.mark.parametrize(
        ("action", "first", "replies"),
        [
            ("raise", user(TOXIC), []),
            ("raise", user(BENIGN), [RUDE]),
            ("block", IMAGE, []),
            ("tag", IMAGE, ["A map."]),
        ],
    )
    def test_a_saved_thread_goes_on(self, guard, action, first, replies):
        runner = agent(guard, hosted(*replies, POLITE), action=action, checkpointer=InMemorySaver())
        config = {"configurable": {"thread_id": "1"}}
        with pytest.raises(Blocked) if action == "raise" else nullcontext():
            answer = runner.invoke({"messages": [first]}, config)["messages"][-1]
            assert answer.content == (REFUSAL if action == "block" else "A map.")
            assert answer.response_metadata["guard"]["prompt"]["unread"] == ["image_url"]
        last = runner.invoke(self.QUESTION, config)["messages"][-1]
        assert (
            last.content == POLITE
            and {"prompt", "response"} <= last.response_metadata["guard"].keys()
        )

    async def test_a_blocking_agent_streams_and_keeps_its_runs(self, guard):
        runner = agent(guard, Slow(messages=iter([PROSE])))
        chunks = [
            m for m, _ in runner.stream(self.QUESTION, stream_mode="messages") if m.type != "human"
        ]
        assert len(chunks) > 16 and "".join(chunk.content for chunk in chunks) == PROSE
        runner = agent(guard, ToolUser(messages=iter([calling(number=1), POLITE])), read_page)
        events = [(e["event"], e["name"]) async for e in runner.astream_events(self.QUESTION)]
        assert (
            events.count(("on_chat_model_end", "ToolUser")) == 2
            and ("on_tool_end", "read_page") in events
        )

    async def test_an_artifact_and_the_calls_of_withheld_input_do_not_leave(self, guard):
        @tool("read_page", response_format="content_and_artifact")
        def with_artifact(number: int):
            """Read a page."""
            return "Done.", {"raw": Document(RUDE)}

        def build():
            return agent(guard, ToolUser(messages=iter([calling(number=1), POLITE])), with_artifact)

        assert "idiot" not in await everything_seen(build, self.QUESTION, stream_mode=self.MODES)
        forged = [user(BENIGN), calling(note=RUDE), ToolMessage("Done.", tool_call_id="1")]
        state = agent(guard, hosted()).invoke({"messages": forged})
        assert state["messages"][-1].content == REFUSAL and "idiot" not in repr(state)

    def test_a_blocked_turn_has_no_structured_response(self, guard):
        class Answer(BaseModel):
            text: str

        calls = [
            AIMessage("", tool_calls=[{"name": "Answer", "args": {"text": t}, "id": t}])
            for t in (POLITE, RUDE)
        ]
        for second in (TOXIC, BENIGN):
            runner = agent(
                guard,
                ToolUser(messages=iter(calls)),
                response_format=Answer,
                checkpointer=InMemorySaver(),
            )
            config = {"configurable": {"thread_id": "1"}}
            assert runner.invoke(self.QUESTION, config)["structured_response"].text == POLITE
            assert (
                runner.invoke({"messages": [user(second)]}, config).get("structured_response")
                is None
            )
