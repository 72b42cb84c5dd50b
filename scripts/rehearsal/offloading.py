"""Trains with parked weights and moments, on a stream whose copies are made only when the host waits for them.

So a tensor that is read before its copy was waited for spoils the update. The rank is one of three, whose shards FSDP
has to pad.
"""

import dataclasses
from collections.abc import Iterator
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from configs.compose import load_config
from configs.roles import roles_of
from configs.sections import ACTOR, MODEL
from scripts.rehearsal.cuda_stand_ins import LateStream, late_copies
from scripts.rehearsal.findings import Finding
from scripts.rehearsal.ppo import FAST_PATHS, batch_of
from trainer.learning.plan import actor_terms
from workers.checks.offloading import check_offloading
from workers.cluster.devices.device import Device
from workers.model.loading import choose_attention
from workers.model.networks import PolicyNetwork
from workers.parallel.dims import ParallelDims
from workers.parallel.sharded import local
from workers.tokens.columns import ADVANTAGES
from workers.training import streaming
from workers.training.building import shard_network
from workers.training.objective import Objective
from workers.training.policy_losses import LOSSES
from workers.training.shard import TrainedShard
from workers.training.storage import STATES, live_state

_RANKS = 3
_OFFLOADING = [f"{ACTOR}.fsdp_config.{kind}_offload=true" for kind in ("param", "optimizer")]
_STREAMING = f"{ACTOR}.fsdp_config.optimizer_streaming=true"
_MODELS = {"all weights": [], "an adapter": [f"{MODEL}.lora_rank=4"]}


def rehearse(quick: bool) -> Iterator[Finding]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=_RANKS)
    device = Device(torch.device("cpu"), torch.float32, init_device_mesh("cpu", (_RANKS,)))
    with late_copies() as stream:
        [verdict] = check_offloading(device)
        yield Finding("the start-up check", verdict.problem or "it passed", bool(verdict.problem))
        for name, overrides in list(_MODELS.items())[: 1 if quick else None]:
            expected, _ = _trained(device, overrides, stream, is_pinned=False)
            for is_pinned in (True, False):
                state, under_way = _trained(device, [*overrides, *_OFFLOADING], stream, is_pinned)
                subject = f"{'pinned' if is_pinned else 'the fall-back'}, training {name}"
                yield _compared(subject, state, expected)
                for moment, size in under_way.items() if is_pinned else ():
                    yield Finding(f"{subject}, {moment}", f"{size:,} bytes are under way", not size)
            with patch.object(streaming, "PART_PARAMETERS", 500):
                state, _ = _trained(device, [*overrides, *_OFFLOADING, _STREAMING], stream, is_pinned=True)
            yield _compared(f"a streamed optimizer, training {name}", state, expected)
    dist.destroy_process_group()


def _compared(subject: str, state: dict[str, Tensor], expected: dict[str, Tensor]) -> Finding:
    differing = sum(not torch.equal(state[key], tensor) for key, tensor in expected.items())
    figure = f"{differing} of {len(expected)} tensors differ from those without offloading"
    return Finding(subject, figure, differing > 0)


def _trained(
    device: Device, overrides: list[str], stream: LateStream, is_pinned: bool
) -> tuple[dict[str, Tensor], dict[str, int]]:
    """The state after three steps, and the bytes that were still travelling at two moments of the last."""
    config = load_config(overrides)
    role = roles_of(config)[0]
    torch.manual_seed(0)
    widths = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
    shape = transformers.AutoConfig.for_model(
        "qwen2", vocab_size=50, num_hidden_layers=2, tie_word_embeddings=True, **widths
    )
    model = transformers.AutoModelForCausalLM.from_config(shape).eval()
    paths = dataclasses.replace(FAST_PATHS, pinned_offload=is_pinned)
    choose_attention(model, paths)
    network = PolicyNetwork(model, {}, paths, role.temperature, with_entropy=True)
    shard = shard_network(device, network, role, ParallelDims(role.layout, _RANKS), pad_id=0)
    assert isinstance(shard, TrainedShard)

    under_way: dict[str, int] = {}

    def note(moment: str) -> None:
        under_way.setdefault(moment, stream.bytes_under_way)

    def watch(layer: torch.nn.Module, inputs: object, output: Tensor) -> None:
        note("after the first layer")
        output.register_hook(lambda _: note("in the backward pass"))

    shard.sharded.layers[0].register_forward_hook(watch)
    actor = config.actor_rollout_ref.actor
    objective = Objective(actor_terms(actor, config.algorithm.rollout_correction, LOSSES["vanilla"]), actor)
    batch = batch_of([5, 7, 3], prompt_length=6)
    batch = objective.prepare(batch.with_columns({ADVANTAGES: np.linspace(-1, 2, batch.num_actions)}))
    for _ in range(3):
        shard.rest()
        under_way.clear()
        shard.update([batch], objective, 0.01)
    shard.rest()
    state = {name: tensor for content in STATES for name, tensor in live_state(shard, content).items()}
    return {name: local(each) if each.dim() else each for name, each in state.items()}, under_way
