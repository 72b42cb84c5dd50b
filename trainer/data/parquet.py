"""Reads the rows of a parquet file as the `datasets` library does, which is how verl reads them."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow
import pyarrow.parquet

from trainer.data.limits import BadRow

_BATCH_ROWS = 1024


def parquet_rows(source: Any) -> Iterator[dict[str, Any] | BadRow]:
    file = pyarrow.parquet.ParquetFile(source)
    with_json = [field for field in file.schema_arrow if _holds_json(field.type)]
    # A batch across row groups could pass the 2 GiB that a column of text can hold, as programs' test cases do.
    for group in range(file.num_row_groups):
        for batch in file.iter_batches(_BATCH_ROWS, row_groups=[group]):
            for row in batch.to_pylist():
                yield _with_json_decoded(row, with_json)


def _with_json_decoded(row: dict[str, Any], fields: list[Any]) -> dict[str, Any] | BadRow:
    """`datasets` stores a field as JSON text if its type or its keys differ from row to row."""
    for field in fields:
        try:
            row[field.name] = _decoded(row[field.name], field.type)
        except (ValueError, RecursionError):
            return BadRow(f"the column {field.name!r} has a field of the type JSON that cannot be read. Mend it.")
    return row


def _holds_json(kind: Any) -> bool:
    return isinstance(kind, pyarrow.JsonType) or any(_holds_json(kind.field(i).type) for i in range(kind.num_fields))


def _decoded(value: Any, kind: Any) -> Any:
    if value is None:
        return None
    if isinstance(kind, pyarrow.JsonType):
        return json.loads(value)
    if pyarrow.types.is_struct(kind):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    if isinstance(kind, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType):
        return value if pyarrow.types.is_map(kind) else [_decoded(item, kind.value_type) for item in value]
    return value
