"""Reads a Distributed Checkpoint without running any code from it."""

import pickle
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

_PLAIN_RECORDS = {
    "torch": {"Size", "float32", "float64", "bfloat16", "float16", "int64", "int32", "uint8", "bool"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


class _RecordsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name == "PosixPath":
            return Path
        if name not in _PLAIN_RECORDS.get(module, ()):
            raise pickle.UnpicklingError(f"its index would call {module}.{name}, which no checkpoint needs")
        return super().find_class(module, name)


class StateReader(dcp.FileSystemReader):
    """torch reads tensors with weights_only. It would unpickle the index, and any other kind of entry, freely."""

    _index: Metadata | None = None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        if self._index is None:
            with Path(self.path, ".metadata").open("rb") as file:
                index: Metadata = _RecordsOnly(file).load()
            if not all(isinstance(entry, TensorStorageMetadata) for entry in index.state_dict_metadata.values()):
                raise pickle.UnpicklingError("it holds more than tensors")
            self._index = index
        return self._index


def stored_tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Whole, one at a time and in the order of their names, in a process of no group."""
    reader = StateReader(folder)
    entries: dict[str, Any] = reader.read_metadata().state_dict_metadata
    for name in sorted(entries):
        state = {name: torch.empty(entries[name].size, dtype=entries[name].properties.dtype)}
        with warnings.catch_warnings(action="ignore"):  # That there is no group.
            dcp.load(state, storage_reader=reader, no_dist=True)
        yield name, state[name]


def fingerprint(path: Path) -> str:
    """Size and CRC-32."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
        return f"{file.tell()}:{checksum:08x}"
