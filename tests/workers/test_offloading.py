"""Parked weights and moments, on a stream whose copies arrive as late as they may."""

import dataclasses

import numpy as np
import pytest
import torch

from scripts.rehearsal.cuda_stand_ins import LateStream, late_copies
from tests.support.in_process import InProcess, start_roles
from tests.support.objectives import policy_sum, update_in_one_pass
from tests.support.ranks import weights
from tests.support.sessions import config_with
from workers.checks.verdict import Part, failed_parts
from workers.tokens.batch import TokenBatch
from workers.training import streaming
from workers.training.snapshot import Snapshot, write_indexes
from workers.training.storage import STATES, load_state

BATCH = TokenBatch.of([[2, 9, 8, 7, 6, 5, 11]] * 2, [[10, 11, 12, 13, 1], [10, 30, 21]], [[1] * 5, [1] * 3], [0, 0])


@pytest.mark.parametrize("is_faulty", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_offloading_changes_no_bit_and_a_faulty_stream_is_avoided(is_faulty, tiny_model, device, monkeypatch):
    def trained(offloads):
        settings = {f"actor.fsdp_config.{kind}_offload": offloads for kind in ("param", "optimizer")}
        config = config_with({"model.path": tiny_model(), "algorithm.adv_estimator": "grpo"} | settings)
        roles = start_roles(config, InProcess(dataclasses.replace(device, dtype=torch.bfloat16)))  # With FSDP.
        actor = roles.actor.shards.shard
        for _ in range(2):
            update_in_one_pass(actor, policy_sum(BATCH, config.actor_rollout_ref.actor, np.linspace(-1, 2, 8)), 0.01)
            actor.rest()
        return weights(actor), failed_parts(roles.checks.verdicts)

    expected, _ = trained(offloads=False)
    if is_faulty:
        monkeypatch.setattr(LateStream, "wait_stream", lambda *_: None)
    with late_copies() as stream:
        ours, failed = trained(offloads=True)
    assert failed == ({Part.PINNED_OFFLOAD} if is_faulty else set())
    assert (stream.copies_made > 50) != is_faulty
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def test_a_streamed_optimizer_has_one_part_on_the_device_and_resumes_with_the_same_bits(
    tiny_model, device, monkeypatch, tmp_path
):
    def start(streams):
        settings = {"model.path": tiny_model(), "algorithm.adv_estimator": "grpo"}
        config = config_with(settings | {"actor.fsdp_config.optimizer_streaming": streams})
        actor = start_roles(config, InProcess(dataclasses.replace(device, dtype=torch.bfloat16))).actor.shards.shard
        return actor, policy_sum(BATCH, config.actor_rollout_ref.actor, np.linspace(-1, 2, 8))

    def count_stepped(optimizer, *_):
        stepped.append(sum(each.numel() for each in optimizer.param_groups[0]["params"] if each.grad is not None))

    plain, objective = start(streams=False)
    for _ in range(3):
        update_in_one_pass(plain, objective, 0.01)
    sizes = [each.numel() for each in plain.sharded.trained_parameters().values()]
    monkeypatch.setattr(streaming, "PART_PARAMETERS", max(sizes))
    stepped = []
    with late_copies():
        first, _ = start(streams=True)
        first.optimizer.register_step_pre_hook(count_stepped)
        for _ in range(2):
            update_in_one_pass(first, objective, 0.01)
        write_indexes([Snapshot(first.device, first, tmp_path, STATES, 1).write()])
        resumed, _ = start(streams=True)
        load_state(resumed, tmp_path, STATES)
        update_in_one_pass(resumed, objective, 0.01)
    assert max(stepped) <= max(sizes) and sum(stepped) == 2 * sum(sizes)
    torch.testing.assert_close(weights(resumed), weights(plain), rtol=0, atol=0)
