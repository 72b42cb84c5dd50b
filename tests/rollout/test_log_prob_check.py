"""The embedded engine's log-prob check. That of the servers is in the contract suite."""

import contextlib

import pytest
import torch

from configs.errors import LockstepError
from configs.roles import roles_of
from tests.support import ranks
from tests.support.command import toy_settings
from tests.support.engines import start_models
from tests.support.inputs import inputs_with
from tests.support.sessions import config_with
from workers.cluster.pools import Pools

PLACES = {
    "colocated": {"trainer.n_gpus_per_node": 2, "actor.fsdp_config.param_offload": True},
    "own pool": {"trainer.n_gpus_per_node": 1, "rollout.enable_resource_pool": True},
}


@pytest.fixture(params=["colocated", pytest.param("own pool", marks=pytest.mark.slow)])
def started(request, local_ray, tiny_model, tmp_path):
    config = config_with({**toy_settings(tmp_path, tiny_model()), **PLACES[request.param]})
    with contextlib.ExitStack() as stack:
        pools = Pools(config.trainer, roles_of(config), config.actor_rollout_ref.nccl_timeout, stack, local_ray)
        pools.connect()
        roles, engine = start_models(config, inputs_with(config), pools, stack)
        yield roles.actor, engine


def ignore_new_weights(replica, is_faulty):
    if is_faulty:
        for parameter in replica.model.parameters():
            parameter.data = parameter.data.clone()
        replica._take = list


def scale_hidden_states(replica, factor):
    """Stands for a decoder whose arithmetic is wrong."""
    replica.model.model.norm.register_forward_hook(lambda module, inputs, output: torch.mul(output, factor))


def test_the_first_two_syncs_catch_a_replica_that_computes_wrongly_or_stays_stale(started):
    actor, engine = started
    replicas = engine._replicas
    last = replicas.size - 1
    healthy = [1.0] * last

    replicas.scatter(scale_hidden_states, [*healthy, 16.0])
    with pytest.raises(LockstepError, match=f"sync 1, the log-probs of embedded replica {last} .*max_log_prob_gap"):
        engine.sync_weights()
    replicas.scatter(scale_hidden_states, [*healthy, 1 / 16])
    engine.wake()
    engine.check_log_probs()

    replicas.scatter(ignore_new_weights, [rank == 0 for rank in range(replicas.size)])
    actor.shards.call(lambda shard: shard.wake())
    actor.shards.call(ranks.add_noise, ".", 0.2)
    with pytest.raises(LockstepError, match="sync 2, the log-probs of embedded replica 0 "):
        engine.sync_weights()

    engine.sync_weights()  # The third is not checked.


def spoil_routes(replica, layer_without):
    """All become those of the next expert, or one layer's are lost."""

    def on_host(routes, on_host=replica._recorder.on_host):
        routes = on_host(routes)
        if layer_without is None:
            return (routes + 1) % 4
        routes[..., layer_without, :] = -1
        return routes

    replica._recorder.on_host = on_host


@pytest.mark.parametrize(("layer", "message"), [(None, "differ from the actor's"), (1, "no routes for layer 1")])
def test_it_catches_routes_that_are_wrong_or_missing(layer, message, local_ray, tiny_model, tmp_path):
    config = config_with(toy_settings(tmp_path, tiny_model("mixtral")) | {"actor.router_replay.mode": "R3"})
    with contextlib.ExitStack() as stack:
        pools = Pools(config.trainer, roles_of(config), config.actor_rollout_ref.nccl_timeout, stack, local_ray)
        pools.connect()
        _, engine = start_models(config, inputs_with(config), pools, stack)
        engine.sync_weights()
        engine._replicas.call(spoil_routes, layer)
        with pytest.raises(LockstepError, match=message):
            engine.check_log_probs()
