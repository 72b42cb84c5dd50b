"""Reads records from parquet, JSONL and JSON files."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from configs.errors import LockstepError, summarize


@dataclass(frozen=True)
class Record:
    origin: str
    columns: dict[str, Any]
    has_filler_nulls: bool  # Parquet gives a struct the fields of all rows, with null in the ones that a row lacks.


def read_records(name: str, key: str) -> Iterator[Record]:
    path = Path(name).expanduser()
    if not path.is_file():
        raise LockstepError(f"{key}: there is no file {path.absolute()}.")
    readers = {".parquet": _parquet, ".jsonl": _json_lines, ".json": _json}
    suffix = path.suffix.lower()
    if suffix not in readers:
        raise LockstepError(f"{key}: {path} must end in .parquet, .jsonl or .json.")
    try:
        for origin, value in readers[suffix](path):
            if not isinstance(value, dict):
                raise LockstepError(f"{origin}: a row must be an object with columns, but is {value!r:.80}.")
            yield Record(origin, value, has_filler_nulls=suffix == ".parquet")
    except (OSError, pyarrow.ArrowException) as error:
        raise LockstepError(f"{key}: cannot read {path}. {summarize(error)}") from None


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    with pyarrow.parquet.ParquetFile(path) as file:
        rows = (row for batch in file.iter_batches() for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"{path}, row {number}", row


def _json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield f"{path}, line {number}", _parse(line.rstrip(), path, number)


def _json(path: Path) -> Iterator[tuple[str, Any]]:
    content = path.read_bytes()
    if content.lstrip().startswith(b"{"):  # Hugging Face `datasets` writes JSON lines under this suffix.
        yield from _json_lines(path)
        return
    rows = _parse(content, path, 1)
    if not isinstance(rows, list):
        raise LockstepError(f"{path} must hold a list of rows, or one row on each line.")
    for number, row in enumerate(rows, 1):
        yield f"{path}, row {number}", row


def _parse(content: bytes, path: Path, first_line: int) -> Any:
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        line, problem = first_line + error.lineno - 1, f"not valid JSON ({error.msg}, column {error.colno})"
    except UnicodeDecodeError as error:
        line, problem = first_line + content.count(b"\n", 0, error.start), "not UTF-8 text"
    raise LockstepError(f"{path}, line {line}: {problem}. Mend it or remove it.")
