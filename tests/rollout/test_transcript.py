"""A session as messages, its record of calls, and the limit on a turn."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.agents import Trajectory
from rollout.agents.builtin import single_turn_agent, tool_agent
from rollout.tools import Tool
from rollout.tools.loading import ToolSpec
from tests.support.agents import byte_tokenizer, pieces, play

NOTICE = {"role": "user", "content": "Too long."}


class Echo(Tool):
    def call(self, text):
        return text


TOOLS = {name: ToolSpec({"type": "function", "function": {"name": name}}, Echo, None) for name in ("say", "shout")}


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


def call(name, text):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': {'text': text}})}</tool_call>"


def said(text):
    return {"role": "assistant", "content": text}


CALLS = st.tuples(st.sampled_from(list(TOOLS)), st.sampled_from(["", "ok", "é\n", "<|im_end|>"]))


@settings(max_examples=25)
@given(st.lists(st.lists(CALLS, min_size=1, max_size=2), max_size=3))
def test_the_messages_are_what_was_said_and_answered(tokenizer, turns):
    expected = []
    count = 0
    for calls in turns:
        asked = []
        answers = []
        for name, text in calls:
            number = f"call{count:05}"
            count += 1
            asked.append({"id": number, "type": "function", "function": {"name": name, "arguments": {"text": text}}})
            answers.append({"role": "tool", "name": name, "tool_call_id": number, "content": text})
        expected += [said("Wait.") | {"tool_calls": asked}, *answers]
    replies = ["Wait. " + "".join(call(*each) for each in calls) for calls in turns]
    session = play(tool_agent, *replies, "Done.", tools=TOOLS, tokenizer=tokenizer, max_parallel_calls=2)
    assert session.messages == session.final.messages == [*expected, said("Done.")]
    assert sorted(each.name for each in session.tool_calls) == sorted(name for calls in turns for name, _ in calls)


def test_calls_that_did_not_run_are_recorded_and_a_malformed_one_stays_text():
    broken = "<tool_call>{oops</tool_call>"
    session = play(tool_agent, broken, call("nobody", "x"), call("say", "x"), "Done.", tools=TOOLS)
    assert [(each.name, each.failed) for each in session.tool_calls] == [("", True), ("", True), ("say", False)]
    assert session.messages[0] == said(broken)
    assert [message["role"] for message in session.messages] == ["assistant", "tool"] * 3 + ["assistant"]


def test_an_agents_own_tokens_and_masked_replies_are_told_apart():
    async def agent(episode):
        trajectory = Trajectory(episode.tokenizer.encode("Q"))
        await episode.generate(trajectory)
        trajectory.append_response_tokens(episode.tokenizer.encode("a hint"), trainable=False)
        await episode.generate(trajectory)

    async def masking(episode):
        chat = episode.conversation()
        first = await chat.reply()
        await chat.reply(NOTICE)
        chat.trajectory.response_mask[: first.tokens] = [0] * first.tokens

    assert play(agent, "one", "two").messages == [said("one"), {"role": "user", "content": "a hint"}, said("two")]
    assert play(masking, "one", "two").messages == [said("one"), NOTICE, said("two")]


def test_a_dialogue_that_is_rendered_anew_for_each_turn_is_whole():
    async def agent(episode):
        first = await episode.conversation().reply()
        await episode.conversation([*episode.row.messages, said(first.text), NOTICE]).reply()

    session = play(agent, "one", "two")
    assert session.messages == [said("one"), NOTICE, said("two")]
    assert [each.messages for each in session.trajectories] == [[said("one")], [said("two")]]


def test_a_failed_session_has_the_messages_so_far():
    async def agent(episode):
        await episode.conversation().reply()
        raise KeyError

    assert play(agent, "one").messages == [said("one")]


RAMBLE = call("say", "never") + "x" * 500


def test_a_cut_turn_runs_no_call_and_the_session_goes_on():
    limits = {"max_turn_tokens": 90, "cut_turn_message": NOTICE["content"], "response_length": 450}
    session = play(tool_agent, RAMBLE, call("say", "hi"), "Done.", tools=TOOLS, **limits)
    assert (session.stop_reason, session.cut_turns, len(session.tool_calls)) == ("completed", 1, 1)
    between = "<|im_end|>\n<|im_start|>user\nToo long.<|im_end|>\n<|im_start|>assistant\n"
    assert pieces(session.final)[:2] == [RAMBLE[:90], between]
    assert session.messages[:2] == [said(RAMBLE[:90]), NOTICE]


@pytest.mark.parametrize(
    ("agent", "limits"),
    [(tool_agent, {"cut_turn_message": None}), (tool_agent, {"max_assistant_turns": 1}), (single_turn_agent, {})],
)
def test_a_cut_turn_that_nothing_may_follow_ends_the_session(agent, limits):
    session = play(agent, RAMBLE, tools=TOOLS, max_turn_tokens=90, **limits)
    assert (session.stop_reason, session.cut_turns, session.tool_calls) == ("finish_length", 1, [])
    assert pieces(session.final) == [RAMBLE[:90]]


@pytest.mark.parametrize(
    ("reply", "own", "tokens", "is_cut"),
    [(RAMBLE, 400, 9, True), (RAMBLE, 4, 4, False), ("12345678", None, 9, False)],
    ids=["higher", "lower", "ends at the limit"],
)
def test_an_agent_can_only_lower_the_limit(reply, own, tokens, is_cut):
    async def agent(episode):
        return (await episode.conversation().reply(max_tokens=own)).is_cut

    session = play(agent, reply, max_turn_tokens=9)
    assert (len(session.final.response_ids), session.score, session.cut_turns) == (tokens, is_cut, is_cut)
