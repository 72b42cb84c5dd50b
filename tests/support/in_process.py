"""Stands where Ray would be. The shards and the checks are real."""

from configs.replicas import PoolShape
from configs.roles import roles_of
from workers.checks.startup import StartupChecks
from workers.cluster.processes.threads import in_thread
from workers.parallel.dims import ParallelDims
from workers.roles.roster import Roles, allowed_fast_paths
from workers.training.building import build_shard


class Held:
    size = 1

    def __init__(self, name, shard):
        self.name, self.shard, self.resident = name, shard, shard

    def call(self, function, *args):
        return [function(self.shard, *args)]

    def call_on(self, rank, function, *args):
        return self.call(function, *args)[rank]

    def start_aside(self, function):
        return [in_thread(lambda: function(self.shard))]


class InProcess:
    """A pool of one device."""

    size = 1
    device_type = "cpu"
    shape = PoolShape(1, 1, "trainer")

    def __init__(self, device):
        self.devices = Held("device", device)
        self.dtype, self.first_rank_by_kind = str(device.dtype), {device.kind: 0}

    def host(self, name, factory, *args):
        return Held(name, factory(self.devices.shard, *args))


def start_roles(config, pool, max_length=64):
    return Roles.start(roles_of(config), lambda _: pool, max_length, pad_id=0)


def build_actor(device, config, max_length=64):
    return _build(device, "actor", config, max_length)


def build_critic(device, config, max_length=64):
    return _build(device, "critic", config, max_length)


def _build(device, name, config, max_length):
    """With the paths that its architecture allows."""
    [spec] = [role for role in roles_of(config) if role.name == name]
    allowed = allowed_fast_paths(spec, InProcess(device), StartupChecks(), max_length)
    return build_shard(device, spec, ParallelDims(spec.layout, 1), allowed, pad_id=0)
