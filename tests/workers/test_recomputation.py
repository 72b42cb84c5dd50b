"""The plan chooses how many layers are recomputed from the memory that it finds, so the choice must not show."""

import dataclasses

import numpy as np
import pytest
import torch

from tests.support.in_process import build_actor
from tests.support.objectives import policy_sum, update_in_one_pass
from tests.support.ranks import gradients
from tests.support.sessions import config_with
from workers.tokens.batch import TokenBatch

BATCH = TokenBatch.of([[2, 9, 8, 7, 6, 5, 11]] * 2, [[10, 11, 12, 13, 1], [10, 30, 21]], [[1] * 5, [1] * 3], [0, 0])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("qwen3", torch.float32),
        pytest.param("qwen3", torch.bfloat16, marks=pytest.mark.slow),  # With FSDP.
        pytest.param("qwen3_next", torch.float32, marks=pytest.mark.slow),
    ],
)
def test_the_update_has_the_same_bits_however_many_layers_are_recomputed(name, dtype, tiny_model, device):
    def update_with(count):
        config = config_with({"model.path": tiny_model(name), "model.recomputed_layers": count})
        actor, runs = build_actor(dataclasses.replace(device, dtype=dtype), config), []
        for index, layer in enumerate(actor.sharded.layers):
            layer.input_layernorm.register_forward_hook(lambda *_, index=index: runs.append(index))
        update_in_one_pass(actor, policy_sum(BATCH, config.actor_rollout_ref.actor, np.linspace(-1, 2, 8)), 0.01)
        depth = len(actor.sharded.layers)
        assert sorted(runs[depth:]) == list(range(depth))[:count]
        return gradients(actor)

    of_all = update_with(None)
    for count in (0, 1):
        torch.testing.assert_close(update_with(count), of_all, rtol=0, atol=0)
