"""Tools as `BaseTool` objects, for agent loops that call them themselves."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from configs.errors import LockstepError
from configs.schema import MultiTurnConfig
from configs.sections import MULTI_TURN
from configs.user_code import code_in_use
from configs.user_yaml import read_user_yaml
from rollout.tools.formats import ToolCall
from rollout.tools.loading import ToolSpec, load_tools
from trainer.verl_adapter.agents.current import current_episode
from trainer.verl_adapter.tools.base import AdaptedTool, BaseTool
from trainer.verl_adapter.tools.schemas import OpenAIFunctionToolSchema, ToolResponse, as_response


class ToolboxTool(BaseTool):
    """A function or a class of ours. It runs in the toolbox of the session that calls it."""

    def __init__(self, spec: ToolSpec) -> None:
        super().__init__(spec.config, OpenAIFunctionToolSchema.model_validate(spec.schema))

    async def execute(
        self, instance_id: str, parameters: dict[str, Any], **kwargs: Any
    ) -> tuple[ToolResponse, float, dict[str, Any]]:
        toolbox = current_episode().tools
        if all(spec.name != self.name for spec in toolbox.specs):
            raise LockstepError(
                f"An agent loop called {self.name}, which is no BaseTool and not among its row's tools. "
                f"Name its file in {MULTI_TURN}.function_tool_path or tool_config_path."
            )
        result = await toolbox.run(ToolCall(self.name, parameters))
        return as_response(result), result.reward, {}


def as_base_tool(spec: ToolSpec) -> BaseTool:
    kind = spec.make
    return kind.served() if isinstance(kind, type) and issubclass(kind, AdaptedTool) else ToolboxTool(spec)


def load_all_tools(
    tool_config_path: str | None = None, function_tool_path: str | Sequence[str] | None = None
) -> list[BaseTool]:
    code = code_in_use()
    files = [function_tool_path] if isinstance(function_tool_path, str) else function_tool_path
    config = MultiTurnConfig(function_tool_path=tuple(files or ()))
    if tool_config_path:
        content, _ = read_user_yaml(str(code.files.locate(tool_config_path)), f"{MULTI_TURN}.tool_config_path")
        tools = load_tools(config, code, content, Path(tool_config_path))
    else:
        tools = load_tools(config, code)
    return [as_base_tool(spec) for spec in tools.values()]


def initialize_tools_from_config(tools_config_file: str) -> list[BaseTool]:
    return load_all_tools(tools_config_file)
