"""Writes the manual's page of the Python API from the source: `python -m scripts.api_page`."""

import ast
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/reference/python-api.md"

_INTRODUCTION = """\
# Python API

<!-- Generated from the source by `python -m scripts.api_page`. -->

These are the declarations of what your own code calls or is given, without their bodies. `Floats`, `Ints` and `Bools`
are NumPy arrays. A [reward function](rewards.md#reward-functions) and an [environment](environments.md#the-class) need
no import, so they are not here.
"""

# Each section has its guide, and for each file the module to import from and the names. `Class: a b` shows only the
# members a and b, where the others are Lockstep's own business.
_SECTIONS = {
    "Training": (
        "[Train from Python](../how-to/python.md)",
        [
            ("trainer/__init__.py", "trainer", ["train", "warm_workers"]),
            ("trainer/run/result.py", "trainer", ["Result"]),
            ("configs/errors.py", "trainer", ["LockstepError"]),
        ],
    ),
    "Tools": (
        "[Add a tool](../how-to/tool.md)",
        [
            ("rollout/tools/base.py", "rollout.tools", ["function_tool", "Tool", "ToolResult"]),
            ("rollout/tools/formats.py", "rollout.tools", ["register_format", "ParsedReply", "ToolCall"]),
        ],
    ),
    "Agents": (
        "[Write an agent](../how-to/agent.md)",
        [
            (
                "rollout/agents/episode.py",
                "rollout.agents",
                [
                    "Episode: row id tools config tokenizer environment validating base_url anthropic_base_url api_key "
                    "openai_messages trajectories conversation generate parse",
                    "AgentResult",
                ],
            ),
            (
                "rollout/prompts.py",
                "rollout.prompts",
                ["Row: messages data_source ground_truth extra_info columns images"],
            ),
            ("rollout/agents/conversation.py", "rollout.agents", ["Conversation: reply", "Reply"]),
            (
                "rollout/trajectory.py",
                "rollout.agents",
                ["Trajectory: prompt_ids response_ids response_mask append_response_tokens add_turn_reward"],
            ),
            ("rollout/agents/generation.py", "rollout.agents", ["OutOfRoom"]),
        ],
    ),
    "Estimators and losses": (
        "[Write an estimator or a loss](../how-to/own-loss.md)",
        [
            ("trainer/learning/session_rewards.py", "trainer.learning.session_rewards", ["SessionRewards"]),
            ("workers/training/policy_losses.py", "workers.training.policy_losses", ["Actions"]),
            ("workers/training/users/policy_loss.py", "workers.training.users.policy_loss", ["policy_loss"]),
            ("workers/training/objective.py", "workers.training.objective", ["LossTerm", "Needs", "TermLoss"]),
        ],
    ),
}


def render_page() -> str:
    parts = [_INTRODUCTION]
    for title, (guide, files) in _SECTIONS.items():
        parts.append(f"## {title}\n\n{guide} has examples.\n")
        for path, module, entries in files:
            source = (ROOT / path).read_text()
            by_name = {_name(node): node for node in ast.parse(source).body}
            for entry in entries:
                name, *members = entry.replace(":", "").split()
                code = "\n".join(_declaration(by_name[name], source.splitlines(), members))
                parts.append(f"### `{module}.{name}`\n\n```python\n{code}\n```\n")
    return "\n".join(parts)


def _declaration(node: ast.stmt, lines: list[str], members: list[str]) -> Iterator[str]:
    """The node's own lines, with their comments. Of a function, they end with its docstring."""
    if not isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
        yield from lines[_first_line(node, lines) : node.end_lineno]
        return
    first = node.body[0]
    if ast.get_docstring(node):
        yield from lines[_first_line(node, lines) : first.end_lineno]
    else:
        header = "\n".join(lines[_first_line(node, lines) : max(_first_line(first, lines), node.lineno)])
        yield header if isinstance(node, ast.ClassDef) or header.endswith("...") else f"{header} ..."
    if isinstance(node, ast.ClassDef):
        public = {name: each for each in node.body if (name := _name(each)) and not name.startswith("_")}
        previous = first if ast.get_docstring(node) else None
        for member in (public[name] for name in members or public):
            if previous and not (isinstance(previous, ast.AnnAssign) and isinstance(member, ast.AnnAssign)):
                yield ""
            yield from _declaration(member, lines, [])
            previous = member


def _first_line(node: ast.stmt, lines: list[str]) -> int:
    """Counted from 0, with the decorators and comments above the node."""
    line = node.lineno - 1
    while lines[line - 1].lstrip().startswith(("@", "#")):
        line -= 1
    return line


def _name(node: ast.stmt) -> str:
    return ast.unparse(node.target) if isinstance(node, ast.AnnAssign) else getattr(node, "name", "")


if __name__ == "__main__":
    PAGE.write_text(render_page())
