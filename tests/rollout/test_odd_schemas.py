import pytest

from rollout.tools.formats import ToolCall, qwen3_coder


@pytest.mark.parametrize("any_of", [None, 1])
def test_a_malformed_schema_from_an_agent_does_not_crash_the_parser(any_of):
    tool = {"function": {"name": "f", "parameters": {"properties": {"a": {"type": "integer", "anyOf": any_of}}}}}
    assert qwen3_coder("<tool_call><function=f><parameter=a>1", [tool]).calls == [ToolCall("f", {"a": 1})]
