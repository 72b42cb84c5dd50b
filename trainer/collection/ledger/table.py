"""The ledger as a parquet table with a line for each row that was drawn. A resume reads it back."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from configs.errors import LockstepError
from configs.secrets import masker
from rollout.prompts import Row
from trainer.collection.ledger.entries import ENTRY, SCORE_FIELDS, Entries, Ledger
from trainer.collection.ledger.solved import Solved, solved_of, thresholds_of
from trainer.durable import replacing
from workers.tokens.arrays import Ints

logger = logging.getLogger("lockstep")

TABLE = "ledger.parquet"
FORMAT_VERSION = 1

_ROWS_AT_ONCE = 8192
_NUMBERS = [name for name in ENTRY.names or () if name != "key"]
_SCHEMA = pa.schema(
    [
        *((name, pa.string()) for name in ("row", "key", "data_source", "solved")),
        *((name, pa.from_numpy_dtype(ENTRY[name])) for name in _NUMBERS),
        ("place", pa.uint32()),
    ]
)


def write_table(ledger: Ledger, path: Path, solved_above: float | None) -> None:
    solved = solved_of(ledger, thresholds_of(ledger, solved_above))
    schema = _SCHEMA.with_metadata({"format_version": str(FORMAT_VERSION), "step": str(ledger.step)})
    with (
        replacing(path) as partial,
        partial.open("wb") as file,
        pq.ParquetWriter(file, schema, compression="zstd") as writer,
    ):
        for first in range(0, len(solved), _ROWS_AT_ONCE):
            places = first + np.flatnonzero(solved[first : first + _ROWS_AT_ONCE] != Solved.UNDRAWN.value)
            if len(places):
                writer.write_table(pa.table(_columns(ledger, places, solved[places]), schema))


def _storable(texts: Iterable[str]) -> list[str]:
    """Without credentials, and without the lone surrogates that a file's name or a JSON string may have."""
    mask = masker()  # It reads the whole environment.
    return [mask.in_record(text).encode(errors="backslashreplace").decode() for text in texts]


def _columns(ledger: Ledger, places: Ints, solved: NDArray[np.uint8]) -> dict[str, pa.Array]:
    entries = ledger.entries[places]
    rows = [ledger.rows[place] for place in places.tolist()]
    columns = {
        "row": pa.array(_storable(row.origin for row in rows)),
        "key": pa.array([f"{key:016x}" for key in entries["key"].tolist()]),
        "data_source": pa.array(_storable(row.data_source for row in rows)),
        "solved": pa.array([kind.label for kind in Solved]).take(solved),
        "place": pa.array(places, pa.uint32()),
    }
    is_unscored = entries["scored_draws"] == 0
    for name in _NUMBERS:
        columns[name] = pa.array(
            np.ascontiguousarray(entries[name]), mask=is_unscored if name in SCORE_FIELDS else None
        )
    return columns


def read_table(path: Path, rows: Sequence[Row], step: int, has_other_rows: bool) -> Ledger:
    """An entry goes to the row at its place, or if the rows have changed, to the only one that has its key."""
    ledger = Ledger(rows, step)
    if has_other_rows or not _fill_by_place(ledger, path):
        ledger.entries.fill(0)
        _fill_by_key(ledger, path)
    return ledger


def drawn_among(rows: Sequence[Row], path: Path) -> list[Row]:
    """Those whose key the table has."""
    keys = _keys_of(rows)
    is_drawn = np.zeros(len(rows), bool)
    for _, entries in _parts(path):
        is_drawn |= np.isin(keys, entries["key"])
    return [rows[place] for place in np.flatnonzero(is_drawn).tolist()]


def _fill_by_place(ledger: Ledger, path: Path) -> bool:
    """It fails where a data set class has varied its rows, which a resume allows."""
    for places, entries in _parts(path):
        if places.max() >= len(ledger.rows):
            return False
        if not np.array_equal(entries["key"], _keys_of([ledger.rows[place] for place in places.tolist()])):
            return False
        ledger.entries[places] = entries
    return True


def _fill_by_key(ledger: Ledger, path: Path) -> None:
    """Rows that share a key may be different tasks of an environment, so none of them inherits an entry."""
    saved = np.concatenate([np.empty(0, np.uint64), *(entries["key"].copy() for _, entries in _parts(path))])
    saved_keys, saved_counts = np.unique(saved, return_counts=True)
    keys, places, counts = np.unique(_keys_of(ledger.rows), return_index=True, return_counts=True)
    is_matched = (counts == 1) & np.isin(keys, saved_keys[saved_counts == 1])
    keys = keys[is_matched]
    places = places[is_matched]
    if len(keys):
        for _, entries in _parts(path):
            at = np.searchsorted(keys, entries["key"]).clip(max=len(keys) - 1)
            is_found = keys[at] == entries["key"]
            ledger.entries[places[at[is_found]]] = entries[is_found]
    logger.warning(
        f"The training rows differ from the checkpoint's. The ledger keeps {len(keys):,} of its {len(saved):,} "
        "prompts: those whose messages and ground truth one row had, and one row has now."
    )


def _keys_of(rows: Sequence[Row]) -> NDArray[np.uint64]:
    return np.fromiter((int(row.key, 16) for row in rows), np.uint64, len(rows))


def _parts(path: Path) -> Iterator[tuple[Ints, Entries]]:
    with path.open("rb") as file:
        table = pq.ParquetFile(file)
        if int(table.schema_arrow.metadata[b"format_version"]) > FORMAT_VERSION:
            raise LockstepError(f"{path} was written by a later version of Lockstep. Upgrade it.")
        for number in range(table.num_row_groups):
            part = table.read_row_group(number, ["key", "place", *_NUMBERS], use_threads=False)
            entries = np.zeros(len(part), ENTRY)
            entries["key"] = np.array([int(key, 16) for key in part["key"].to_pylist()], np.uint64)
            for name in _NUMBERS:
                entries[name] = part[name].fill_null(0).to_numpy()
            yield part["place"].to_numpy(), entries
