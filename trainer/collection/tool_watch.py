"""Warns of tools that fail, and stops a run before it learns from one that is down."""

import logging
from collections.abc import Sequence

from configs.errors import LockstepError
from configs.sections import AGENT
from rollout.trajectory import Session, ToolUse

logger = logging.getLogger("lockstep")

_MIN_FAULTS_TO_STOP = 5


class ToolWatch:
    def __init__(self) -> None:
        self._too_few: dict[str, ToolUse] = {}  # Mostly faults, but too few to judge by. The next batch adds to them.

    def check(self, sessions: Sequence[Session], max_ratio: float) -> None:
        """Each tool on its own, since one that works would hide one that is down."""
        uses: dict[str, ToolUse] = {}
        for session in sessions:
            for name, use in session.tool_use.items():
                uses[name] = uses.get(name, ToolUse()) + use
        for name in sorted(uses):
            self._check_tool(name, uses[name], max_ratio)

    def _check_tool(self, name: str, use: ToolUse, max_ratio: float) -> None:
        if use.cuts:
            logger.warning(f"{use.cuts} result(s) of the tool {name} were cut, in {use.calls} call(s).")
        recent = use + self._too_few.pop(name, ToolUse())
        if not use.faults:
            return
        if recent.faults > max_ratio * recent.calls:
            if recent.faults >= _MIN_FAULTS_TO_STOP:
                raise LockstepError(
                    f"{_describe(name, recent)}\nThat is more than {AGENT}.max_tool_failure_ratio={max_ratio:g}. "
                    "Check the tool's service. For input that it cannot use, a tool should raise ValueError."
                )
            self._too_few[name] = recent
        logger.warning(_describe(name, use))


def _describe(name: str, use: ToolUse) -> str:
    return f"{use.faults} of {use.calls} calls of the tool {name} failed. The first: {use.first_fault}"
