"""The Responses and Messages APIs, driven by the official clients and held against the chat API."""

import base64
import contextlib
import copy

import anthropic
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.agents.gateway.apis import chat, messages, responses
from rollout.chat_api import ApiError
from rollout.prompts import PromptFormat, PromptRenderer
from tests.rollout.test_gateway import CALL, HELLO, SlowPuppet, through_gateway
from tests.support.agents import byte_tokenizer, pieces
from tests.support.apis import (
    PARAMETERS,
    ChainedResponses,
    Chat,
    Messages,
    Responses,
    ThreadedMessages,
    anthropic_client,
)
from tests.support.vision import encoded, noise, picture_tokens

slow = pytest.mark.slow
ENDINGS = {
    Chat: ["tool_calls", "stop", "length"],
    Responses: ["completed", "completed", "max_output_tokens"],
    ChainedResponses: ["completed", "completed", "max_output_tokens"],
    Messages: ["tool_use", "end_turn", "max_tokens"],
    ThreadedMessages: ["tool_use", "end_turn", "max_tokens"],
}
WAYS = [(api, streams) for api in ENDINGS for streams in (False, True)]


def prompt_of(session):
    return byte_tokenizer().decode(session.final.prompt_ids)


@pytest.mark.parametrize(
    ("template", "opening"), [("qwen3", "<think>\n"), pytest.param("qwen3_thinking_2507", "", marks=slow)]
)
def test_one_dialogue_with_tools_has_the_same_tokens_through_every_api_streamed_or_not(template, opening):
    thought = f"{opening}Hm.\n</think>\n\n"
    second_call = '\n<tool_call>\n{"name":"add","arguments":{"a":"é"}}\n</tool_call>'
    replies = [thought + CALL + second_call, f"{thought}It is 2 €.", "cut off"]
    seen = []
    for api, streams in WAYS:

        def agent(episode, _, api=api, streams=streams):
            dialogue = api(episode, streams)
            first = dialogue.ask()
            assert [call[1:] for call in first.calls] == [("add", {"a": 1}), ("add", {"a": "é"})]
            dialogue.answer([(call[0], result) for call, result in zip(first.calls, "23", strict=True)])
            second = dialogue.ask()
            dialogue.say("Mind the time.", "system")
            dialogue.say("more")
            turns = [first, second, dialogue.ask(3)]
            own_thought, in_text = ("", thought) if api is Chat else ("Hm.", "")
            expected = [(own_thought, f"{in_text}Let me see."), (own_thought, f"{in_text}It is 2 €.")]
            assert [(turn.thought, turn.text) for turn in turns[:2]] == expected
            assert [turn.ending for turn in turns] == ENDINGS[api]
            return {"metadata": {"usage": [turn.usage for turn in turns]}}

        session = through_gateway(agent, replies=replies, template=template)
        [trajectory] = session.trajectories
        assert sum(session.metadata["usage"][-1]) == len(trajectory.ids)
        seen.append((trajectory.ids, list(trajectory.loss_mask), session.metadata, session.messages))
    assert pieces(trajectory)[::2] == [f"{replies[0]}<|im_end|>", f"{replies[1]}<|im_end|>", "cut"]
    assert seen == seen[:1] * len(WAYS)


def test_count_tokens_gives_what_the_model_then_reads_and_records_nothing():
    def agent(episode, _):
        dialogue = Messages(episode, streams=False)
        for _ in range(2):
            count = dialogue.client.messages.count_tokens(**dialogue.request()).input_tokens
            assert count == dialogue.ask().usage[0]
            dialogue.say("more")
        dialogue.client.messages.count_tokens(model="m", messages=HELLO)

    # The reply is spelt in other tokens than its text would get.
    assert len(through_gateway(agent, replies=["ok ok", "b"]).trajectories) == 1


@slow
@pytest.mark.parametrize(("api", "streams"), WAYS)
def test_an_empty_reply_is_a_turn_too(api, streams):
    def agent(episode, _):
        dialogue = api(episode, streams)
        assert dialogue.ask().text == ""
        dialogue.say("more")
        dialogue.ask()

    assert len(through_gateway(agent, replies=["", "b"]).trajectories) == 1


@slow
@pytest.mark.parametrize("api", [Chat, Responses, Messages])
@pytest.mark.parametrize(("template", "role"), [("qwen2_5", "system"), ("qwen3_5_nothink", "user")])
def test_a_later_system_message_joins_the_users_turn_only_where_the_template_has_no_place_for_it(api, template, role):
    def agent(episode, _):
        dialogue = api(episode, streams=False)
        dialogue.history.insert(0, {"role": "system", "content": "Be kind."})
        dialogue.ask(tools=[])
        dialogue.say("Mind the time.", "system")
        dialogue.say("more")
        dialogue.ask(tools=[])

    session = through_gateway(agent, replies="ab", template=template)
    [trajectory] = session.trajectories
    assert "Be kind." in prompt_of(session) and f"<|im_start|>{role}\nMind the time." in pieces(trajectory)[1]
    assert pieces(trajectory)[1].count("<|im_start|>user") == 1


@slow
def test_a_history_that_is_rendered_anew_has_the_same_tokens_through_every_api():
    call = {"name": "add", "arguments": '{"a": 1}'}
    histories = {
        Chat: [
            {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "tool_calls": [{"function": call}]},
            {"role": "tool", "content": "Error: no"},
        ],
        Responses: [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "So."}]},
            {"type": "function_call", "call_id": "1", **call},
            {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "Error: no"}]},
        ],
        Messages: [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": ""}]},
            {"role": "assistant", "content": "So."},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "add", "input": {"a": 1}}]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": "no", "is_error": True}],
            },
        ],
    }

    def agent(episode, _):
        for api, history in histories.items():
            dialogue = api(episode, streams=False)
            dialogue.history += history
            dialogue.ask()

    session = through_gateway(agent, replies="abc", template="qwen3")
    assert [each.prompt_ids for each in session.trajectories] == [session.final.prompt_ids] * 3
    assert "<think>\nHm.\n</think>\n\nSo.\n<tool_call>" in prompt_of(session)


@slow
def test_the_thought_that_is_sent_back_picks_between_two_replies_with_one_text():
    def agent(episode, _):
        Messages(episode, streams=False).ask()
        dialogue = Messages(episode, streams=False)
        dialogue.ask()
        dialogue.say("more")
        dialogue.ask()

    session = through_gateway(agent, replies=["<think>a</think>same", "<think>b</think>same", "end"])
    assert pieces(session.final)[::2] == ["<think>b</think>same<|im_end|>", "end<|im_end|>"]


@slow
@pytest.mark.parametrize("streams", [False, True])
def test_a_custom_tool_takes_free_text(streams, caplog):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    tools = [{"type": "custom", "name": "apply_patch", "description": "Edits.", "format": grammar}]

    def agent(episode, _):
        dialogue = Responses(episode, streams)
        dialogue.ask(tools=tools)
        call = dialogue.history[-1]
        assert (call.type, call.name, call.input) == ("custom_tool_call", "apply_patch", "*** a\nb")
        dialogue.history.append({"type": "custom_tool_call_output", "call_id": call.call_id, "output": "done"})
        assert dialogue.ask(tools=tools).text == replies[1]

    arguments = ['{"input": "*** a\\nb"}', '{"patch": "a"}']
    replies = [f'<tool_call>{{"name": "apply_patch", "arguments": {each}}}</tool_call>' for each in arguments]
    session = through_gateway(agent, replies=replies)
    assert len(session.trajectories) == 1 and session.metadata["reward_extra_info"] == {"malformed_calls": 1}
    assert "start: PATCH" in prompt_of(session) and caplog.text.count("custom tool's grammar") == 1


@slow
def test_an_image_has_the_same_tokens_through_every_api():
    data = base64.b64encode(encoded(noise(1))).decode()
    url = f"data:image/png;base64,{data}"
    parts = {
        Chat: {"type": "image_url", "image_url": {"url": url}},
        Responses: {"type": "input_image", "image_url": url, "detail": "auto"},
        Messages: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
    }

    def agent(episode, _):
        for api, part in parts.items():
            dialogue = api(episode, streams=False)
            dialogue.say([part])
            dialogue.ask(tools=[])

    outputs = through_gateway(agent, replies="abc", pictures=picture_tokens()).trajectories
    assert len(outputs[0].media) == 1
    assert [(each.prompt_ids, each.images) for each in outputs] == [(outputs[0].prompt_ids, outputs[0].images)] * 3


@slow
def test_options_of_thinking_and_of_calls_act():
    def agent(episode, _):
        def ask(**options):
            return Messages(episode, streams=False).ask(**options)

        assert len(ask(tool_choice={"type": "auto", "disable_parallel_tool_use": True}).calls) == 1
        assert ask(tool_choice={"type": "none"}).text == CALL
        assert len(Responses(episode, streams=False).ask(parallel_tool_calls=False).calls) == 1
        ask(thinking={"type": "disabled"})

    session = through_gateway(agent, replies=[CALL * 2, CALL, CALL * 2, "a"], template="qwen3")
    assert prompt_of(session).endswith("<think>\n\n</think>\n\n")

    def with_effort(episode, _):
        Responses(episode, streams=False).ask(tools=[], reasoning={"effort": "low"})
        Messages(episode, streams=False).ask(tools=[], output_config={"effort": "low"})

    outputs = through_gateway(with_effort, replies="ab", template="gptoss").trajectories
    assert ["Reasoning: low" in byte_tokenizer().decode(each.prompt_ids) for each in outputs] == [True, True]


def user(*blocks):
    return [{"role": "user", "content": list(blocks)}]


REFUSED_RESPONSES = {
    "previous_response_id": {"previous_response_id": "resp_1"},
    "conversation": {"conversation": "conv_1"},
    "background": {"background": True},
    "truncation": {"truncation": "auto"},
    "include": {"include": ["message.output_text.logprobs"]},
    "text.format": {"text": {"format": {"type": "json_object"}}},
    "tool_choice": {"tool_choice": {"type": "function", "name": "add"}},
    "tools[0].type": {"tools": [{"type": "web_search"}]},
    "max_output_tokens": {"max_output_tokens": 0},
    "input[0].type": {"input": [{"type": "item_reference", "id": "1"}]},
    "input[0].content[0].type": {"input": user({"type": "input_file", "file_id": "1"})},
    "input[0].encrypted_content": {"input": [{"type": "reasoning", "summary": [], "encrypted_content": "x"}]},
    "input": {"input": []},
}
REFUSED_MESSAGES = {
    "container": {"container": "1"},
    "output_config.format": {"output_config": {"format": {"type": "json_schema", "schema": {}}}},
    "tool_choice.type": {"tool_choice": {"type": "tool", "name": "add"}},
    "tools[0] has the type 'bash_20250124'": {"tools": [{"type": "bash_20250124", "name": "bash"}]},
    "stop_sequences": {"stop_sequences": [""]},
    "prefilled": {"messages": [*HELLO, {"role": "assistant", "content": "So"}]},
    "'document'": {"messages": user({"type": "document", "source": {}})},
    "content[0].source has the type 'url'": {"messages": user({"type": "image", "source": {"type": "url"}})},
}


def test_what_cannot_be_honoured_is_refused_by_name_in_the_apis_own_shape():
    def agent(episode, client):
        for param, options in REFUSED_RESPONSES.items():
            with pytest.raises(openai.BadRequestError) as error:
                client.responses.create(**{"model": "m", "input": "hi", **options})
            assert (error.value.param, error.value.type) == (param, "invalid_request_error")
        theirs = anthropic_client(episode)
        for words, options in REFUSED_MESSAGES.items():
            with pytest.raises(anthropic.BadRequestError) as error:
                theirs.messages.create(**{"model": "m", "max_tokens": 5, "messages": HELLO, **options})
            body = error.value.body
            assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
            assert words in body["error"]["message"]

    assert through_gateway(agent).discarded


@slow
def test_keys_and_unknown_routes_of_the_messages_api():
    def agent(episode, _):
        def ask(**key):
            client = anthropic.Anthropic(base_url=episode.anthropic_base_url, **key)
            return client.beta.messages.create(model="m", max_tokens=5, messages=HELLO)

        assert ask(auth_token=episode.api_key).content[0].text == "a"
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            ask(api_key="sk-other")
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            anthropic_client(episode).messages.batches.list()

    through_gateway(agent, replies="a")


@slow
def test_a_thread_must_be_known_and_keeps_its_system_prompt():
    def agent(episode, _):
        dialogue = ThreadedMessages(episode, streams=False)
        dialogue.ask()
        dialogue.say("more")
        with pytest.raises(anthropic.BadRequestError, match="value of system"):
            dialogue.ask(system="Another.")
        dialogue.thread["previous_message_id"] = "msg_1"
        with pytest.raises(anthropic.NotFoundError) as error:
            dialogue.ask()
        assert error.value.body["error"]["details"] == {"error_code": "thread_not_found"}

    through_gateway(agent, replies="a")


@slow
def test_a_response_is_stored_unless_it_says_otherwise():
    def agent(episode, client):
        unstored = client.responses.create(model="m", input="hi", store=False)
        with pytest.raises(openai.BadRequestError) as error:
            client.responses.create(model="m", input="more", previous_response_id=unstored.id)
        assert error.value.code == "previous_response_not_found"

    through_gateway(agent, replies="a")


@slow
@pytest.mark.parametrize(("api", "streams"), WAYS)
def test_a_dialogue_that_outgrows_the_context_ends_and_is_kept(api, streams):
    def agent(episode, _):
        dialogue = api(episode, streams)
        dialogue.ask()
        dialogue.say("x" * 900)
        dialogue.ask()

    session = through_gateway(agent, replies=["hi"], context_length=900)
    assert (session.stop_reason, session.answer) == ("context_exhausted", "hi")


@slow
@pytest.mark.parametrize(("api", "raised"), [(Responses, openai.APIError), (Messages, anthropic.APIStatusError)])
def test_a_fault_in_a_stream_is_raised_in_the_client(api, raised, monkeypatch):
    errors = []

    def agent(episode, _):
        with pytest.raises(raised, match="the engine died") as error:
            api(episode, streams=True).ask()
        errors.append(error)

    monkeypatch.setattr("rollout.agents.gateway.sending.KEEP_ALIVE_SECONDS", 0.02)
    monkeypatch.setattr(SlowPuppet, "seconds", 0.3)
    with pytest.raises(RuntimeError, match="the engine died"):
        through_gateway(agent, replies=[RuntimeError("the engine died")], engine=SlowPuppet)
    assert len(errors) == 1


TEXT = [{"type": "text", "text": "a"}]
FUNCTION = {"name": "add", "description": "Adds.", "parameters": PARAMETERS, "strict": True}
VALID = [
    (
        chat.read,
        {
            "messages": [*user(*TEXT), {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}],
            "tools": [{"type": "function", "function": FUNCTION}],
            "tool_choice": "auto",
        },
    ),
    (
        lambda body, renderer: responses.read(body, renderer, {}),
        {
            "instructions": "a",
            "input": [
                *user(*TEXT),
                {"type": "reasoning", "content": TEXT},
                {"type": "message", "role": "assistant", "content": TEXT},
                {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
                {"type": "custom_tool_call", "call_id": "2", "name": "g", "input": "a"},
                {"type": "function_call_output", "call_id": "1", "output": TEXT},
            ],
            "tools": [{"type": "function", **FUNCTION}, {"type": "custom", "name": "g", "format": {"type": "grammar"}}],
            "reasoning": {"effort": "low"},
            "previous_response_id": None,
        },
    ),
    (
        lambda body, renderer: messages.read(body, renderer, {}),
        {
            "system": TEXT,
            "messages": [
                {"role": "assistant", "content": [*TEXT, {"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
                *user({"type": "tool_result", "tool_use_id": "1", "content": TEXT, "is_error": True}, *TEXT),
            ],
            "tools": [{"name": "f", "input_schema": {}}],
            "tool_choice": {"type": "any"},
            "thinking": {"type": "enabled", "budget_tokens": 1024},
            "stop_sequences": ["a"],
            "thread": {"type": "create"},
        },
    ),
]
ODD_VALUES = [None, True, 0, 1.5, "", "text", "image", "assistant", [], [None], [[]], [{}], {}, {"type": []}]


def places_in(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


@pytest.fixture(scope="module")
def renderer():
    return PromptRenderer(byte_tokenizer(), PromptFormat(100, "error", {}, 300, "the limit"))


@pytest.mark.parametrize(("read", "valid"), VALID, ids=["chat", "responses", "messages"])
@settings(max_examples=200)
@given(data=st.data())
def test_a_request_with_odd_values_is_read_or_refused(read, valid, renderer, data):
    read(valid, renderer)
    body = copy.deepcopy(valid)
    for _ in range(data.draw(st.integers(1, 2))):
        places = list(places_in(body))
        holder, key = places[data.draw(st.integers(0, len(places) - 1))]
        holder[key] = copy.deepcopy(data.draw(st.sampled_from(ODD_VALUES)))
    with contextlib.suppress(ApiError):
        read(body, renderer)
