"""The update on real Ray workers, from hand-made sessions."""

import dataclasses
import math
import re
import typing
from pathlib import Path

import pytest
import ray
import torch

from configs.errors import LockstepError
from configs.replicas import PoolShape
from configs.schema import TrainerConfig
from configs.schema.models import AggregationMode, LossMode
from tests.support import plain
from tests.support.in_process import start_roles
from tests.support.models import load_plain
from tests.support.ranks import gradients, weights
from tests.support.sessions import config_with, scored
from trainer.learning.learner import Learner, LearnerState
from workers.cluster.nodes import wait_for_room
from workers.cluster.pool import Pool

RESPONSES = [[5], [6, 7], [6, 7, 8, 9, 10], list(range(11, 20)), []]
SCORES = [1.0, -2.0, 0.5, 3.0, 50.0]
SESSIONS = [scored("a", index, SCORES[index], [response]) for index, response in enumerate(RESPONSES)]
GRPO = {"algorithm.adv_estimator": "grpo", "actor.optim.clip_grad": 1e9}


@pytest.fixture(scope="module")
def pools(cpu_pool):
    return {size: cpu_pool(size) for size in (1, 2)}


@pytest.fixture
def start(pools, tiny_model):
    def start(settings, devices=2, model="llama"):
        config = config_with({"model.path": tiny_model(model), "data.max_response_length": 12, **settings})
        roles = start_roles(config, pools[devices])
        sections = config.algorithm, config.actor_rollout_ref, config.critic
        state = LearnerState(config.algorithm.kl_ctrl.kl_coef)
        return Learner(*sections, roles, state, total_steps=4, critic_warmup=config.trainer.critic_warmup), roles

    return start


def learn(learner, sessions, step=1):
    log = learner.learn(sessions, step)
    assert all(map(math.isfinite, log.metrics.values())), log.metrics
    return log.metrics


def plain_grpo(folder, responses, advantages, mode="token-mean", entropy_coeff=0.0):
    model, batch = load_plain(folder), plain.Padded.of([[2, 7, 8]] * len(responses), responses)
    log_probs, entropy = plain.log_probs_and_entropy(model, batch)
    losses = plain.policy_losses(log_probs, log_probs.detach(), torch.tensor(advantages)[:, None])
    loss = plain.aggregate(losses - entropy_coeff * entropy, batch.mask, mode, scale=12)
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}


def equal(one, other):
    return all(torch.equal(one[name], other[name]) for name in one)


@pytest.mark.parametrize("mode", typing.get_args(AggregationMode))
def test_loss_and_gradient_do_not_depend_on_how_a_mini_batch_is_split(mode, start, tiny_model):
    loss, expected = plain_grpo(tiny_model(), RESPONSES[:4], plain.grpo(SCORES[:4], "aaaa"), mode, entropy_coeff=0.1)
    splits = [
        *({"actor.ppo_micro_batch_size_per_gpu": size} for size in (1, 2, 4)),
        {"actor.ppo_max_token_len_per_gpu": 7},
    ]
    for devices in (1, 2):
        for split in splits:
            learner, roles = start({**GRPO, "actor.loss_agg_mode": mode, "actor.entropy_coeff": 0.1, **split}, devices)
            assert learn(learner, SESSIONS)["actor/loss"] == pytest.approx(loss, rel=1e-5)
            plain.assert_tensors_agree(roles.actor.shards.call(gradients)[0], expected)


@pytest.mark.parametrize(
    ("changes", "saved"),
    [({}, 10), ({"model.share_prefixes": False}, 0), ({"actor.ppo_micro_batch_size_per_gpu": 1}, 0)],
)
def test_sharing_changes_no_gradient_and_its_metric_counts_what_was_saved(changes, saved, start, tiny_model):
    """Of 25 input tokens, three rows repeat the prompt's 3, and one repeats a response's first token."""
    learner, roles = start(GRPO | changes, devices=1)
    assert learn(learner, SESSIONS)["perf/shared_token_ratio"] == pytest.approx(saved / 25)
    _, expected = plain_grpo(tiny_model(), RESPONSES[:4], plain.grpo(SCORES[:4], "aaaa"))
    plain.assert_tensors_agree(roles.actor.shards.call(gradients)[0], expected)


@pytest.mark.parametrize("model", ["llama", "gpt2", "mixtral", "lfm2", "jamba"])
def test_five_rows_of_two_sessions_all_train_on_two_ranks(model, start, tiny_model):
    outputs = [[5, 6], [7], [7, 8, 9], [10, 11], [12]]
    learner, roles = start({**GRPO, "actor.ppo_micro_batch_size_per_gpu": 1}, model=model)
    metrics = learn(learner, [scored("a", 0, 0.0, outputs[:1]), scored("a", 1, 1.0, outputs[1:])])
    low, high = plain.grpo([0.0, 1.0], "aa")
    _, expected = plain_grpo(tiny_model(model), outputs, [low, *[high] * 4])
    plain.assert_tensors_agree(roles.actor.shards.call(gradients)[0], expected)
    assert metrics["critic/score/mean"] == 0.5


def test_rows_of_zero_advantage_run_no_pass_and_still_count_in_the_divisor(start, tiny_model):
    sessions = [*SESSIONS[:2], scored("b", 0, 1.0, [[8, 8, 8]]), scored("b", 1, 1.0, [[9]])]
    _, expected = plain_grpo(tiny_model(), [[5], [6, 7], [8, 8, 8], [9]], [*plain.grpo(SCORES[:2], "aa"), 0, 0])
    for skip, tokens_run in [(True, 4), (False, 9)]:
        learner, roles = start({**GRPO, "actor.skip_zero_advantage": skip}, devices=1)
        metrics = learn(learner, sessions)
        assert (metrics["actor/zero_advantage_rows"], metrics["global_seqlen/balanced_max"]) == (2 * skip, tokens_run)
        assert "timing_s/old_log_prob" not in metrics
        plain.assert_tensors_agree(roles.actor.shards.call(gradients)[0], expected)


def test_an_all_zero_mini_batch_still_steps_the_optimizer(start):
    learner, roles = start({**GRPO, "actor.optim.lr": 0.5, "actor.optim.weight_decay": 0.1})
    before = roles.actor.shards.call(weights)[0]
    metrics = learn(learner, [scored("a", index, 1.0) for index in range(4)])
    assert (metrics["actor/loss"], metrics["actor/grad_norm"], metrics["actor/skipped_updates"]) == (0, 0, 0)
    torch.testing.assert_close(roles.actor.shards.call(weights)[0], {name: 0.95 * old for name, old in before.items()})


def test_a_batch_of_empty_responses_leaves_the_weights_alone(start):
    learner, roles = start({"algorithm.use_kl_in_reward": True, "actor.use_kl_loss": True, "actor.optim.lr": 0.5})
    before = roles.actor.shards.call(weights)[0]
    metrics = learn(learner, [scored("a", index, 1.0, [[]]) for index in range(4)])
    assert metrics["actor/skipped_updates"] == metrics["critic/skipped_updates"] == 1
    assert equal(roles.actor.shards.call(weights)[0], before)


def test_a_non_finite_gradient_skips_the_update_and_spoils_nothing(start, tiny_model, caplog):
    learner, roles = start({**GRPO, "algorithm.norm_adv_by_std_in_grpo": False})
    before = roles.actor.shards.call(weights)[0]
    assert learn(learner, [scored("a", 0, 1e38, [[5]]), scored("a", 1, -1e38, [[6]])])["actor/skipped_updates"] == 1
    assert "1 had a non-finite gradient" in caplog.text and equal(roles.actor.shards.call(weights)[0], before)
    assert learn(learner, SESSIONS[:2], step=2)["actor/skipped_updates"] == 0
    _, expected = plain_grpo(tiny_model(), RESPONSES[:2], [1.5, -1.5])
    plain.assert_tensors_agree(roles.actor.shards.call(gradients)[0], expected)


def test_critic_warm_up_holds_the_actor_and_its_schedule_back(start):
    warm_up = {"actor.optim.lr_warmup_steps": 2, "critic.optim.lr_warmup_steps": 2, "actor.ppo_epochs": 2}
    learner, _ = start({"trainer.critic_warmup": 3, **warm_up})
    steps = [learn(learner, SESSIONS, step) for step in (1, 2, 3, 4)]
    assert [metrics.get("actor/lr") for metrics in steps] == [None, None, 0, 0.5e-6]
    assert all("actor/entropy" in metrics for metrics in steps)
    assert [metrics["critic/lr"] for metrics in steps] == [0, 0.5e-5, 1e-5, 1e-5]


def test_the_adaptive_coefficient_moves_after_it_is_used(start):
    control = {"type": "adaptive", "kl_coef": 0.5, "horizon": 8, "target_kl": 1e-9}
    settings = {**GRPO, "algorithm.use_kl_in_reward": True, "algorithm.kl_penalty": "abs", "actor.optim.lr": 1e-2}
    learner, _ = start(settings | {f"algorithm.kl_ctrl.{name}": value for name, value in control.items()})
    steps = [learn(learner, SESSIONS, step) for step in (1, 2, 3)]
    assert [metrics["actor/reward_kl_penalty_coeff"] for metrics in steps] == pytest.approx([0.5, 0.45, 0.495])
    assert steps[1]["critic/rewards/mean"] < steps[1]["critic/score/mean"] == steps[0]["critic/rewards/mean"]


def off_policy_sessions(folder):
    """Two groups, from an engine that disagrees with the model. Also the padded batch and that engine's log-probs."""
    responses, scores = [*RESPONSES[:4], [8, 9, 10], [20, 21, 22, 23], [7, 7]], [1.0, -2.0, 0.5, 3.0, 0.0, 1.0, 0.5]
    batch = plain.Padded.of([[2, 7, 8]] * 7, responses)
    engine = plain.log_probs_and_entropy(load_plain(folder), batch)[0].detach()
    engine += 0.4 * torch.randn(engine.shape, generator=torch.Generator().manual_seed(1))
    sessions = [scored("aaaabbb"[row], row, scores[row], [responses[row]]) for row in range(7)]
    for row, each in enumerate(sessions):
        each.session.final.rollout_log_probs = engine[row][batch.mask[row] > 0].tolist()
    return sessions, batch, engine, plain.grpo(scores, "aaaabbb")


CORRECTIONS = {
    "token weights": {"rollout_is": "token", "rollout_is_threshold": 1.3},
    "normalised": {"rollout_is": "sequence", "rollout_is_threshold": "'0.5_3.0'", "rollout_is_batch_normalize": True},
    "rejection": {"rollout_is": "sequence", "rollout_rs": "token_k1", "rollout_rs_threshold": 1.5},
    "bypass": {"bypass_mode": True},
    "bypass, reinforce": {"bypass_mode": True, "loss_type": "reinforce", "rollout_is": "sequence"},
    "bypass, all": {
        "bypass_mode": True,
        "loss_type": "reinforce",
        "rollout_is": "token",
        "rollout_is_batch_normalize": True,
        "rollout_rs": "token_k1",
        "rollout_rs_threshold": 1.5,
    },
}


@pytest.mark.parametrize(
    ("loss", "correction"),
    [
        *((name, None) for name in typing.get_args(LossMode)),
        *(("vanilla", name) for name in CORRECTIONS),
        ("gspo", "rejection"),
    ],
)
def test_two_updates_equal_the_plain_ones_however_they_are_split(loss, correction, start, tiny_model):
    sessions, batch, engine, advantages = off_policy_sessions(tiny_model())
    model, options = load_plain(tiny_model()), CORRECTIONS.get(correction, {})
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0.01)
    before, losses = plain.log_probs_and_entropy(model, batch)[0].detach(), []
    is_bypass, reinforces = options.get("bypass_mode"), options.get("loss_type") == "reinforce"

    def own(tensor, rows):
        return [tensor[row][batch.mask[row] > 0] for row in rows]

    for rows in (range(4), range(4, 7)):
        current, entropy = plain.log_probs_and_entropy(model, batch)
        scope = rows if is_bypass else range(7)
        gaps = [each.tolist() for each in own((current if is_bypass else before) - engine, scope)]
        weights = [[1.0] * len(each) for each in gaps]
        if level := options.get("rollout_is"):
            limit = options.get("rollout_is_threshold", 2.0)
            bounds = (None, (0.5, 3.0)) if isinstance(limit, str) else (limit, None)
            weights = plain.importance(gaps, level, *bounds, options.get("rollout_is_batch_normalize"))
        terms, bonuses = [], []
        for row in rows:
            keep = plain.passes("token_k1", 1 / 1.5, 1.5, gaps[row - scope[0]])
            keep = torch.tensor(keep) | ("rollout_rs" not in options)
            new, old, bonus = (
                own(each, [row])[0][keep] for each in (current, engine if is_bypass else before, entropy)
            )
            if keep.any():
                spread = torch.full_like(old, advantages[row])
                token_losses = plain.sequence_losses("gpg" if reinforces else loss, new, old, spread, 0.05, 0.08, 3.0)
                terms.append(token_losses * torch.tensor(weights[row - scope[0]])[keep])
                bonuses.append(bonus)
        is_per_sequence = loss in ("gspo", "sapo", "geo_mean")
        total = (torch.stack([each.mean() for each in terms]) if is_per_sequence else torch.cat(terms)).mean()
        total = total - 0.1 * torch.cat(bonuses).mean()
        optimizer.zero_grad(), total.backward(), optimizer.step(), losses.append(total.item())
    expected = {name: optimizer.state[each]["exp_avg"] * 10 for name, each in model.named_parameters()}

    settings = {**GRPO, "actor.policy_loss.loss_mode": loss, "actor.ppo_mini_batch_size": 1, "actor.optim.lr": 1e-2}
    settings |= {"actor.clip_ratio_low": 0.05, "actor.clip_ratio_high": 0.08, "actor.entropy_coeff": 0.1}
    settings |= {f"algorithm.rollout_correction.{name}": value for name, value in options.items()}
    for devices, split in [(1, {}), (2, {"actor.ppo_micro_batch_size_per_gpu": 1})]:
        learner, roles = start(settings | split, devices)
        metrics = learn(learner, sessions)
        assert metrics["actor/loss"] == pytest.approx(sum(losses) / 2, rel=1e-3, abs=1e-5)
        plain.assert_tensors_agree(roles.actor.shards.call(gradients)[0], expected, 2e-3)
        assert metrics["training/rollout_probs_diff_max"] > 1e-3
        assert ("rollout_corr/rollout_is_mean" in metrics) == ("rollout_is" in options)
        assert (0 < metrics.get("rollout_corr/rollout_rs_masked_fraction", 0) < 1) == ("rollout_rs" in options)


def test_rejection_takes_actions_from_the_critic_too_and_may_take_all(start, tiny_model):
    sessions, *_ = off_policy_sessions(tiny_model())
    rule = {"algorithm.rollout_correction.rollout_rs": "token_k2", "actor.use_kl_loss": True}
    some = learn(start({**rule, "algorithm.rollout_correction.rollout_rs_threshold": 0.05}, 1)[0], sessions)
    assert some["critic/returns/max"] == 3.0 and some["critic/skipped_updates"] == 0
    none = learn(start({**rule, "algorithm.rollout_correction.rollout_rs_threshold": 1e-12}, 1)[0], sessions)
    assert none["critic/skipped_updates"] == none["actor/skipped_updates"] == 1


def test_a_bypass_may_reject_every_action(start, tiny_model):
    sessions, *_ = off_policy_sessions(tiny_model())
    options = {"bypass_mode": True, "rollout_rs": "token_k2", "rollout_rs_threshold": 1e-12}
    settings = {f"algorithm.rollout_correction.{name}": value for name, value in options.items()}
    metrics = learn(start(GRPO | settings, 1)[0], sessions)
    assert metrics["actor/skipped_updates"] == metrics["rollout_corr/rollout_rs_masked_fraction"] == 1


def test_a_correction_names_a_session_without_log_probs(start):
    with pytest.raises(LockstepError, match="file, line a: the agent recorded no log-probs"):
        learn(start({**GRPO, "algorithm.rollout_correction.rollout_is": "token"}, 1)[0], SESSIONS)


def test_the_manuals_own_estimator_and_loss(start, tiny_model, tmp_path):
    page = (Path(__file__).parents[2] / "docs/how-to/own-loss.md").read_text()
    (tmp_path / "mine.py").write_text(re.search(r"(?s)```python\n(# mine.py.*?)```", page)[1])
    own = {"algorithm.adv_estimator": "median_baseline", "actor.policy_loss.loss_mode": "squared_trust"}
    learner, roles = start({**GRPO, **{key: f"{tmp_path}/mine.py:{name}" for key, name in own.items()}})
    assert learn(learner, SESSIONS)["actor/drift"] == 0
    _, expected = plain_grpo(tiny_model(), RESPONSES[:4], [score - 0.75 for score in SCORES[:4]])
    plain.assert_tensors_agree(roles.actor.shards.call(gradients)[0], expected)


def test_a_pool_that_cannot_be_placed_says_what_it_needs_and_what_there_is(pools):
    cpus = int(ray.cluster_resources()["CPU"])
    groups = [group for group in ray.util.placement_group_table().values() if group["state"] == "CREATED"]
    free = cpus - sum(int(group["bundles"][0]["CPU"]) for group in groups)
    assert free <= cpus - 3
    for changes, message in [
        ({"n_gpus_per_node": cpus + 1}, f"with {cpus + 1} CPU.* but Ray has 1 node.* with {cpus} CPU"),
        ({"nnodes": 2}, "needs 2 node.* but Ray has 1 node"),
        ({"device": "cuda", "n_gpus_per_node": 99}, r"with 99 GPU.* with \d+ GPU"),
        ({"n_gpus_per_node": cpus, "placement_timeout": 1}, f"after 1 s only {free} CPU.* are free"),
    ]:
        with pytest.raises(LockstepError, match=message):
            Pool(dataclasses.replace(TrainerConfig(device="cpu"), **changes), 120)


def test_the_wait_for_a_node_ends_when_there_is_room_or_at_its_limit_and_holds_nothing_afterwards(pools):
    before = ray.util.placement_group_table().keys()
    wait_for_room([PoolShape(1, 1, "trainer")], "cpu", ["a.node"], 600)
    with pytest.raises(LockstepError, match=r"node_timeout=1 s for a node in place of a.node.* 2 node.*has 1 node"):
        wait_for_room([PoolShape(1, 1, "trainer"), PoolShape(2, 1, "critic")], "cpu", ["a.node"], 1)
    asked = [group["state"] for name, group in ray.util.placement_group_table().items() if name not in before]
    assert asked == ["REMOVED"] * 3
