"""Stands where Ray would be. The shards and the checks are real."""

from workers.checks.startup import StartupChecks
from workers.model.loading import CRITIC_KEY, POLICY_KEY, open_critic, open_language_model
from workers.training import building


class Held:
    size = 1

    def __init__(self, name, shard):
        self.name, self.shard = name, shard

    def call(self, function, *args):
        return [function(self.shard, *args)]

    def call_on(self, rank, function, *args):
        return self.call(function, *args)[rank]


class InProcess:
    """A pool of one device."""

    size = 1

    def __init__(self, device):
        self.devices = Held("device", device)
        self.dtype, self.first_rank_by_kind = str(device.dtype), {device.kind: 0}

    def host(self, name, factory, *args):
        return Held(name, factory(self.devices.shard, *args))


def build_actor(device, spec):
    """With the paths that its architecture allows."""
    model = spec.config.actor_rollout_ref.model
    allowed = StartupChecks().of_model(InProcess(device), open_language_model, model, POLICY_KEY, spec.max_length)
    return building.build_actor(device, spec, allowed)


def build_critic(device, spec):
    model = spec.config.critic.model
    allowed = StartupChecks().of_model(InProcess(device), open_critic, model, CRITIC_KEY, spec.max_length)
    return building.build_critic(device, spec, allowed)
