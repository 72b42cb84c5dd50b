"""Call formats, tool files, and the tool agent."""

import asyncio
import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from configs.errors import LockstepError
from configs.schema import MultiTurnConfig
from reward.score import Score
from rollout.agents.builtin import tool_agent
from rollout.prompts import Row
from rollout.tools import ToolCall
from rollout.tools.calculator import calculator
from rollout.tools.cutting import shortened
from rollout.tools.formats import glm, gpt_oss, hermes, qwen3_coder, seed
from rollout.tools.loading import load_tools, tools_for
from rollout.trajectory import ToolUse
from tests.support.agents import ROW, Puppet, byte_tokenizer, pieces, play, run_agent
from trainer.collection.scored import ScoredSession
from trainer.collection.scoring import sample_of
from trainer.tracking.dumps import Dumper

TOOL_FILE = '''
import asyncio, sys, threading, time
from rollout.tools import ParsedReply, Tool, ToolCall, ToolResult, function_tool, register_format
from rollout.tools.calculator import calculator

events, meeting = [], threading.Barrier(2)

class Counter(Tool):
    def open(self, start=0):
        self.total = start + self.config.get("bonus", 0)

    async def call(self, amount: int, note: str | None = None):
        """Counts.

        Args:
            amount: What to add.
            note: Anything.
        """
        self.total += amount
        return ToolResult(str(self.total), reward=amount / 10, done=amount == 0)

    def release(self):
        events.append(f"released at {vars(self).get('total')}")
        self.shared.metadata.update(total=vars(self).get("total"), reward_extra_info={"released": True})

@function_tool("act", max_concurrency=5)
def misbehave(how: str):
    """Does as told.

    Args:
        how: What to do.
    """
    if how == "meet":
        return {"met": meeting.wait(30) >= 0}, 0.5
    if how == "linger":
        events.append("in"), time.sleep(0.05), events.append("out")
        return "x" * 500
    if how == "nan":
        return "", float("nan")
    return {"hang": lambda: time.sleep(600), "raise": lambda: 1 / 0, "exit": sys.exit, "pair": lambda: (3, 2)}[how]()

@register_format("bang")
def bang(text, tools):
    return ParsedReply("", [ToolCall("calculator", {"expression": text[1:]})] if text.startswith("!") else [])
'''


@pytest.fixture
def tools(tmp_path, user_code):
    (tmp_path / "my_tools.py").write_text(TOOL_FILE)
    listed = {"tools": [{"class_name": "my_tools.Counter", "config": {"type": "native", "bonus": 100}}]}
    return load_tools(
        MultiTurnConfig(function_tool_path=(str(tmp_path / "my_tools.py"),)), user_code, listed, tmp_path / "t.yaml"
    )


def events_of(tools):
    return tools["counter"].make.call.__globals__["events"]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def answers(session):
    between = "".join(pieces(session.final)[1::2])
    return [part.partition("\n</tool_response>")[0] for part in between.split("<tool_response>\n")[1:]]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('ab\n"{'),
    lambda inner: st.lists(inner, max_size=2),
    max_leaves=4,
)
MARKUP = [
    "<tool_call>",
    "</tool_call>",
    "<function=",
    "</function>",
    "<parameter=",
    "</parameter>",
    ">",
    "{",
    "}",
    '"name":',
    '"f"',
    "[",
    "</think>",
    '"\\ud800"',
    "<seed:tool_call>",
    "<arg_key>",
    "<arg_value>",
    "to=functions.",
    "<|message|>",
    "<|call|>",
]


@given(st.lists(st.dictionaries(st.text("abc", min_size=1), JSON, max_size=3), max_size=3))
def test_calls_survive_both_formats(all_arguments):
    expected = [ToolCall("f", arguments) for arguments in all_arguments]
    assert hermes("So " + "".join(call("f", **each) for each in all_arguments), []).calls == expected
    for arguments in all_arguments:
        types = {key: {"type": "string" if isinstance(value, str) else "array"} for key, value in arguments.items()}
        values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
        body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
        schemas = [{"function": {"name": "f", "parameters": {"properties": types}}}]
        parsed = qwen3_coder(f"So <tool_call>\n<function=f>\n{body}</function>\n</tool_call>", schemas)
        assert (parsed.content, parsed.calls) == ("So ", [ToolCall("f", arguments)])


@pytest.mark.parametrize(
    ("parser", "text", "content"),
    [
        (
            glm,
            "So<tool_call>f\n<arg_key>code</arg_key>\n<arg_value>12</arg_value><arg_key>n</arg_key><arg_value>[1]",
            "So",
        ),
        (
            seed,
            "<seed:think><seed:tool_call>no</seed:tool_call></seed:think><seed:tool_call><function=f>"
            "<parameter=code>12</parameter><parameter=n>[1]</parameter></function></seed:tool_call>",
            "<seed:think><seed:tool_call>no</seed:tool_call></seed:think>",
        ),
        (
            gpt_oss,
            "<|channel|>analysis to=functions.g<|message|>{}<|end|><|start|>assistant<|channel|>commentary<|message|>So"
            "<|end|><|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
            '{"code": "12", "n": [1]}',
            "So",
        ),
        (gpt_oss, ' to=functions.f<|channel|>commentary json<|message|>{"code": "12", "n": [1]}<|call|>', ""),
    ],
)
def test_other_families_calls_are_read(parser, text, content):
    parsed = parser(text, [{"function": {"name": "f", "parameters": {"properties": {"code": {"type": "string"}}}}}])
    assert (parsed.content, parsed.calls) == (content, [ToolCall("f", {"code": "12", "n": [1]})])


@given(st.lists(st.sampled_from(MARKUP), max_size=12).map("".join), st.sampled_from([1, 20_000]))
def test_no_text_breaks_a_parser_or_the_call_before_it(text, repeats):
    for parser in (hermes, qwen3_coder, seed, glm, gpt_oss):
        for each in parser("<tool_call>" + text * repeats, []).calls[:3]:
            assert each.error or json.dumps(each.arguments, ensure_ascii=False).encode()
    # A whole call before the text is read as it is, and the one that the text continues is never lost.
    function = "<function=g><parameter=a>x</parameter></function>"
    for parser, before in [
        (hermes, f"</think>{call('g', a='x')}<tool_call>"),
        (qwen3_coder, f"</think><tool_call>{function}</tool_call><tool_call>"),
        (seed, f"<seed:tool_call>{function}</seed:tool_call><seed:tool_call>"),
        (glm, "</think><tool_call>g<arg_key>a</arg_key><arg_value>x</arg_value></tool_call><tool_call>"),
        (gpt_oss, '<|channel|>commentary to=functions.g<|message|>{"a": "x"}<|call|><|channel|>commentary to=f'),
    ]:
        whole, *begun = parser(before + text, []).calls
        assert whole == ToolCall("g", {"a": "x"}) and begun


def test_closing_tags_may_be_missing_and_thoughts_are_no_calls():
    assert qwen3_coder("<tool_call><function=f><parameter=a>1<parameter=b>\n2", []).calls == [
        ToolCall("f", {"a": "1", "b": "2"})
    ]
    assert hermes('<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', []).calls == [ToolCall("f", {"a": 1})]
    assert hermes(f"<think>{call('f')}</think>{call('g')}", []).calls == [ToolCall("g", {})]
    assert hermes(call("f", a="</think>"), []).calls == [ToolCall("f", {"a": "</think>"})]


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("347 * 89", "30883"),
        ("0.1 + 0.2", "0.3"),
        ("-(2 ^ 10) / 3", "-341.333333333"),
        ("7 // 2 % 2", "1"),
        ("4 ** 0.5", "2"),
    ],
)
def test_the_calculator(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(
    "expression", ["9**9**9", "1/0", "__import__('os')", "'a' * 3", "(-1) ** 0.5", "1+" * 400 + "1", "1e999"]
)
def test_the_calculator_refuses(expression):
    with pytest.raises(ValueError):
        calculator(expression)


@pytest.mark.parametrize(
    ("side", "expected"),
    [("left", "(truncated)...6789"), ("right", "0123...(truncated)"), ("middle", "01...(truncated)...89")],
)
def test_long_output_is_cut(side, expected):
    assert (shortened("0123456789", 4, side), shortened("0123", 4, side)) == (expected, "0123")


def test_tools_come_from_yaml_and_from_decorators_and_a_row_may_select(tools):
    assert list(tools) == ["counter", "calculator", "act"] and tools["act"].max_concurrency == 5
    assert tools["counter"].schema["function"]["parameters"]["required"] == ["amount"]
    assert list(tools_for(Row("", [], "", None, {"tool_selection": ["act"]}), tools)) == ["act"]
    with pytest.raises(LockstepError, match=r"row 1: extra_info\.tool_selection"):
        tools_for(Row("row 1", [], "", None, {"tool_selection": ["other"]}), tools)


@pytest.mark.parametrize(
    ("source", "listed", "message"),
    [
        ("x = 1", None, "has no tool"),
        ("@function_tool\ndef f(a): pass", None, "f: give it type hints"),
        (
            "@function_tool(schema={'function': {'name': 'f', 'parameters': {'type': 'str'}}})\ndef f(): pass",
            None,
            "not a JSON Schema",
        ),
        (
            "from rollout.tools.calculator import *\nother = function_tool(calculator.function)",
            None,
            "two tools are called calculator",
        ),
        ("class A: pass", {"tools": [{"class_name": "bad.A"}]}, "tool 1: .* must be a subclass"),
        ("", {"tools": [{"class_name": "bad.A"}]}, "bad has no A"),
        ("", [], "must have a list called tools"),
    ],
)
def test_a_bad_tool_file_is_named(source, listed, message, tmp_path, user_code):
    (tmp_path / "bad.py").write_text("from rollout.tools import *\n" + source)
    with pytest.raises(LockstepError, match=message):
        load_tools(
            MultiTurnConfig(function_tool_path=(str(tmp_path / "bad.py"),)),
            user_code,
            listed,
            None if listed is None else tmp_path / "t.yaml",
        )


def test_a_tool_keeps_its_sessions_state_gives_rewards_and_may_end_it(tools):
    row = Row(
        "", ROW.messages, "", None, {"tools_kwargs": {"counter": {"create_kwargs": {"start": 10, "other": None}}}}
    )
    for _ in range(2):
        replies = [call("counter", amount=2, note=None), call("counter", amount=3), call("counter", amount=0)]
        session = play(tool_agent, *replies, tools=tools, row=row)
        assert answers(session) == ["112", "115"] and session.stop_reason == "env_done"
    assert events_of(tools) == ["released at 115"] * 2
    assert session.final.turn_rewards == dict(zip(session.final.turn_ends[:2], [0.2, 0.3], strict=True))
    assert (session.metadata["rollout_turns"], session.metadata["tool_rewards"]) == (3, [0.2, 0.3, 0])


def test_what_goes_wrong_in_a_call_goes_back_to_the_model(tools):
    cases = {
        call("nothing"): "there is no tool 'nothing'",
        call("counter"): "'amount' is a required property",
        call("counter", amount="two"): "amount: 'two' is not of type 'integer'",
        call("counter", amount=1, more=2): "unexpected keyword argument 'more'",
        "<tool_call>{oops</tool_call>": "not valid JSON",
        call("act", how="raise"): "ZeroDivisionError",
        call("act", how="exit"): "SystemExit",
        call("act", how="nan"): "must be a finite number",
        call("act", how="hang"): "did not answer within 2 s",
    }
    session = play(tool_agent, *cases, "I give up", tools=tools, tool_timeout=2, response_length=4000)
    for expected, answer in zip(cases.values(), answers(session), strict=True):
        assert answer.startswith("Error: ") and expected in answer
    assert (session.stop_reason, session.last_reply) == ("completed", "I give up")
    extras = {"tool_calls": 9, "tool_errors": 9, "malformed_calls": 1, "used_tools": True, "released": True}
    assert session.metadata["reward_extra_info"] == extras
    assert (session.tool_use["act"].calls, session.tool_use["act"].faults) == (4, 3)


def test_what_a_tool_notes_on_its_release_reaches_the_reward_and_the_dump_under_any_agent(tools):
    async def own_agent(episode):
        await episode.conversation().reply()
        await episode.tools.run(ToolCall("counter", {"amount": 1}))

    for agent in (tool_agent, own_agent):
        session = play(agent, call("counter", amount=1), "done", tools=tools)
        assert sample_of(ROW, session, {}).extra_info["total"] == 101
        [line] = Dumper(byte_tokenizer(), False).lines(1, [ScoredSession(ROW, session, Score(0.0))])
        assert line["metadata"]["total"] == 101 and line["metadata"]["reward_extra_info"]["released"]


def test_a_result_is_cut_only_by_the_room_that_is_left_or_by_the_users_limit(tools):
    whole, crowded, limited = (
        play(tool_agent, call("act", how="linger"), "done", tools=tools, **options)
        for options in ({"response_length": 700}, {"response_length": 400}, {"max_tool_response_length": 10})
    )
    assert answers(whole) == ["x" * 500] and whole.tool_use == {"act": ToolUse(1)}
    assert 100 < len(answers(crowded)[0]) < 150 and "(truncated)" in answers(crowded)[0]
    assert crowded.stop_reason == "completed" and crowded.tool_use == limited.tool_use == {"act": ToolUse(1, cuts=1)}


def test_a_tool_that_does_not_open_fails_the_session_and_a_pair_of_numbers_is_no_reward(tools):
    row = Row("", ROW.messages, "", None, {"tools_kwargs": {"counter": {"create_kwargs": {"strat": 1}}}})
    assert "strat" in play(tool_agent, call("counter", amount=1), tools=tools, row=row).error
    session = play(tool_agent, call("act", how="pair"), "bye", tools=tools)
    assert (answers(session), session.final.turn_rewards) == (["[3, 2]"], {})


def test_blocking_calls_run_side_by_side_up_to_the_limit_of_a_turn(tools):
    session = play(tool_agent, call("act", how="meet") * 3, "bye", tools=tools, max_parallel_calls=2)
    assert answers(session)[:2] == ['{"met": true}'] * 2 and "only 2 call(s)" in answers(session)[2]
    assert list(session.final.turn_rewards.values()) == [1.0]


def test_a_tools_concurrency_limit_holds_across_sessions(tools):
    async def run():
        tokenizer, slots = byte_tokenizer(), {"act": asyncio.Semaphore(1)}
        puppets = [Puppet(tokenizer, call("act", how="linger"), "bye") for _ in range(3)]
        return await asyncio.gather(*(run_agent(tool_agent, each, tokenizer, tools, slots=slots) for each in puppets))

    assert [len(answers(session)[0]) for session in asyncio.run(run())] == [500] * 3
    assert events_of(tools) == ["in", "out"] * 3


@pytest.mark.parametrize(
    ("replies", "options", "reason", "turns"),
    [
        (["sure"], {}, "completed", 1),
        ([call("counter", amount=1)] * 3, {"max_assistant_turns": 2}, "max_turns", 2),
        ([call("counter", amount=1)] * 3, {"max_user_turns": 2}, "max_turns", 3),
        ([call("counter", amount=1), "<tool_call>?"], {"max_assistant_turns": 2}, "format_error", 2),
        ([call("act", how="linger")], {"response_length": 100}, "budget_exhausted", 1),
        ([call("counter", amount=1)], {"response_length": 20}, "finish_length", 1),
        ([call("act", how="linger")], {"response_length": 200, "max_tool_response_length": 500}, "budget_exhausted", 1),
        (
            [call("act", how="linger")],
            {"context_length": 1900, "max_tool_response_length": 500},
            "context_exhausted",
            1,
        ),
        (["!2*3", "six"], {"format": "bang"}, "completed", 2),
    ],
)
def test_the_tool_agent_reports_why_it_stopped(replies, options, reason, turns, tools):
    session = play(tool_agent, *replies, tools=tools, **options)
    assert (session.stop_reason, session.metadata["rollout_turns"], session.error) == (reason, turns, None)
    assert session.final.loss_mask[-1] == 1 and len(session.final.ids) <= options.get("context_length", 6000)


@pytest.mark.parametrize("ending", ["raises", "hangs", "is cancelled", "loses its engine"])
def test_a_tool_is_released_however_the_session_ends(ending, tools):
    counted = threading.Event()

    async def agent(episode):
        await episode.tools.run(ToolCall("counter", {"amount": 1}))
        counted.set()
        if ending == "raises":
            raise KeyError("boom")
        await (episode.conversation().reply() if ending == "loses its engine" else asyncio.sleep(600))

    async def run():
        tokenizer = byte_tokenizer()
        engine, timeout = Puppet(tokenizer, LockstepError("The server died.")), 2 if ending == "hangs" else 120
        task = asyncio.create_task(run_agent(agent, engine, tokenizer, tools, timeout=timeout))
        if ending == "is cancelled":
            await asyncio.to_thread(counted.wait)
            task.cancel()
        return (await asyncio.gather(task, return_exceptions=True))[0]

    outcome = asyncio.run(run())
    assert events_of(tools) == ["released at 101"]
    expected = {"raises": "env_error:KeyError", "hangs": "env_error:timeout", "is cancelled": "CancelledError"}
    assert expected.get(ending, "The server died") in getattr(outcome, "stop_reason", repr(outcome))


def test_the_python_tool_runs_in_the_sandbox(bubblewrap, tmp_path, user_code):
    (tmp_path / "secret").write_text("hidden")
    tools = load_tools(MultiTurnConfig(function_tool_path=("pkg://rollout.tools.python",)), user_code)
    programs = ["print(6 * 7, end='')", f"print(open('{tmp_path}/secret').read())"]
    session = play(
        tool_agent, *[call("python", code=code) for code in programs], "done", tools=tools, max_tool_response_length=900
    )
    assert answers(session)[0] == "42" and "FileNotFoundError" in answers(session)[1]
