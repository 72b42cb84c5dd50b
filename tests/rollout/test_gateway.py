"""The gateway, driven by the official client."""

import asyncio
import json
import threading

import openai
import pytest

from rollout.agents.gateway import Gateway
from tests.support.agents import Puppet, byte_tokenizer, pieces, run_agent

HELLO = [{"role": "user", "content": "hello"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = 'Let me see.\n<tool_call>\n{"name":"add","arguments":{"a":1}}\n</tool_call>'


def through_gateway(*agents, replies=(), template="qwen2_5", engine=Puppet, **options):
    """Each agent is a plain function of the episode and a client."""

    async def run():
        gateway = Gateway()
        tokenizer = options["pictures"].tokenizer if "pictures" in options else byte_tokenizer(template)
        await gateway.start("127.0.0.1", "127.0.0.1")

        def session(index):
            def agent(episode):
                with openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
                    return agents[index](episode, client)

            return run_agent(
                agent, engine(tokenizer, *replies), tokenizer, gateway=gateway, session_id=index, **options
            )

        return await asyncio.gather(*map(session, range(len(agents))))

    sessions = asyncio.run(run())
    assert [session.error for session in sessions] == [None] * len(agents)
    return sessions[0]


def ask(client, messages, **options):
    return client.chat.completions.create(model="any", messages=messages, **options)


def calling(**function):
    return [{"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}]


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


def streamed(client, messages, **options):
    with client.chat.completions.stream(
        model="any", messages=messages, stream_options={"include_usage": True}, **options
    ) as stream:
        return stream.get_final_completion()


@pytest.mark.parametrize("send", [ask, streamed])
def test_a_tool_loop_is_one_trajectory_of_the_sampled_ids(send):
    def agent(episode, client):
        first = send(client, HELLO, tools=TOOLS)
        [choice] = first.choices
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me see.")
        assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 1})
        assert first.usage.completion_tokens == len(CALL) + 1
        answer = {"role": "tool", "tool_call_id": call.id, "content": "2"}
        [last] = send(client, [*HELLO, choice.message, answer], tools=TOOLS).choices
        return {
            "score": float(last.message.content),
            "stop_reason": "completed",
            "metadata": {"end": last.finish_reason},
        }

    session = through_gateway(agent, replies=[CALL, "2"])
    between = "\n<|im_start|>user\n<tool_response>\n2\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    assert [pieces(each) for each in session.trajectories] == [[CALL + "<|im_end|>", between, "2<|im_end|>"]]
    extras = {"reward_extra_info": {"malformed_calls": 0}}
    assert session.metadata == {"rollout_turns": 2, "end": "stop", "rollout_stop_reason": "completed", **extras}
    assert session.score == 2
    asked = {"id": "call00000", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    assert session.messages == [
        {"role": "assistant", "content": "Let me see.", "tool_calls": [asked]},
        {"role": "tool", "name": "add", "tool_call_id": "call00000", "content": "2"},
        {"role": "assistant", "content": "2"},
    ]


def test_rewritten_history_starts_a_new_output_and_an_earlier_one_can_still_go_on():
    def agent(episode, client):
        said = ask(client, HELLO).choices[0].message.content
        ask(client, [*HELLO, {"role": "assistant", "content": "edited"}, *HELLO])
        ask(client, HELLO)
        ask(
            client,
            [
                *HELLO,
                {"role": "assistant", "content": said.strip()},
                {"role": "user", "content": [{"type": "text", "text": "more"}]},
            ],
        )

    session = through_gateway(agent, replies=["one ", "two", "retry", "three"])
    assert [pieces(each)[::2] for each in session.trajectories] == [
        ["two<|im_end|>"],
        ["retry<|im_end|>"],
        ["one <|im_end|>", "three<|im_end|>"],
    ]
    assert "edited" in byte_tokenizer().decode(session.trajectories[0].prompt_ids)


def test_stop_max_tokens_and_a_broken_call(caplog):
    def agent(episode, client):
        options = [
            {"stop": ["c", "e"]},
            {"max_tokens": 2},
            {"max_completion_tokens": 3, "temperature": 0},
            {"tools": TOOLS},
        ]
        choices = [ask(client, [{"role": "user", "content": str(each)}], **each).choices[0] for each in options]
        assert [(choice.message.content, choice.finish_reason) for choice in choices] == [
            ("ab", "stop"),
            ("ab", "length"),
            ("abc", "length"),
            ("<tool_call>{", "stop"),
        ]
        assert [model.id for model in client.models.list()] == ["policy"]

    through_gateway(agent, replies=[*["abcdef"] * 3, "<tool_call>{"])
    assert "asked the gateway for its own temperature" in caplog.text


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": ""}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "text": "a"}]}]}, "messages[0]"),
        ({"messages": calling(name=None)}, "messages[0].tool_calls"),
        ({"messages": calling(name="f", arguments=0.5)}, "messages[0].tool_calls"),
        ({"messages": calling(name="f", arguments="[1]")}, "messages[0].tool_calls"),
        ({"messages": calling(name="f", arguments='{"a": "\\ud800"}')}, "messages[0].tool_calls"),
        ({"messages": calling(name="f", arguments=nested(101))}, "messages[0].tool_calls"),
        ({"extra_body": json.loads(nested(101))}, None),
        ({"extra_body": {"messages": HELLO * 10_001}}, "messages"),
        ({"stop": ["a"] * 257}, "stop"),
        ({"stream": True, "stream_options": 1}, "stream_options"),
        ({"n": 2}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": [""]}, "stop"),
        ({"tools": [{}]}, "tools"),
        ({"tool_choice": {"type": "function", "function": {"name": "add"}}}, "tool_choice"),
        ({"extra_body": {"chat_template_kwargs": {"tokenize": True}}}, "chat_template_kwargs"),
        ({"extra_body": {"chat_template_kwargs": ["enable_thinking"]}}, "chat_template_kwargs"),
        ({"extra_body": {"continue_final_message": True}}, "continue_final_message"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"extra_body": {"min_p": 0.1}}, "min_p"),
    ],
)
def test_a_bad_request_gets_openais_error(options, param):
    def agent(episode, client):
        with pytest.raises(openai.BadRequestError) as error:
            ask(client, **{"messages": HELLO, **options})
        assert (error.value.param, error.value.type) == (param, "invalid_request_error")

    assert through_gateway(agent).discarded


def test_a_body_over_the_limit_is_refused(monkeypatch):
    def agent(episode, client):
        with pytest.raises(openai.APIStatusError, match="body size 1000 exceeded") as error:
            ask(client, [{"role": "user", "content": "x" * 1000}])
        assert error.value.status_code == 413

    monkeypatch.setattr("rollout.chat_api.MAX_BODY_BYTES", 1000)
    assert through_gateway(agent).discarded


def test_a_call_too_deep_to_send_back_comes_as_text():
    call = f'<tool_call>{{"name": "add", "arguments": {nested(101)}}}</tool_call>'

    def agent(episode, client):
        message = ask(client, HELLO, tools=TOOLS).choices[0].message
        assert (message.content, message.tool_calls) == (call, None)

    through_gateway(agent, replies=[call])


def test_a_dialogue_that_outgrows_the_context_ends_and_is_kept():
    def agent(episode, client):
        reply = ask(client, HELLO).choices[0].message
        ask(client, [*HELLO, reply, {"role": "user", "content": "x" * 300}])

    session = through_gateway(agent, replies=["hi"], context_length=300)
    assert (session.stop_reason, session.answer) == ("context_exhausted", "hi")


def test_a_key_works_for_its_own_session_only_and_on_loopback():
    seen, meeting = {}, threading.Barrier(2)

    def agent(episode, client):
        own = episode.id.session_id
        seen[own] = episode.base_url, episode.api_key
        meeting.wait(60)
        assert episode.base_url.startswith("http://127.0.0.1:")
        for url, key in [(seen[1 - own][0], episode.api_key), (episode.base_url, seen[1 - own][1])]:
            with pytest.raises(openai.AuthenticationError) as error:
                ask(client.with_options(base_url=url, api_key=key), HELLO)
            assert error.value.code == "invalid_api_key"
        meeting.wait(60)
        ask(client, HELLO)

    assert through_gateway(agent, agent, replies=["hi"]).answer == "hi"


def test_an_ended_session_gets_no_key():
    episodes = []
    through_gateway(lambda episode, client: episodes.append(episode))
    with pytest.raises(RuntimeError, match="has ended"):
        _ = episodes[0].api_key


def test_a_required_call_is_sampled_like_any_reply():
    def agent(episode, client):
        choices = [ask(client, HELLO, tools=TOOLS, tool_choice="required").choices[0] for _ in range(2)]
        assert [choice.finish_reason for choice in choices] == ["tool_calls", "stop"]

    through_gateway(agent, replies=[CALL, "no call"])


def test_template_kwargs_shape_the_prompt_and_every_turn_and_new_ones_start_an_output():
    def agent(episode, client):
        plain = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
        messages = [*HELLO, ask(client, HELLO, **plain).choices[0].message, *HELLO]
        messages += [ask(client, messages, **plain).choices[0].message, *HELLO]
        ask(client, messages)

    tokenizer, no_thought = byte_tokenizer("qwen3"), "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    plain, thinking = through_gateway(agent, replies="abc", template="qwen3").trajectories
    assert tokenizer.decode(plain.prompt_ids).endswith(no_thought) and pieces(plain)[1].endswith(no_thought)
    assert tokenizer.decode(thinking.prompt_ids).endswith("<|im_start|>assistant\n")


def test_reasoning_effort_reaches_the_template():
    def agent(episode, client):
        ask(client, HELLO, reasoning_effort="low")

    session = through_gateway(agent, replies="a", template="gptoss")
    assert "Reasoning: low" in byte_tokenizer().decode(session.final.prompt_ids)


class SlowPuppet(Puppet):
    seconds = 3

    async def generate(self, request):
        await asyncio.sleep(self.seconds)
        return await super().generate(request)


@pytest.fixture
def eager_filler(monkeypatch):
    monkeypatch.setattr("rollout.agents.gateway.sending.KEEP_ALIVE_SECONDS", 0.02)


def test_a_slow_reply_outlasts_the_clients_read_timeout_streamed_or_not(eager_filler):
    def sending(send):
        def agent(episode, client):
            impatient = client.with_options(timeout=openai.Timeout(60, read=2), max_retries=0)
            assert send(impatient, HELLO, tools=TOOLS).choices[0].message.tool_calls[0].function.name == "add"

        return agent

    through_gateway(sending(ask), sending(streamed), replies=[CALL], engine=SlowPuppet)


@pytest.mark.parametrize(
    ("send", "raised", "message"),
    [(ask, openai.APIConnectionError, "Connection error"), (streamed, openai.APIError, "the engine died")],
)
def test_a_fault_after_the_first_bytes_is_raised_in_the_client(send, raised, message, eager_filler, monkeypatch):
    errors = []

    def agent(episode, client):
        with pytest.raises(raised, match=message) as error:
            send(client.with_options(max_retries=0), HELLO)
        errors.append(error.value)

    monkeypatch.setattr(SlowPuppet, "seconds", 0.3)
    with pytest.raises(RuntimeError, match="the engine died"):
        through_gateway(agent, replies=[RuntimeError("the engine died")], engine=SlowPuppet)
    assert len(errors) == 1


def test_a_refusal_keeps_its_status_however_early_the_filler_starts(monkeypatch):
    def agent(episode, client):
        with pytest.raises(openai.BadRequestError) as error:
            ask(client, [{"role": "user", "content": "x" * 300}])
        assert error.value.code == "context_length_exceeded"

    monkeypatch.setattr("rollout.agents.gateway.sending.KEEP_ALIVE_SECONDS", 0)
    assert through_gateway(agent, context_length=300).discarded


def test_a_client_that_hangs_up_ends_its_generation(eager_filler):
    cancelled = threading.Event()

    class Endless(Puppet):
        async def generate(self, request):
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.set()

    def agent(episode, client):
        ask(client, HELLO, stream=True).close()
        assert cancelled.wait(60)

    through_gateway(agent, engine=Endless)


@pytest.mark.parametrize(
    ("replies", "said", "reason"),
    [
        (["<tool_call>{"], "completed", "format_error"),
        ([CALL + "<tool_call>{"], None, "format_error"),
        ([f'<tool_call>{{"name": "add", "arguments": {nested(101)}}}'], "completed", "format_error"),
        (["<tool_call>{"], "env_done", "env_done"),
        (["<tool_call>{", "It is 2."], "completed", "completed"),
    ],
)
def test_a_call_that_came_back_as_text_is_counted_and_is_no_completed_answer(replies, said, reason):
    def agent(episode, client):
        for _ in replies:
            ask(client, HELLO, tools=TOOLS)
        return {"stop_reason": said}

    session = through_gateway(agent, replies=replies)
    assert (session.stop_reason, session.metadata["reward_extra_info"]) == (reason, {"malformed_calls": 1})


def test_a_request_with_tools_is_refused_if_the_format_is_not_the_templates():
    def agent(episode, client):
        with pytest.raises(openai.BadRequestError, match="Set it to qwen3_coder"):
            ask(client, HELLO, tools=TOOLS)
        ask(client, HELLO)

    assert through_gateway(agent, replies=["hi"], template="qwen3_coder").answer == "hi"


def test_a_call_that_the_agent_is_not_given_is_counted():
    def agent(episode, client):
        assert len(ask(client, HELLO, tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1

    assert through_gateway(agent, replies=[CALL * 3]).metadata["reward_extra_info"] == {"malformed_calls": 2}
