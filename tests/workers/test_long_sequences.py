"""The memory of one update on a very long sequence: with context parallelism, and with activations on the host."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from configs.roles import roles_of
from tests.support.models import tiny_config
from tests.support.objectives import policy_sum
from tests.support.sessions import config_with
from workers.roles.roster import Roles
from workers.tokens.batch import TokenBatch
from workers.training.activations import offloading

LENGTH = 131072


def added_megabytes(pool, folder):
    """To the resident memory of the rank that gains most, and the update's result."""

    def megabytes(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    def forget_peak(device):
        Path("/proc/self/clear_refs").write_text("5")
        return megabytes("VmRSS")

    def update(length):
        tokens = np.random.default_rng(0).integers(5, 40, length)
        batch = TokenBatch.of([tokens[:8]], [tokens[8:]], [[1] * (length - 8)], [0])
        batch, objective = policy_sum(batch, config.actor_rollout_ref.actor, np.linspace(-1, 2, length - 8))
        return actor.update(batch, np.arange(1), objective, 0.0)

    settings = {"model.path": folder, "actor.ulysses_sequence_parallel_size": pool.size}
    config = config_with(settings | {"algorithm.adv_estimator": "grpo"})
    actor = Roles.start(roles_of(config), lambda _: pool, LENGTH, pad_id=0).actor
    update(64)
    before = pool.devices.call(forget_peak)
    result = update(LENGTH)
    return max(np.subtract(pool.devices.call(lambda _: megabytes("VmHWM")), before)), result


@pytest.mark.slow
def test_four_context_parallel_ranks_each_need_about_a_quarter(cpu_pool, tmp_path):
    """One layer attends to the whole sequence, and one to a window. `-rP` prints the figures."""
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "head_dim": 8, "max_position_embeddings": LENGTH}
    transformers.AutoModelForCausalLM.from_config(tiny_config("gemma3", **sizes)).save_pretrained(tmp_path)
    (of_one, alone), (of_four, split) = (added_megabytes(cpu_pool(size), tmp_path) for size in (1, 4))
    print(f"One device adds {of_one:.0f} MB, and each of four at most {of_four:.0f} MB: {of_four / of_one:.2f}.")
    assert of_four <= 0.35 * of_one
    assert split.metrics == pytest.approx(alone.metrics, rel=1e-3)


@pytest.mark.parametrize("recomputes", [False, True])
def test_offloading_sends_a_layers_activations_to_the_host_and_leaves_its_weights(recomputes, monkeypatch):
    """On `meta`, since the host is a CPU's own device."""
    layer = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2)).to("meta")
    if recomputes:
        forward = layer.forward
        layer.forward = lambda inputs: torch.utils.checkpoint.checkpoint(forward, inputs, use_reentrant=False)
    copied = []
    monkeypatch.setattr(torch.Tensor, "copy_", lambda to, of, **_: copied.append((to.device.type, of.shape)) or to)
    inputs = torch.empty(7, 3, device="meta", requires_grad=True)
    offloading(layer)(inputs).sum().backward()
    assert set(copied) == {("cpu", (7, 3))} | (set() if recomputes else {("cpu", (7, 5))})
    assert inputs.grad.is_meta and all(each.grad.is_meta for each in layer.parameters())
