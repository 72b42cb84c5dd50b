"""Records a rank's collectives, and plays several ranks' records against each other."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.utils._pytree import tree_leaves

from scripts.rehearsal.meta_device import Watching

_NAMESPACES = ("c10d", "_c10d_functional")
_NOT_COLLECTIVES = ("wait_tensor", "_wrap_tensor_autograd")
# By what an operator's name holds, without underscores.
_KINDS = {
    "allgather": "all-gather",
    "reducescatter": "reduce-scatter",
    "allreduce": "all-reduce",
    "broadcast": "broadcast",
    "alltoall": "all-to-all",
}


class Call(NamedTuple):
    """It is equal on all the ranks that take part."""

    kind: str
    group: str
    ranks: tuple[int, ...]  # Of a send: the sender and the receiver.
    dtype: torch.dtype
    size: int  # In bytes, of the whole tensor: after gathering, or before scattering. An all-to-all's varies, so is 0.

    def __str__(self) -> str:
        return f"{self.kind} of {self.size:,} bytes in {self.dtype} among {len(self.ranks)} ranks (group {self.group})"


Wait = tuple[Call, ...]  # What a rank starts together, and waits for: one collective, or a batch of sends.


class _Recording(Watching):
    def __init__(self) -> None:
        super().__init__()
        self.waits: list[Wait] = []

    def run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        name = function.overloadpacket.__name__
        if function.namespace in _NAMESPACES and name not in _NOT_COLLECTIVES:
            kind = next((kind for part, kind in _KINDS.items() if part in name.replace("_", "")), name)
            group = _group_of(function, args)
            tensors = [each for each in tree_leaves((args, result)) if isinstance(each, Tensor)]
            whole = max(tensors, key=Tensor.numel)
            ranks = tuple(dist.get_process_group_ranks(group))
            size = 0 if kind == "all-to-all" else whole.nbytes
            self.waits.append((Call(kind, group.group_name, ranks, whole.dtype, size),))
        return result

    def exchange(self, operations: list[Any]) -> list[dist.Work]:
        calls = []
        for each in operations:
            ranks = (dist.get_rank(), each.peer) if each.op is dist.isend else (each.peer, dist.get_rank())
            calls.append(Call("send", each.group.group_name, ranks, each.tensor.dtype, each.tensor.nbytes))
        self.waits.append(tuple(calls))
        return []


def _group_of(function: Any, args: Sequence[Any]) -> Any:
    named = dict(zip([argument.name for argument in function._schema.arguments], args, strict=False))
    if "process_group" in named:
        return dist.ProcessGroup.unbox(named["process_group"])
    if isinstance(named["group_name"], dist.ProcessGroup):
        return named["group_name"]
    return _resolve_process_group(named["group_name"])


@contextlib.contextmanager
def recording() -> Iterator[list[Wait]]:
    with _Recording() as mode, patch.object(dist, "batch_isend_irecv", mode.exchange):
        yield mode.waits


def mismatch(records: Mapping[int, Sequence[Wait]]) -> str:
    """Where these ranks would hang, or nothing if all get to their ends.

    A call ends once every rank of it that has a record is waiting for that same call. So this finds unequal sizes,
    a missing call, and calls on two groups in opposite orders.
    """
    left = {rank: deque(map(list, waits)) for rank, waits in records.items()}

    def waiting_for(rank: int) -> list[Call]:
        return left[rank][0] if left[rank] else []

    def can_end(call: Call) -> bool:
        return all(call in waiting_for(rank) for rank in call.ranks if rank in left)

    while any(left.values()):
        ready = [call for rank in left for call in waiting_for(rank) if can_end(call)]
        if not ready:
            states = {rank: " and ".join(map(str, waiting_for(rank))) or "its end" for rank in left}
            return "; ".join(f"rank {rank} is at {state}" for rank, state in states.items())
        for rank in left.keys() & ready[0].ranks:
            left[rank][0].remove(ready[0])
            if not left[rank][0]:
                left[rank].popleft()
    return ""


def bytes_into_node(waits: Sequence[Wait], rank: int, node_size: int) -> float:
    """From other nodes, if the node's ranks all do as this one, and each collective is a ring in the order of ranks."""
    total = 0.0
    for call in itertools.chain.from_iterable(waits):
        on_node = sum(other // node_size == rank // node_size for other in call.ranks)
        if on_node == len(call.ranks):
            continue
        around_ring = (len(call.ranks) - 1) / len(call.ranks)
        share = {
            "all-gather": around_ring,
            "reduce-scatter": around_ring,
            "all-reduce": 2 * around_ring,
            "broadcast": 1,  # At most: nothing comes into the sender's node.
            "all-to-all": around_ring,
            "send": 1 if call.ranks[1] == rank else 0,
        }[call.kind]
        total += call.size * share * node_size / on_node
    return total
