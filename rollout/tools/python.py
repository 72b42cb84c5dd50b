"""A tool that runs Python in the reward's sandbox."""

from rollout.tools.base import Tool, ToolResult

_LIMITS = {"timeout": "The program ran out of time.", "output_limit": "The program printed too much."}


class Python(Tool):
    needs_sandbox = True

    async def call(self, code: str) -> ToolResult:
        """Runs a Python program and returns what it prints. Nothing is kept between calls.

        Args:
            code: The program.
        """
        execution = await self.sandbox.run(code)
        if execution.outcome == "finished":
            return ToolResult(execution.stdout)
        return ToolResult(execution.stdout + _LIMITS.get(execution.outcome, execution.stderr), failed=True)
