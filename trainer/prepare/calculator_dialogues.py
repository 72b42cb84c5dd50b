"""Writes dialogues that show the calculator's call format, on other products than those of the RL recipes.

SmolLM2-135M-Instruct never writes a valid call by chance, so three dialogues out of eight show it one. In the others
the answer comes at once. Learning that the calculator pays is left to the RL run.
"""

import json
from pathlib import Path
from typing import Any

from trainer.prepare.calculator import dealt_pairs, prompt

_ROWS = {"train": 192, "test": 32}
_CYCLE = 8
_WITH_TOOL = 3


def _dialogue(a: int, b: int, with_tool: bool) -> list[dict[str, Any]]:
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": f"{a} * {b}"}}}
    exchange: list[dict[str, Any]] = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": str(a * b)},
    ]
    return [*prompt(a, b), *(exchange if with_tool else []), {"role": "assistant", "content": f"It is {a * b}."}]


def make(folder: Path) -> None:
    _, pairs = dealt_pairs()
    for name, count in _ROWS.items():
        own, pairs = pairs[:count], pairs[count:]
        dialogues = (_dialogue(a, b, place % _CYCLE < _WITH_TOOL) for place, (a, b) in enumerate(own))
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in dialogues))
