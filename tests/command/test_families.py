"""Two steps of each family through the real command, recomputed from the dumps with the model's own eager forward."""

import pytest
import torch
from torch import nn

from tests.support import plain
from tests.support.command import read_lines, read_metrics, read_tensors, run_warm, toy_settings
from tests.support.models import PLAIN, load_plain

HYBRIDS = ["qwen3_next", "qwen3_5", "qwen3_5_moe", "nemotron_h", "lfm2", "lfm2_moe"]
FAMILIES = [*HYBRIDS, "gpt_oss", "gemma2", "deepseek_v3", "glm4_moe", "jamba"]
COMMON = {"trainer.total_training_steps": 2, "trainer.save_freq": 1, "actor.skip_zero_advantage": False}
COMMON |= {"actor.optim.lr": 1e-3, "actor.optim.clip_grad": 1e9}
ALGORITHMS = {
    "ppo": {"critic.optim.lr": 1e-3, "critic.optim.clip_grad": 1e9, "algorithm.gamma": 0.9, "algorithm.lam": 0.8},
    "grpo": {"algorithm.adv_estimator": "grpo"},
}
RUNS = [
    pytest.param(
        name, algorithm, marks=pytest.mark.extended if (name, algorithm) == ("qwen3_5", "grpo") else pytest.mark.slow
    )
    for name in FAMILIES
    for algorithm in ALGORITHMS
]


def network_before(step, role, run, model):
    """With its parameters named as in a checkpoint."""
    network = nn.Module()
    network.model = load_plain(model) if role == "actor" else load_plain(model).base_model
    if role == "critic":
        network.score = nn.Linear(network.model.config.hidden_size, 1)
        nn.init.zeros_(network.score.weight), nn.init.zeros_(network.score.bias)
    if step > 1:
        saved = read_tensors(run / f"global_step_{step - 1}" / role / "model")
        for name, parameter in network.named_parameters():
            parameter.data = saved[name]
    return network


def assert_gradients(step, role, run, network, losses, mask):
    """What a step adds to AdamW's momentum is a tenth of its gradient."""
    plain.aggregate(losses, mask).backward()
    moments = [read_tensors(run / f"global_step_{each}" / role / "optimizer") for each in range(1, step + 1)]
    ours, theirs = {}, {}
    for name, parameter in network.named_parameters():
        before = moments[0][f"{name}.exp_avg"] if step > 1 else 0
        ours[name] = (moments[-1][f"{name}.exp_avg"] - 0.9 * before) * 10
        theirs[name] = parameter.grad
    plain.assert_tensors_agree(ours, theirs)


@pytest.mark.parametrize(("name", "algorithm"), RUNS)
def test_log_probs_and_gradients_are_the_models_own_and_prefixes_are_shared(name, algorithm, tiny_model, tmp_path):
    model, run = tiny_model(name), tmp_path / "run"
    output = run_warm(tmp_path, toy_settings(tmp_path, model) | COMMON | ALGORITHMS[algorithm]).output
    assert "The start-up check" not in output and "one sequence at a time" not in output
    for step in (1, 2):
        lines = read_lines(tmp_path / "rollouts" / f"{step}.jsonl")
        batch = plain.Padded.of([line["prompt_ids"] for line in lines], [line["response_ids"] for line in lines])
        mask, scores = batch.mask, [line["score"] for line in lines]
        groups = [line["uid"].rsplit("_", 2)[0] for line in lines]
        actor = network_before(step, "actor", run, model)
        log_probs, _ = plain.log_probs_and_entropy(actor.model, batch)
        sampled = torch.tensor([value for line in lines for value in line["rollout_log_probs"]])
        torch.testing.assert_close(sampled, log_probs[mask > 0].detach(), atol=1e-4, rtol=0)

        advantages = torch.tensor(plain.grpo(scores, groups))[:, None] * mask
        if algorithm == "ppo":
            critic = network_before(step, "critic", run, model)
            hidden = critic.model(batch.ids, attention_mask=batch.attention, use_cache=False)[0]
            values = critic.score(hidden)[:, :-1, 0]
            advantages, returns = plain.gae(plain.last_token_rewards(scores, mask), values.detach(), mask, 0.9, 0.8)
            assert_gradients(step, "critic", run, critic, (values - returns).square() / 2, mask)
        assert_gradients(step, "actor", run, actor, -log_probs * advantages, mask)

        inputs = [line["prompt_ids"] + line["response_ids"][:-1] for line in lines]
        prefixes = set()
        for group, tokens in zip(groups, inputs, strict=True):
            prefixes |= {(group, *tokens[: last + 1]) for last in range(len(tokens))}
        saved = 0 if name in PLAIN else 1 - len(prefixes) / sum(map(len, inputs))
        assert read_metrics(run)[step]["perf/shared_token_ratio"] == pytest.approx(saved)
