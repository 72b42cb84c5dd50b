"""Tools that a model can call. This module has all that a tool file needs."""

from rollout.tools.base import Tool, ToolResult, function_tool
from rollout.tools.formats import ParsedReply, ToolCall, register_format

__all__ = ["ParsedReply", "Tool", "ToolCall", "ToolResult", "function_tool", "register_format"]
