"""Runs steps through the real command, and recomputes each from its dump with plain padded `transformers` code."""

import pytest
import torch
from transformers import AutoModelForTokenClassification

from tests.support import plain
from tests.support.command import read_lines, read_metrics, read_tensors, run_command, toy_settings
from tests.support.models import EOS_IDS, load_plain

RATE, TEMPERATURE, GAMMA, LAM, STEPS = 1e-3, 0.8, 0.9, 0.8, 2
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
    "ppo": PPO,
    "ppo-two-devices": {**PPO, **TWO_DEVICES, "actor.ppo_micro_batch_size_per_gpu": 2, "actor.use_dynamic_bsz": False},
    "grpo": {**GRPO, "actor.ppo_micro_batch_size_per_gpu": 1, "model.enable_gradient_checkpointing": False},
    "grpo-two-devices": {
        **GRPO,
        **TWO_DEVICES,
        "actor.ppo_max_token_len_per_gpu": 45,
        "actor.use_kl_loss": True,
        "actor.kl_loss_coef": 0.5,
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
            run_command(folder, {**toy_settings(folder, tiny_model()), **COMMON, **RUNS[name]})
            folders[name] = folder
        return folders[name]

    return folder_of


class Replay:
    """One role in plain torch, started from the run's own state before the step."""

    def __init__(self, role, model, run_folder, step):
        self.role, self.model, self.after = role, model, run_folder / f"global_step_{step}" / role
        self.optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0.01)
        self.weights_before = {name: tensor.detach().clone() for name, tensor in model.named_parameters()}
        self.momentum_before = {name: torch.zeros_like(tensor) for name, tensor in model.named_parameters()}
        self.losses, self.norms = [], []
        if step > 1:
            saved = read_tensors(run_folder / f"global_step_{step - 1}" / role / "optimizer")
            self.momentum_before = self._saved_momentum(saved)
            for name, parameter in model.named_parameters():
                kinds = ("step", "exp_avg", "exp_avg_sq")
                self.optimizer.state[parameter] = {kind: saved[self._key(name, kind)].clone() for kind in kinds}

    def _key(self, name, kind):
        return f"model.{name}.{kind}" if self.role == "actor" else f"{name}.{kind}"

    def _saved_momentum(self, saved):
        return {name: saved[self._key(name, "exp_avg")] for name in self.weights_before}

    def step(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.losses.append(loss.item())
        self.norms.append(torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0).item())
        self.optimizer.step()

    def assert_matches(self, metrics, kind):
        updates, parameters = len(self.losses), dict(self.model.named_parameters())
        assert metrics[f"{self.role}/loss"] == pytest.approx(sum(self.losses) / updates, rel=1e-4, abs=2e-6)
        assert metrics[f"{self.role}/grad_norm"] == pytest.approx(sum(self.norms) / updates, rel=1e-4)

        # What a step adds to AdamW's momentum is its clipped gradient times 0.1 (with several updates, a mix of them).
        def gradients(momentum):
            return {name: (momentum[name] - 0.9**updates * self.momentum_before[name]) * 10 for name in momentum}

        ours = self._saved_momentum(read_tensors(self.after / "optimizer"))
        theirs = {name: self.optimizer.state[parameter]["exp_avg"] for name, parameter in parameters.items()}
        plain.assert_tensors_agree(gradients(ours), gradients(theirs), 1e-4 if updates == 1 else 1e-3)

        def moves(weights):
            return {name: tensor.detach() - self.weights_before[name] for name, tensor in weights.items()}

        exported = dict(load_plain(self.after / "huggingface", kind).named_parameters())
        plain.assert_tensors_agree(moves(exported), moves(parameters), 5e-3)


def models_before(step, run_folder, initial, with_critic):
    folders = [run_folder / f"global_step_{step - 1}" / role / "huggingface" for role in ("actor", "critic")]
    actor, critic = load_plain(folders[0] if step > 1 else initial), None
    if with_critic and step > 1:
        critic = load_plain(folders[1], AutoModelForTokenClassification)
    elif with_critic:
        critic = AutoModelForTokenClassification.from_pretrained(initial, num_labels=1).eval()
        critic.score.weight.data.zero_(), critic.score.bias.data.zero_()
    return actor, critic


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
