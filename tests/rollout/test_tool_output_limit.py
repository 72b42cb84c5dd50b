import asyncio

from configs.schema import MultiTurnConfig
from rollout.prompts import PromptFormat
from rollout.tools import Tool, ToolCall, ToolResult, toolbox
from rollout.tools.loading import ToolSpec
from tests.support.agents import ROW


def test_an_output_over_the_limit_is_an_error_for_the_model(monkeypatch):
    class Echo(toolbox.Toolbox):
        def _problem(self, call):
            return None

        async def _execute(self, spec, arguments):
            return ToolResult(arguments["text"], reward=0.5)

    def result_of(text):
        tools = Echo(
            {"echo": ToolSpec({}, Tool, None)},
            ROW,
            MultiTurnConfig(),
            {},
            None,
            PromptFormat(9, "error", {}, 9, "the limit"),
        )
        return asyncio.run(tools.run(ToolCall("echo", {"text": text})))

    monkeypatch.setattr(toolbox, "MAX_OUTPUT_CHARACTERS", 3)
    assert result_of("abc") == ToolResult("abc", 0.5)
    assert result_of("abcd") == ToolResult("Error: the output of echo has more than 3 characters.", 0.5, failed=True)
