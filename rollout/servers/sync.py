"""Moves the actor's weights to the servers, a bucket at a time and never through the driver."""

import uuid
from collections.abc import Iterator

from rollout.servers.dialect import ServerSpec
from rollout.servers.fleet import Fleet
from rollout.servers.plugins.lockstep_transport import Sender, Ticket
from workers.cluster.device import Device
from workers.cluster.runtime import scratch_folder
from workers.training.buckets import BucketStream, StoredBucket, restore, stored_buckets
from workers.training.roles import TrainedRole


def sender_of(rank: int, transport: str, devices_per_node: int) -> int:
    """Which rank feeds the server worker on this rank's device. NCCL cannot join a GPU to itself."""
    node, place = divmod(rank, devices_per_node)
    return node * devices_per_node + (place + (transport == "nccl")) % devices_per_node


class _Feeder:
    """On each device of the servers' pool. One that has a server worker to feed offers it each bucket."""

    def __init__(self, device: Device, spec: ServerSpec, transport: str, senders: set[int]) -> None:
        channel, self._device = scratch_folder() / f"weights-{uuid.uuid4().hex}", device
        self._sender = Sender(transport, channel, spec.config.server_timeout) if device.rank in senders else None

    def offer_next(self, stream: BucketStream) -> Ticket | None:
        self.release()
        bucket = stream.next()
        return self._sender.offer(bucket) if self._sender and bucket else None

    def offer_stored(self, bucket: StoredBucket) -> Ticket | None:
        self.release()
        return self._sender.offer(restore(bucket, self._device.torch_device)) if self._sender else None

    def release(self) -> None:
        if self._sender:
            self._sender.release()


class WeightSync:
    def __init__(self, fleet: Fleet, actor: TrainedRole) -> None:
        self._fleet, self._actor, pool, spec, transport = fleet, actor, fleet.pool, fleet.spec, fleet.transport
        self._senders = [[sender_of(rank, transport, pool.devices_per_node) for rank in ranks] for ranks in fleet.ranks]
        self._feeders = pool.host("weight feeder", _Feeder, spec, transport, {s for own in self._senders for s in own})
        size = spec.config.checkpoint_engine.update_weights_bucket_megabytes * 2**20
        self._stream = actor.pool.host(
            "weight stream", BucketStream, actor.shards.resident, spec.dtype, size, True, spec.unties_head
        )

    def run(self, version: str) -> None:
        """The servers' caches come back last, when the actor has offloaded and freed the buckets."""
        fleet, dialect = self._fleet, self._fleet.dialect
        fleet.tell_all(dialect.begin_update(fleet.asleep))
        for offers in self._offers():
            tickets = {rank: ticket for rank, ticket in enumerate(offers) if ticket}
            fleet.tell_each([dialect.load_bucket([tickets[rank] for rank in ranks]) for ranks in self._senders])
        self._actor.rest()
        fleet.tell_all(dialect.finish_update(version, fleet.asleep))
        fleet.asleep = False

    def _offers(self) -> Iterator[list[Ticket | None]]:
        if self._fleet.pool is self._actor.pool:
            while any(offers := self._feeders.call(_Feeder.offer_next, self._stream.resident)):
                yield offers
            return
        for bucket in stored_buckets(self._stream):
            yield self._feeders.call(_Feeder.offer_stored, bucket)
        self._feeders.call(_Feeder.release)
