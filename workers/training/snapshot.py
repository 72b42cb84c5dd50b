"""One rank's part of a model's state as it was at one moment, which is written while training goes on.

The ranks agree on who writes what when it is taken. Writing it needs no other rank, and no device.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult

from configs.errors import LockstepError
from workers.cluster.devices.device import Device
from workers.cluster.devices.host_allocator import return_freed_memory
from workers.cluster.processes.memory import free_host_memory
from workers.training.safe_reading import fingerprint
from workers.training.shard import TrainedShard
from workers.training.storage import BUFFER_PREFIX, STATES, first_cause, live_state

_SHARE_OF_FREE_MEMORY = 0.5  # The rest is for the step that runs meanwhile.


@dataclass(frozen=True)
class Written:
    """One rank's part of one folder."""

    entries: list[WriteResult]
    fingerprints: dict[Path, str]
    index: Metadata | None  # Rank 0 has it. It lacks the entries' places.


class Snapshot:
    """Every rank must take it. Where the host lacks room for a copy, it holds the live tensors."""

    def __init__(
        self, device: Device, shard: TrainedShard, folder: Path, contents: Collection[str], devices_on_node: int
    ) -> None:
        return_freed_memory()  # Or it would count as used.
        # Now, since no rank copies before all have begun, and offloaded state is still on the host.
        room = _SHARE_OF_FREE_MEMORY * free_host_memory() / devices_on_node
        self._parts = [_planned(shard, content, folder / content) for content in STATES if content in contents]
        self.is_a_copy = sum(tensor.nbytes for part in self._parts for tensor in part.tensors.values()) <= room
        if self.is_a_copy:
            for part in self._parts:
                part.tensors = {key: tensor.to("cpu", copy=True) for key, tensor in part.tensors.items()}

    def write(self) -> dict[Path, Written]:
        """By folder. It can be called once, from any thread, and frees the tensors."""
        parts, self._parts = self._parts, []
        return {Path(part.path): part.write() for part in parts}


def write_indexes(ranks: Sequence[Mapping[Path, Written]]) -> dict[Path, str]:
    """Completes what all the ranks have written. Returns the fingerprints of the files."""
    files: dict[Path, str] = {}
    for folder, first in ranks[0].items():
        assert first.index
        dcp.FileSystemWriter(folder).finish(first.index, [rank[folder].entries for rank in ranks])
        files[folder / ".metadata"] = fingerprint(folder / ".metadata")
        for rank in ranks:
            files |= rank[folder].fingerprints
    return files


class _Deferred(dcp.FileSystemWriter):
    """Goes through `dcp.save`, and only keeps what it is told to write."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, per_thread_copy_ahead=0)  # Or it would use CUDA, perhaps while a graph is captured.
        self.tensors: dict[MetadataIndex, Tensor] = {}
        self._plan = SavePlan([])
        self._index: Metadata | None = None

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        self._plan = plan
        for item in plan.items:
            tensor = planner.resolve_data(item)
            assert isinstance(tensor, Tensor)
            self.tensors[item.index] = tensor.detach()
        nothing: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        nothing.set_result([])
        return nothing

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        self._index = metadata

    def write(self) -> Written:
        folder = Path(self.path)
        try:
            entries = super().write_data(self._plan, _Given(self.tensors)).wait()
            files = {path: fingerprint(path) for path in folder.glob(f"{self._plan.storage_data.prefix}*")}
        except (OSError, RuntimeError) as error:
            raise LockstepError(f"Cannot write {folder}. {first_cause(error)}") from None
        finally:
            self.tensors.clear()
        return Written(entries, files, self._index)


class _Given(dcp.DefaultSavePlanner):
    def __init__(self, tensors: Mapping[MetadataIndex, Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._tensors[index]


def _planned(shard: TrainedShard, content: str, folder: Path) -> _Deferred:
    state = live_state(shard, content)
    if content == "model":  # Buffers never change, but an export needs them.
        state |= {BUFFER_PREFIX + name: buffer for name, buffer in shard.stored_buffers()}
    part = _Deferred(folder)
    try:
        dcp.save(state, storage_writer=part)
    except CheckpointException as error:
        raise LockstepError(f"Cannot write {folder}. {first_cause(error)}") from None
    return part
