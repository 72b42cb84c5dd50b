"""Rows in the form that training reads."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def write_rows(path: Path, source: str, rows: Iterable[tuple[Any, str | None]]) -> None:
    """From each row's prompt and ground truth."""
    with path.open("w") as file:
        for prompt, truth in rows:
            row = {"prompt": prompt, "data_source": source, "reward_model": {"ground_truth": truth}}
            print(json.dumps(row), file=file)


def asking(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]
