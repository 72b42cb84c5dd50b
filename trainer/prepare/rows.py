"""Rows in the form that training reads."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def write_rows(path: Path, source: str, rows: Iterable[tuple[Any, str | None]]) -> None:
    """From each row's prompt and ground truth."""
    with path.open("w") as file:
        for prompt, truth in rows:
            print(json.dumps(row_of(source, prompt, truth)), file=file)


def row_of(source: str, prompt: Any, truth: str | None) -> dict[str, Any]:
    return {"prompt": prompt, "data_source": source, "reward_model": {"ground_truth": truth}}


def asking(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]
