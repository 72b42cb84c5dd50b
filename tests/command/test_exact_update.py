"""Runs steps through the real command, and recomputes each from its dump with plain padded `transformers` code."""

import pytest
import torch

from tests.support import plain
from tests.support.command import read_lines, read_metrics, run_command, run_warm, toy_settings
from tests.support.models import EOS_IDS, load_plain
from tests.support.replay import RATE, Replay, models_before

TEMPERATURE, GAMMA, LAM, STEPS = 0.8, 0.9, 0.8, 2
COMMON = {
    "actor.optim.lr": RATE,
    "rollout.temperature": TEMPERATURE,
    "trainer.total_training_steps": STEPS,
    "trainer.save_freq": 1,
    "actor.checkpoint.save_contents": "[model,optimizer,extra,hf_model]",
}
PPO = {
    "critic.optim.lr": RATE,
    "critic.checkpoint.save_contents": "[model,optimizer,extra,hf_model]",
    "algorithm.gamma": GAMMA,
    "algorithm.lam": LAM,
    "algorithm.use_kl_in_reward": True,
    "algorithm.kl_ctrl.kl_coef": 0.3,
    "actor.entropy_coeff": 0.02,
}
GRPO = {"algorithm.adv_estimator": "grpo"}
TWO_DEVICES = {"trainer.n_gpus_per_node": 2}
RUNS = {
    "ppo": {**PPO, "model.recomputed_layers": 1, "critic.model.recomputed_layers": 2},
    "ppo-two-devices": {**PPO, **TWO_DEVICES, "actor.ppo_micro_batch_size_per_gpu": 2, "actor.use_dynamic_bsz": False},
    "grpo": {**GRPO, "actor.ppo_micro_batch_size_per_gpu": 1, "model.enable_gradient_checkpointing": False},
    "grpo-two-devices": {
        **GRPO,
        **TWO_DEVICES,
        "actor.ppo_max_token_len_per_gpu": 45,
        "actor.use_kl_loss": True,
        "actor.kl_loss_coef": 0.5,
        "model.recomputed_layers": 2,
        "actor.fsdp_config.param_offload": True,
        "actor.fsdp_config.optimizer_offload": True,
        "ref.fsdp_config.param_offload": True,
    },
    "ppo-mini-batches-and-epochs": {
        **PPO,
        **TWO_DEVICES,
        "algorithm.use_kl_in_reward": False,
        "actor.ppo_mini_batch_size": 2,
        "actor.ppo_epochs": 2,
        "actor.clip_ratio": 0.05,
        "critic.cliprange_value": 0.02,
    },
}


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory):
    folders = {}

    def folder_of(name):
        if name not in folders:
            folder = tmp_path_factory.mktemp(name)
            run = run_command if name == "ppo" else run_warm
            run(folder, {**toy_settings(folder, tiny_model()), **COMMON, **RUNS[name]})
            folders[name] = folder
        return folders[name]

    return folder_of


@pytest.mark.parametrize("step", range(1, STEPS + 1))
@pytest.mark.parametrize("name", RUNS)
def test_a_step_equals_the_plain_computation(name, step, finished, tiny_model):
    settings, folder = RUNS[name], finished(name)
    lines, metrics = read_lines(folder / "rollouts" / f"{step}.jsonl"), read_metrics(folder / "run")[step]
    batch = plain.Padded.of([line["prompt_ids"] for line in lines], [line["response_ids"] for line in lines])
    mask, is_ppo = batch.mask, "critic.optim.lr" in settings
    actor, critic = models_before(step, folder / "run", tiny_model(), is_ppo)
    with torch.no_grad():
        old, _ = plain.log_probs_and_entropy(actor, batch, TEMPERATURE)
        ref, _ = plain.log_probs_and_entropy(load_plain(tiny_model()), batch, TEMPERATURE)
        old_values = plain.values_of(critic, batch) if is_ppo else None
    sampled = torch.tensor([value for line in lines for value in line["rollout_log_probs"]])
    torch.testing.assert_close(sampled, old[mask > 0], atol=1e-4, rtol=0)
    assert metrics["training/rollout_probs_diff_max"] < 1e-4

    rewards = plain.last_token_rewards([line["score"] for line in lines], mask)
    if settings.get("algorithm.use_kl_in_reward"):
        rewards -= 0.3 * (old - ref) * mask
    assert metrics["critic/rewards/mean"] == pytest.approx(rewards.sum(1).mean().item(), abs=1e-4)
    if is_ppo:
        advantages, returns = plain.gae(rewards, old_values, mask, GAMMA, LAM)
    else:
        groups = [line["uid"].rsplit("_", 2)[0] for line in lines]
        advantages = torch.tensor(plain.grpo([line["score"] for line in lines], groups))[:, None] * mask

    size, clip = settings.get("actor.ppo_mini_batch_size", 5) * 3, settings.get("actor.clip_ratio", 0.2)
    parts = [slice(start, start + size) for start in range(0, len(lines), size)] * settings.get("actor.ppo_epochs", 1)
    replay = Replay("actor", actor, folder / "run", step)
    for rows in parts:
        log_probs, entropy = plain.log_probs_and_entropy(actor, batch.rows(rows), TEMPERATURE)
        losses = plain.policy_losses(log_probs, old[rows], advantages[rows], clip, clip)
        losses = losses - settings.get("actor.entropy_coeff", 0) * entropy
        losses = losses + settings.get("actor.kl_loss_coef", 0) * plain.k3(log_probs, ref[rows])
        replay.step(plain.aggregate(losses, mask[rows]))
    replay.assert_matches(metrics, type(actor))
    if is_ppo:
        replay, clip = Replay("critic", critic, folder / "run", step), settings.get("critic.cliprange_value", 0.5)
        for rows in parts:
            values = plain.values_of(critic, batch.rows(rows))
            replay.step(plain.aggregate(plain.value_losses(values, old_values[rows], returns[rows], clip), mask[rows]))
        replay.assert_matches(metrics, type(critic))


def test_the_runs_reach_the_branches_that_they_are_meant_to(finished):
    clipping = read_metrics(finished("ppo-mini-batches-and-epochs") / "run")[2]
    assert clipping["actor/pg_clipfrac"] > 0 and clipping["critic/vf_clipfrac"] > 0
    assert read_metrics(finished("grpo") / "run")[1]["actor/zero_advantage_rows"] >= 3
    with_kl = read_metrics(finished("grpo-two-devices") / "run")[2]
    assert with_kl["actor/kl_loss"] > 1e-4 and with_kl["actor/zero_advantage_rows"] == 0


def test_one_and_two_devices_sample_the_same_tokens(finished):
    def responses(name, step):
        return [line["response_ids"] for line in read_lines(finished(name) / "rollouts" / f"{step}.jsonl")]

    assert responses("ppo", 1) == responses("ppo-two-devices", 1) == responses("grpo", 1)
    assert responses("ppo", 2) == responses("ppo-two-devices", 2) != responses("ppo", 1)


def test_a_mask_covers_exactly_the_generated_tokens_whichever_id_ends_them(finished):
    lines = [line for step in (1, 2) for line in read_lines(finished("ppo") / "rollouts" / f"{step}.jsonl")]
    for line in lines:
        *body, last = line["response_ids"]
        assert line["response_mask"] == [1] * len(line["response_ids"])
        assert not set(body) & set(EOS_IDS)
        assert line["stop_reason"] == ("completed" if last in EOS_IDS else "finish_length")
        assert last in EOS_IDS or len(body) == 13
    assert {line["response_ids"][-1] for line in lines} > set(EOS_IDS)
