"""Reads the records of a file, a folder or pattern of shards, or a Hub data set."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow

from configs.errors import LockstepError, summarize
from configs.schema.data import DataFile
from configs.user_text import as_text
from trainer.data.fields import Labels
from trainer.data.limits import BadRow
from trainer.data.problems import BadRows
from trainer.data.reading.hub import HubDataset
from trainer.data.reading.parquet import ParquetRow, parquet_rows
from trainer.data.reading.shards import COMPRESSIONS, FORMATS, expanded, find_shards, format_of
from trainer.data.reading.text_formats import Located, csv_rows, json_rows


@dataclass(frozen=True)
class Record:
    origin: str
    columns: dict[str, Any]
    has_filler_nulls: bool  # Parquet gives a struct the fields of all rows, with null in the ones that a row lacks.
    file: int = 0  # The place of its entry in the list of files.
    ids_of_json_values: frozenset[int] = frozenset()  # The values that parquet stored as JSON. They have no filler.
    labels: Labels = field(default_factory=dict)
    folder: Path = Path()  # What the paths of its images start from.


def read_records(name: str, key: str) -> Iterator[Record]:
    """The readable records. After the last, one error lists what could not be read."""
    problems = BadRows(key)
    yield from read_entries([name], key, problems)
    problems.raise_any()


def read_entries(names: Iterable[str | DataFile], key: str, problems: BadRows) -> Iterator[Record]:
    """The readable records of all entries. What cannot be read goes to `problems`."""
    for index, name in enumerate(names):
        is_empty = True
        for found in _entry(DataFile.of(name), key, index):
            is_empty = False
            if isinstance(found, Record):
                yield found
            else:
                problems.add(index, found)
        if is_empty:
            problems.add(index, f"{key}: {name} has no rows.")


def _entry(file: DataFile, key: str, index: int) -> Iterator[Record | str]:
    """Records, and a message in the place of each row or file that cannot be read."""
    try:
        if dataset := HubDataset.of(file):
            for number, row in enumerate(dataset.rows(key), 1):
                yield _record_or_problem(f"{file}, row {number}", row, index, expanded(dataset.repository))
            return
        shards = find_shards(file.path, key)
        if not shards:
            yield f"{key}: there is no file {expanded(file.path).absolute()}."
        elif file.configuration or file.split or file.revision:
            yield f"{key}: {file.path} is no Hub data set or folder, so it has no configuration, split or revision."
        else:
            for path in shards:
                yield from _file(path, key, index)
    except LockstepError as error:
        yield str(error)
    except OSError as error:
        yield f"{key}: cannot read {file}. {summarize(error)}"


def _file(path: Path, key: str, index: int) -> Iterator[Record | str]:
    kind = format_of(path)
    if kind not in FORMATS:
        yield f"{key}: {path} must end in one of {', '.join(FORMATS)}, and then may in {', '.join(COMPRESSIONS)}."
        return
    try:
        for place, value in _values(path, kind):
            yield _record_or_problem(f"{path}, {place}", value, index, path.parent)
    except BadRow as error:
        yield f"{key}: cannot read {path}. {error}"
    except (OSError, UnicodeError, pyarrow.ArrowException) as error:
        yield f"{key}: cannot read {path}. {summarize(error)}"


def _record_or_problem(origin: str, value: Any, index: int, folder: Path) -> Record | str:
    if isinstance(value, ParquetRow):
        columns, ids, labels = value
        return Record(
            origin, columns, has_filler_nulls=True, file=index, ids_of_json_values=ids, labels=labels, folder=folder
        )
    if isinstance(value, dict):
        return Record(origin, value, has_filler_nulls=False, file=index, folder=folder)
    if isinstance(value, BadRow):
        return f"{origin}: {value}"
    return f"{origin}: a row must be an object with columns, but is {value!r:.80}."


def _values(path: Path, kind: str) -> Located:
    with pyarrow.input_stream(path, compression=COMPRESSIONS.get(path.suffix.lower())) as stream:
        if kind == ".parquet":
            seekable = stream if stream.seekable() else pyarrow.BufferReader(stream.read())
            for number, row in enumerate(parquet_rows(seekable), 1):
                yield f"row {number}", row
            return
        # Bytes that are not text are let through, so that the reader can name their line.
        text = as_text(io.BufferedReader(stream), "surrogateescape")
        if kind in (".csv", ".tsv"):
            yield from csv_rows(text)
        else:
            yield from json_rows(text)
