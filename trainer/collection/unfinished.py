"""The groups that a step has left unfinished, as a checkpoint holds them."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from rollout.trajectory import Head
from workers.tokens.columns import Column, Columns, TokenSets

UNFINISHED = "unfinished.safetensors"


@dataclass(frozen=True)
class UnfinishedGroup:
    uid: str
    place: int  # Of its row, among the training rows.
    first_step: int
    earlier_length: int | None
    heads: Mapping[int, Head]  # By the session's index. A session that has none starts afresh.

    def __deepcopy__(self, memo: Any) -> "UnfinishedGroup":
        return self  # It never changes, and may be large.


def write_unfinished(groups: Sequence[UnfinishedGroup], path: Path) -> None:
    arrays: dict[str, NDArray[Any]] = {}
    described = []
    for number, group in enumerate(groups):
        heads = []
        for index, head in group.heads.items():
            arrays |= {f"{number}/{index}/{name}": np.ascontiguousarray(each) for name, each in _arrays_of(head)}
            columns = [dataclasses.asdict(column) for column in head.columns]
            heads.append({"index": index, "checksum": head.checksum, "columns": columns})
        described.append(vars(group) | {"heads": heads})
    arrays["groups"] = np.frombuffer(json.dumps(described).encode(), np.uint8)
    path.write_bytes(save(arrays))  # `save_file` would report a full disk as an error of its own kind.


def read_unfinished(path: Path) -> list[UnfinishedGroup]:
    arrays = load_file(path)
    groups = []
    for number, group in enumerate(json.loads(arrays["groups"].tobytes())):
        heads = {head["index"]: _head_in(arrays, f"{number}/{head['index']}", head) for head in group["heads"]}
        groups.append(UnfinishedGroup(**group | {"heads": heads}))
    return groups


def _arrays_of(head: Head) -> Iterator[tuple[str, NDArray[Any]]]:
    yield "token_ids", head.token_ids
    yield "log_probs", head.log_probs
    for column, entries in head.columns.items():
        if isinstance(entries, TokenSets):
            yield f"columns/{column.name}/ids", entries.ids
            yield f"columns/{column.name}/offsets", entries.offsets
        else:
            yield f"columns/{column.name}", entries


def _head_in(arrays: Mapping[str, NDArray[Any]], prefix: str, described: Mapping[str, Any]) -> Head:
    columns: dict[Column[Any], Any] = {}
    for fields in described["columns"]:
        name = f"{prefix}/columns/{fields['name']}"
        entries = arrays[name] if name in arrays else TokenSets(arrays[f"{name}/ids"], arrays[f"{name}/offsets"])
        columns[Column(**fields)] = entries
    return Head(described["checksum"], arrays[f"{prefix}/token_ids"], arrays[f"{prefix}/log_probs"], Columns(columns))
