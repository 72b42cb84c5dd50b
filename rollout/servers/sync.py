"""Moves the actor's weights to the servers, a bucket at a time and never through the driver."""

import uuid
from collections.abc import Iterator
from pathlib import Path

import torch

from rollout.servers.dialect import ServerSpec
from rollout.servers.fleet import Fleet
from rollout.servers.plugins.lockstep_transport import Sender, Ticket
from workers.cluster.device import Device
from workers.cluster.host import scratch_folder
from workers.training.buckets import NamedTensors, weight_buckets
from workers.training.roles import TrainedRole
from workers.training.shard import ModelShard


def sender_of(rank: int, transport: str, devices_per_node: int) -> int:
    """Which trainer rank feeds the server worker on this rank's device. NCCL cannot join a GPU to itself."""
    node, place = divmod(rank, devices_per_node)
    return node * devices_per_node + (place + (transport == "nccl")) % devices_per_node


class _RankStream:
    """Every rank gathers each bucket. One that has a server worker to feed offers it."""

    def __init__(self, device: Device, actor: ModelShard, spec: ServerSpec, transport: str, senders: set[int]) -> None:
        self._actor, self._spec = actor, spec
        channel: Path = scratch_folder() / f"weights-{uuid.uuid4().hex}"
        self._sender = Sender(transport, channel, spec.config.server_timeout) if device.rank in senders else None
        self._buckets: Iterator[NamedTensors] | None = None

    def offer_next(self) -> Ticket | None:
        """None from every rank after the last bucket. The call after that starts the next sync."""
        if self._sender:
            self._sender.release()
        if self._buckets is None:
            size = self._spec.config.checkpoint_engine.update_weights_bucket_megabytes * 2**20
            self._buckets = weight_buckets(self._actor, getattr(torch, self._spec.dtype), size, self._spec.unties_head)
        if (bucket := next(self._buckets, None)) is None:
            self._buckets = None
        return self._sender.offer(bucket) if self._sender and bucket else None


class WeightSync:
    def __init__(self, fleet: Fleet, actor: TrainedRole) -> None:
        self._fleet, self._actor, pool, transport = fleet, actor, fleet.pool, fleet.transport
        self._senders = [[sender_of(rank, transport, pool.devices_per_node) for rank in ranks] for ranks in fleet.ranks]
        senders = {sender for server in self._senders for sender in server}
        self._streams = pool.host("weight stream", _RankStream, actor.shards.resident, fleet.spec, transport, senders)

    def run(self, version: str) -> None:
        """The servers' caches come back last, when the actor has offloaded and freed the buckets."""
        fleet, dialect = self._fleet, self._fleet.dialect
        fleet.tell_all(dialect.begin_update(fleet.asleep))
        while tickets := {rank: own for rank, own in enumerate(self._streams.call(_RankStream.offer_next)) if own}:
            fleet.tell_each([dialect.load_bucket([tickets[rank] for rank in ranks]) for ranks in self._senders])
        self._actor.rest()
        fleet.tell_all(dialect.finish_update(version, fleet.asleep))
        fleet.asleep = False
