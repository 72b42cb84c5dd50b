"""Reads the rows of a parquet file or an Arrow table as the `datasets` library does, which is how verl reads them."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet

from rollout.long_integers import read_integer
from trainer.data.fields import Labels
from trainer.data.limits import BadRow

BATCH_ROWS = 128  # Rows may hold images.
_BUFFER_BYTES = 2**20  # Without a buffer, a column of a row group is read whole.


class ParquetRow(NamedTuple):
    columns: dict[str, Any]
    ids_of_json_values: frozenset[int]
    labels: Labels


def parquet_rows(source: Any) -> Iterator[ParquetRow | BadRow]:
    file = pyarrow.parquet.ParquetFile(source, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    # A batch across row groups could pass the 2 GiB that a column of text can hold, as programs' test cases do.
    for group in range(file.num_row_groups):
        yield from arrow_rows(file.schema_arrow, file.iter_batches(BATCH_ROWS, row_groups=[group]))


def arrow_rows(schema: Any, batches: Iterable[Any]) -> Iterator[ParquetRow | BadRow]:
    with_json = [field for field in schema if _holds_json(field.type)]
    labels = _labels(schema)
    for batch in batches:
        for row in batch.to_pylist():
            yield _with_json_decoded(row, with_json, labels)


def _labels(schema: Any) -> Labels:
    """`datasets` stores a ClassLabel as its index, and the names in the schema."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        described = {name: kind for name, kind in features.items() if isinstance(kind, dict)}
        return {name: kind["names"] for name, kind in described.items() if kind.get("_type") == "ClassLabel"}
    except (AttributeError, KeyError, TypeError, ValueError):  # Another program wrote it.
        return {}


def _with_json_decoded(row: dict[str, Any], fields: list[Any], labels: Labels) -> ParquetRow | BadRow:
    """`datasets` stores a field as JSON text if its type or its keys differ from row to row."""
    json_values: list[Any] = []
    for field in fields:
        try:
            row[field.name] = _decoded(row[field.name], field.type, json_values)
        except (ValueError, RecursionError):
            return BadRow(f"the column {field.name!r} has a field of the type JSON that cannot be read. Mend it.")
    return ParquetRow(row, frozenset(map(id, json_values)), labels)


def _holds_json(kind: Any) -> bool:
    if isinstance(kind, pyarrow.JsonType):
        return True
    return any(_holds_json(kind.field(index).type) for index in range(kind.num_fields))


def _decoded(value: Any, kind: Any, json_values: list[Any]) -> Any:
    """Adds what it decodes to `json_values`."""
    if value is None or pyarrow.types.is_map(kind):
        return value
    if isinstance(kind, pyarrow.JsonType):
        json_values.append(json.loads(value, parse_int=read_integer))
        return json_values[-1]
    if pyarrow.types.is_struct(kind):
        return {field.name: _decoded(value[field.name], field.type, json_values) for field in kind}
    if isinstance(kind, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType):
        return [_decoded(item, kind.value_type, json_values) for item in value]
    return value
