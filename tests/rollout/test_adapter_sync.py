"""With an adapter, an engine that holds the last weights is sent only those that changed."""

import asyncio
import contextlib
from types import SimpleNamespace

import psutil
import pytest
import torch

from configs.roles import roles_of
from rollout.engines.servers.sync import extent_of_updates
from tests.support import plain, ranks
from tests.support.command import toy_settings
from tests.support.engines import start_models
from tests.support.in_process import build_actor
from tests.support.inputs import inputs_with
from tests.support.models import load_plain
from tests.support.processes import descendants_with_argument
from tests.support.served import save_served
from tests.support.sessions import config_with
from workers.cluster.pools import Pools
from workers.decoding.requests import Request, Sampling
from workers.training.changes import Extent

PROMPT = (2, 9, 8, 7, 20, 21)


def note_names(stream):
    take, stream.sent = stream.next, []

    def noting():
        bucket = take()
        stream.sent += [name for name, _ in bucket or ()]
        return bucket

    stream.next = noting


def noted_names(stream):
    names, stream.sent = stream.sent, []
    return names


def storage_bytes(replica):
    storages = [parameter.untyped_storage() for parameter in replica.model.parameters()]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


class Adapted:
    def __init__(self, lodging, folder, model, settings, stack):
        small = {"rollout.checkpoint_engine.update_weights_bucket_megabytes": 0.1, "trainer.max_restarts": 0}
        config = config_with({**toy_settings(folder, model), "model.lora_rank": 4, **small, **settings})
        pools = Pools(config.trainer, roles_of(config), config.actor_rollout_ref.nccl_timeout, stack, lodging)
        pools.connect()
        roles, self.engine = start_models(config, inputs_with(config), pools, stack)
        self.actor, self.model, self.runner = roles.actor, load_plain(model), stack.enter_context(asyncio.Runner())
        self.stream = getattr(self.engine, "_sync", self.engine)._stream
        self.stream.call(note_names)

    def step(self):
        """Moves the adapter and syncs. Returns the names that were sent."""
        self.actor.shards.call(ranks.add_noise, "lora_", 0.05)
        self.engine.sync_weights()
        reply = self.runner.run(self.engine.clients[0].generate(Request(PROMPT, Sampling(), 20, 1)))
        stale = self.log_probs(reply)
        self.model.load_state_dict(self.actor.shards.call(ranks.weights)[0], strict=False)  # A tied head is not named.
        assert reply.log_probs == pytest.approx(self.log_probs(reply), abs=1e-3)
        assert reply.log_probs != pytest.approx(stale, abs=1e-2)
        return self.stream.call(noted_names)[0]

    def log_probs(self, reply):
        batch = plain.Padded.of([PROMPT], [reply.token_ids])
        return plain.log_probs_and_entropy(self.model, batch)[0][batch.mask > 0].tolist()


def test_embedded_replicas_on_their_own_pool_get_only_the_adapted_weights(local_ray, tiny_model, tmp_path):
    settings = {"model.target_modules": "[q_proj,up_proj]", "rollout.enable_resource_pool": True}
    with contextlib.ExitStack() as stack:
        run = Adapted(local_ray, tmp_path, tiny_model("served"), settings, stack)
        everything = run.step()
        assert everything == [name for name, _ in run.model.named_parameters()]
        held = run.engine._replicas.call(storage_bytes)
        for _ in range(3):
            run.engine.sleep()
            assert run.step() == [name for name in everything if "q_proj" in name or "up_proj" in name]
        assert run.engine._replicas.call(storage_bytes) == held


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "name", "targets", "block"),
    [
        ("vllm", "served", "[v_proj]", ".self_attn."),
        ("sglang", "served", "[up_proj]", ".mlp."),
        ("vllm", "qwen3_moe", "[down_proj]", ".mlp."),
    ],
)
def test_a_server_gets_the_adapted_blocks_and_all_after_a_sleep_or_a_restart(
    engine, name, targets, block, server_python, local_ray, tiny_model, tmp_path
):
    """Each target is a part of something that the server fuses."""
    model = tiny_model(name) if name == "served" else save_served(name, tmp_path / "model")
    settings = {"model.target_modules": targets, "rollout.name": engine, "rollout.server_python": server_python(engine)}
    with contextlib.ExitStack() as stack:
        run = Adapted(local_ray, tmp_path, model, settings, stack)
        everything = run.step()
        blocks = [each for each in everything if block in each]
        assert 0 < len(blocks) < len(everything)
        assert [run.step(), run.step()] == [blocks, blocks]
        run.engine.sleep()
        assert [run.step(), run.step()] == [everything, blocks]
        processes = [each for each in descendants_with_argument(str(model)) if each.name() != "sh"]
        [server] = [each for each in processes if each.parent().name().startswith("ray::")]
        server.kill()
        psutil.wait_procs([server], timeout=1)
        assert run.step() == everything + blocks


@pytest.mark.parametrize(
    ("name", "targets", "block"),
    [
        ("qwen2", "[k_proj]", ".self_attn."),  # With biases.
        ("glm4_moe", "[shared_experts.up_proj]", ".1.mlp."),  # With routed experts, and a stored buffer.
    ],
)
def test_a_block_holds_all_that_a_server_may_fuse(name, targets, block, tiny_model, device):
    settings = {"model.path": tiny_model(name), "model.lora_rank": 2, "model.target_modules": targets}
    actor = build_actor(device, config_with(settings))
    ranks.add_noise(actor, "lora_", 0.1)
    everything = dict(actor.whole_weights(torch.float32))
    sent = dict(actor.whole_weights(torch.float32, extent=Extent.CHANGED_BLOCKS))
    assert list(sent) == [each for each in everything if block in each]
    assert sent and all(torch.equal(tensor, everything[each]) for each, tensor in sent.items())


@pytest.mark.parametrize(
    ("settings", "has_experts", "extent"),
    [
        ({"rollout.name": "vllm"}, True, Extent.CHANGED_BLOCKS),
        ({"rollout.name": "sglang"}, True, Extent.ALL),
        ({"rollout.name": "vllm", "rollout.quantization": "fp8"}, False, Extent.ALL),
        ({"rollout.name": "sglang", "+rollout.engine_kwargs.sglang.quantization": "fp8"}, False, Extent.ALL),
    ],
)
def test_a_server_that_may_transform_a_layer_twice_gets_everything(settings, has_experts, extent):
    settings = {key.replace("+", "+actor_rollout_ref."): value for key, value in settings.items()}
    spec = SimpleNamespace(config=config_with(settings).actor_rollout_ref.rollout, section="rollout")
    assert extent_of_updates(spec, has_experts) is extent
