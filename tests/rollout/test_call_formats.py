"""Tool calls as models write them: each one runs whole, or is a malformed call."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from configs.schema import MultiTurnConfig
from rollout.agents.builtin import tool_agent
from rollout.prompts import PromptFormat, PromptRenderer
from rollout.tools import ToolCall
from rollout.tools.formats import FORMATS
from rollout.tools.loading import load_tools
from tests.support.agents import byte_tokenizer, chat_templates, pieces, play

BUILT_IN = ["hermes", "qwen3_coder", "seed", "glm", "gpt-oss"]


def tools_with(**properties):
    parameters = {"type": "object", "properties": properties, "$defs": {"Row": {"type": "array"}}}
    return [{"type": "function", "function": {"name": "plant", "description": "Plants.", "parameters": parameters}}]


TOOLS = tools_with(a={"type": "string", "description": "A"})
FUNCTION = "<function=plant>\n<parameter=a>\noak\n</parameter>\n</function>"
JSON = '{"name": "plant", "arguments": {"a": "oak"}}'
RUNS = [
    ("hermes", '<tool_call>{"name": "plant", "parameters": {"a": "oak"}}</tool_call>'),
    ("hermes", f"<tool_call>[{JSON}]</tool_call>"),
    ("hermes", f"<think>I need the tool.\n<tool_call>{JSON}</tool_call>"),
    ("qwen3_coder", f"I will.\n{FUNCTION}\n</tool_call>"),
    ("qwen3_coder", f"<think>Now.</think>{FUNCTION}"),
    ("qwen3_coder", f"<think>Now.\n<tool_call>\n{FUNCTION}\n</tool_call>"),
    ("qwen3_coder", "<tool_call><function=plant><parameter = a>oak</parameter></function></tool_call>"),
    ("seed", FUNCTION),
    ("glm", "<think>Now.<tool_call>plant<arg_key>a</arg_key><arg_value>oak</arg_value></tool_call>"),
    ("gpt-oss", '<|channel|>analysis to=functions.plant <|constrain|>json<|message|>{"a": "oak"}'),
    ("gpt-oss", '<|channel|>commentary to=plant <|constrain|>json<|message|>{"a": "oak"}'),
    ("gpt-oss", '<|channel|>analysis<|message|>Now.<|start|>assistant to=functions.plant<|message|>{"a": "oak"}'),
]
MALFORMED = [
    ("hermes", '<tool_call>{"name": "plant", "a": "oak"}</tool_call>'),
    ("hermes", "<tool_call>{'name': 'plant', 'arguments': {'a': 'oak'}}</tool_call>"),
    ("hermes", "<tool_call>[]</tool_call>"),
    ("hermes", f"{JSON}\n</tool_call>"),
    ("hermes", f"```json\n{JSON}\n```"),
    ("hermes", f"<tools>{JSON}</tools>"),
    ("hermes", f"<think><tool_call>{JSON}</tool_call></think>\n"),
    ("hermes", FUNCTION),
    ("hermes", '{"name":"plant","args":{"n":1}}'),
    ("hermes", '{"tool":"plant","arguments":{"n":1}}'),
    ("hermes", '{"action": "plant", "action_input": "oak"}'),
    ("hermes", "[plant(n=1)]"),
    ("hermes", "I will do it. [plant('oak'), plant('elm')]"),
    ("hermes", "plant(n=1)"),
    ("hermes", "```tool_code\nprint(plant(n=1))\n```"),
    ("hermes", '<plant>{"n":1}</plant>'),
    ("qwen3_coder", '<tool_call><function=plant><parameter name="a">oak</parameter></function></tool_call>'),
    ("qwen3_coder", '<tool_call><function=plant>{"a": "oak"}</function></tool_call>'),
    ("qwen3_coder", f"<tool_call>{FUNCTION}<function=plant</tool_call>"),
    ("qwen3_coder", f"<tool_call>{FUNCTION.replace('oak', 'an </parameter> and more')}</tool_call>"),
    ("qwen3_coder", f"<tool_call>{FUNCTION.replace('oak', 'an </tool_call> and more')}</tool_call>"),
    ("qwen3_coder", f"<tool_call>{FUNCTION.replace('oak', 'an <function=x> and more')}</tool_call>"),
    ("seed", f"<tool_call>{JSON}</tool_call>"),
    ("glm", "plant<arg_key>a</arg_key><arg_value>oak</arg_value></tool_call>"),
    ("glm", "<tool_call>plant<arg_key>a</arg_key><arg_value>oak</arg_value><arg_value>elm</arg_value></tool_call>"),
    ("glm", "<tool_call>plant<arg_key>a</arg_key><arg_value>an </tool_call> and more</arg_value></tool_call>"),
    ("gpt-oss", "<|channel|>analysis to=python code<|message|>print(1)"),
    ("gpt-oss", '<|channel|>commentary <|constrain|>json<|message|>{"a": "oak"}'),
    ("gpt-oss", '<|channel|>commentary to=functions.plant {"a": "oak"}'),
]
ANSWERS = [
    "I would plant an oak.",
    '{"tool": "spade", "args": {"use": "plant"}}',
    "[water(n=1)]",
    "```python\ntrees = [plant(n=1)]\n[plant(x) for x in trees]\n```",
    "The call plant(n=1) gave an oak.",
    "Python prints <function plant at 0x7f00>.",
    '{"name": "Ada", "arguments": ["it is cheap", "we can plant it"]}',
    "Models write calls as [TOOL_CALLS] or <function_call>.",
    f"<think>I could write <tool_call>{JSON}</tool_call>, but I know it.</think>An oak.",
]


@pytest.mark.parametrize(("name", "text"), RUNS)
def test_a_call_that_is_clear_runs(name, text):
    assert FORMATS[name](text, TOOLS).calls == [ToolCall("plant", {"a": "oak"})]


@pytest.mark.parametrize(("name", "text"), MALFORMED)
def test_a_call_that_cannot_be_read_whole_is_malformed(name, text):
    [call] = FORMATS[name](text, TOOLS).calls
    assert call.error


def test_a_call_without_its_opening_tag_is_not_lost_beside_a_whole_one():
    whole, broken = FORMATS["hermes"](f"<tool_call>{JSON}</tool_call>\n{JSON}</tool_call>", TOOLS).calls
    assert whole == ToolCall("plant", {"a": "oak"}) and broken.error


@pytest.mark.parametrize("text", ANSWERS)
def test_an_answer_is_no_call(text):
    for name in ("hermes", "qwen3_coder", "glm"):
        parsed = FORMATS[name](text, TOOLS)
        assert (parsed.content, parsed.calls) == (text, [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name": "plant", "arguments": null}</tool_call>'),
        ("hermes", '<tool_call>{"name": "plant", "arguments": ""}</tool_call>'),
        ("gpt-oss", "<|channel|>commentary to=functions.plant<|message|>"),
    ],
)
def test_a_call_may_have_no_arguments(name, text):
    assert FORMATS[name](text, TOOLS).calls == [ToolCall("plant", {})]


VALUES = [
    ({"type": "array"}, "['oak', 'elm']", ["oak", "elm"]),
    ({"type": "array"}, "('oak', 1)", ["oak", 1]),
    ({"type": "object"}, "{'tall': True, 'age': None}", {"tall": True, "age": None}),
    ({"$ref": "#/$defs/Row"}, "['oak']", ["oak"]),
    ({"type": "array"}, "[print('oak')]", "[print('oak')]"),
    ({"type": "array"}, "[{'oak'}, 1e999]", "[{'oak'}, 1e999]"),
    ({"type": "string"}, "['oak']", "['oak']"),
    ({"type": "string"}, "null", "null"),
    ({"type": "string"}, "a </function> b", "a </function> b"),
    ({"type": "str"}, "12", "12"),
    ({"enum": ["1", "2"]}, "1", "1"),
    ({"oneOf": [{"type": "string"}]}, "12", "12"),
    ({"type": "string", "nullable": True}, "None", None),
    ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
    ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "none", "none"),
    ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
    ({"type": ["integer", "string"]}, "12", 12),
    ({"type": ["integer", "string"]}, "007", "007"),
    ({"type": ["array", "string"]}, '["oak"]', ["oak"]),
    ({"type": "integer"}, "007", 7),
    ({"type": "number"}, ".5", 0.5),
    ({"type": "number"}, "nan", "nan"),
    ({"type": "boolean"}, "TRUE", True),
    ({"type": "boolean"}, "0", False),
    ({"type": "boolean"}, "maybe", "maybe"),
    ({"$ref": "#/properties/a"}, "1", 1),
]


def spelt_in_each_format(text):
    function = f"<function=plant><parameter=a>{text}</parameter></function>"
    return {
        "qwen3_coder": f"<tool_call>{function}</tool_call>",
        "seed": f"<seed:tool_call>{function}</seed:tool_call>",
        "glm": f"<tool_call>plant<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>",
    }


@pytest.mark.parametrize(("schema", "text", "value"), VALUES)
def test_a_value_gets_the_type_of_its_schema(schema, text, value):
    for name, reply in spelt_in_each_format(text).items():
        [call] = FORMATS[name](reply, tools_with(a=schema)).calls
        assert repr(call.arguments) == repr({"a": value})


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | st.text("a'\"\\\né")


@given(st.lists(st.recursive(LEAVES, lambda inner: st.dictionaries(st.text("ab"), inner, max_size=2), max_leaves=4)))
def test_any_list_survives_pythons_spelling(value):
    for name, reply in spelt_in_each_format(repr(value)).items():
        assert FORMATS[name](reply, tools_with(a={"type": "array"})).calls == [ToolCall("plant", {"a": value})]


def test_a_list_in_pythons_spelling_reaches_the_tool(tmp_path, user_code):
    (tmp_path / "garden.py").write_text(
        "from rollout.tools import function_tool\n@function_tool\ndef plant(a: list[str]):\n"
        '    """Plants.\n\n    Args:\n        a: Trees.\n    """\n    return f"{len(a)} trees"'
    )
    tools = load_tools(MultiTurnConfig(function_tool_path=(str(tmp_path / "garden.py"),)), user_code)
    reply = spelt_in_each_format("['oak', 'elm']")["qwen3_coder"]
    assert "2 trees" in pieces(play(tool_agent, reply, "bye", tools=tools, format="qwen3_coder").final)[1]


def call_as_shown_by(template, tools, arguments):
    """How the template shows the model a call of its own. None if it cannot."""
    renderer = PromptRenderer(byte_tokenizer(template), PromptFormat(9, "error", {}, 9, "key"))
    call = {"id": "call00000", "type": "function", "function": {"name": "plant", "arguments": arguments}}
    dialogue = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    try:
        text = renderer.with_template_kwargs({"add_generation_prompt": False}).text(dialogue, tools)
    except Exception:
        return None
    turn = text.rpartition("QUESTION")[2]
    return turn if "oak" in turn else None


@pytest.mark.parametrize(
    ("template", "name"),
    [
        *[(template, "hermes") for template in ("qwen2_5", "qwen3")],
        *[(template, "qwen3_coder") for template in ("qwen3_coder", "qwen3_coder_v2", "qwen3_6", "nemotron_3_nano")],
        *[(template, "glm") for template in ("glm4moe", "glm5", "laguna")],
        ("gptoss", "gpt-oss"),
    ],
)
def test_a_format_reads_what_its_vendors_template_writes(template, name):
    arguments = {"a": " oak\n\n", "b": ["it's", None], "c": {"d": True}, "e": False, "f": 1.5, "g": "12", "h": None}
    kinds = ["string", "array", "object", "boolean", "number", "string", "integer"]
    tools = tools_with(**{key: {"type": kind, "description": key} for key, kind in zip(arguments, kinds, strict=True)})
    assert FORMATS[name](call_as_shown_by(template, tools, arguments), tools).calls == [ToolCall("plant", arguments)]


def assert_no_format_misses_the_call(template):
    turn = call_as_shown_by(template, TOOLS, {"a": "oak"})
    for name in BUILT_IN if turn else ():
        calls = FORMATS[name](turn, TOOLS).calls
        assert calls == [ToolCall("plant", {"a": "oak"})] or (calls and calls[0].error), (template, name, turn)
    return turn is not None


@pytest.mark.parametrize("template", ["llama3_1", "mistral_medium_3_5", "gptoss", "deepseekv3", "qwen3_coder"])
def test_another_familys_call_is_no_answer(template):
    assert assert_no_format_misses_the_call(template)


@pytest.mark.slow
def test_no_templates_call_is_an_answer_in_any_format():
    paths = chat_templates().glob("*.jinja")
    assert sum(assert_no_format_misses_the_call(path.stem) for path in paths if "training" not in path.stem) > 50


def test_the_tool_agent_tells_the_model_of_a_call_without_its_tags(user_code):
    tools = load_tools(MultiTurnConfig(function_tool_path=("pkg://rollout.tools.calculator",)), user_code)
    reply = '{"name": "calculator", "parameters": {"expression": "1+1"}}'
    session = play(tool_agent, reply, reply, tools=tools, max_assistant_turns=2)
    assert "Error: a call must be <tool_call>" in pieces(session.final)[1]
    assert (session.stop_reason, session.metadata["reward_extra_info"]["malformed_calls"]) == ("format_error", 2)
