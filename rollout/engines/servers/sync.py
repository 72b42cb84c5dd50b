"""Moves the actor's weights to the servers, a bucket at a time and never through the driver."""

import contextlib
import uuid
from collections.abc import Iterator, Sequence

from rollout.engines.servers.command import users_flags
from rollout.engines.servers.dialect import ServerSpec
from rollout.engines.servers.fleet import Fleet
from rollout.engines.servers.plugins.lockstep_transport import Sender, Ticket
from workers.cluster.devices.allocator import without_expandable_segments
from workers.cluster.devices.device import Device
from workers.cluster.runtime import scratch_folder
from workers.roles.handles import TrainedRole
from workers.training.bridge import Bridge, Inlet
from workers.training.buckets import BucketStream, NamedTensors
from workers.training.changes import Extent


def sender_of(rank: int, transport: str, devices_per_node: int) -> int:
    """Which rank feeds the server worker on this rank's device. NCCL cannot join a GPU to itself."""
    node, place = divmod(rank, devices_per_node)
    if transport == "nccl":
        place = (place + 1) % devices_per_node
    return node * devices_per_node + place


def extent_of_updates(spec: ServerSpec, has_experts: bool) -> Extent:
    """What a server that holds the last weights needs of the next.

    SGLang quantizes and reorders every layer after an update, and would do so twice to one that it was not sent.
    vLLM puts such a layer back as it was, but that has not been run with quantization.
    """
    config = spec.config
    is_quantized = config.quantization or any("quant" in flag for flag in users_flags(config, spec.section))
    return Extent.ALL if is_quantized or (config.name == "sglang" and has_experts) else Extent.CHANGED_BLOCKS


class _Feeder:
    """On each device of the servers' pool. One that has a server worker to feed offers it each bucket."""

    def __init__(self, device: Device, spec: ServerSpec, transport: str) -> None:
        self._device = device
        self._transport = transport
        self._timeout = spec.config.server_timeout
        self._sender: Sender | None = None

    def connect(self, senders: set[int]) -> None:
        """A channel serves one process of a server, so a restarted one needs a new channel."""
        if self._device.rank in senders:
            self._sender = Sender(self._transport, scratch_folder() / f"weights-{uuid.uuid4().hex}", self._timeout)

    def offer_next(self, stream: BucketStream | Inlet, senders: set[int]) -> Ticket | None:
        self.release()
        bucket = stream.next()
        return self._offer(bucket) if bucket and self._device.rank in senders else None

    def release(self) -> None:
        if self._sender:
            self._sender.release()

    def _offer(self, bucket: NamedTensors) -> Ticket:
        assert self._sender, "a rank that sends has been connected"
        with without_expandable_segments() if self._transport == "ipc" else contextlib.nullcontext():
            return self._sender.offer(bucket)


class WeightSync:
    def __init__(self, fleet: Fleet, actor: TrainedRole) -> None:
        self._fleet = fleet
        self._actor = actor
        pool = fleet.pool
        spec = fleet.spec
        transport = fleet.transport
        self._senders: list[list[int]] = []  # By server, in the order of its workers.
        for ranks in fleet.ranks:
            self._senders.append([sender_of(rank, transport, pool.devices_per_node) for rank in ranks])
        self._feeders = pool.host("weight feeder", _Feeder, spec, transport)
        self._feeders.call(_Feeder.connect, set().union(*self._senders))
        size = spec.config.checkpoint_engine.update_weights_bucket_megabytes * 2**20
        self._stream = actor.pool.host(
            "weight stream", BucketStream, actor.shards.resident, spec.dtype, size, True, spec.unties_head
        )
        self._bridge = None if pool is actor.pool else Bridge(actor.pool, self._stream, pool)
        self._later_extent = extent_of_updates(spec, bool(actor.expert_layers))
        self._has_sent = False

    def run(self, version: str) -> None:
        self._fleet.wait_until_usable()
        holds_weights = self._has_sent and not self._fleet.asleep
        self._send(version, range(len(self._senders)), self._later_extent if holds_weights else Extent.ALL)
        self._has_sent = True
        self._fleet.asleep = False

    def refill(self, index: int, version: str) -> None:
        """For a server that was restarted. One that sleeps gets its weights when all wake."""
        self._feeders.call(_Feeder.connect, set(self._senders[index]))
        if not self._fleet.asleep:
            self._send(version, [index], Extent.ALL)

    def _send(self, version: str, servers: Sequence[int], extent: Extent) -> None:
        """The servers' caches come back last, when the actor has offloaded and freed the buckets."""
        fleet = self._fleet
        dialect = fleet.dialect
        senders = {index: self._senders[index] for index in servers}
        self._stream.call(BucketStream.limit_to, extent)
        fleet.tell(dict.fromkeys(servers, dialect.begin_update(fleet.asleep)))
        for offers in self._offers(set().union(*senders.values())):
            tickets = {rank: ticket for rank, ticket in enumerate(offers) if ticket}
            calls = {}
            for index, ranks in senders.items():
                calls[index] = dialect.load_bucket([tickets[rank] for rank in ranks])
            fleet.tell(calls)
        self._actor.rest()
        fleet.tell(dict.fromkeys(servers, dialect.finish_update(version, fleet.asleep)))

    def _offers(self, senders: set[int]) -> Iterator[list[Ticket | None]]:
        if self._bridge is None:
            while True:
                offers = self._feeders.call(_Feeder.offer_next, self._stream.resident, senders)
                if not any(offers):
                    return
                yield offers
        for _ in self._bridge.crossings():
            yield self._feeders.call(_Feeder.offer_next, self._bridge.inlets.resident, senders)
            self._feeders.call(_Feeder.release)  # Before the next bucket takes memory.
