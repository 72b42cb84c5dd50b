"""The update on real Ray workers, from hand-made sessions."""

import dataclasses
import math
import typing

import pytest
import ray
import torch

from configs.errors import LockstepError
from configs.schema import TrainerConfig
from configs.schema.models import AggregationMode
from tests.support import plain
from tests.support.models import load_plain
from tests.support.ranks import gradients, weights
from tests.support.sessions import config_with, scored
from trainer.learning.experience import Experience
from trainer.learning.learner import Learner, LearnerState
from trainer.tracking.step_log import StepLog
from workers.cluster.pool import Pool
from workers.training.roles import Roles, RoleSpec

RESPONSES = [[5], [6, 7], [6, 7, 8, 9, 10], list(range(11, 20)), []]
SCORES = [1.0, -2.0, 0.5, 3.0, 50.0]
SESSIONS = [scored("a", index, SCORES[index], [response]) for index, response in enumerate(RESPONSES)]
GRPO = {"algorithm.adv_estimator": "grpo", "actor.optim.clip_grad": 1e9}


@pytest.fixture(scope="module")
def pools(local_ray):
    started = {size: Pool(TrainerConfig(device="cpu", precision="fp32", n_gpus_per_node=size), 120) for size in (1, 2)}
    for pool in started.values():
        pool.connect()
    return started


@pytest.fixture
def start(pools, tiny_model):
    def start(settings, devices=2, model="llama"):
        config = config_with({"model.path": tiny_model(model), "data.max_response_length": 12, **settings})
        roles = Roles.start(lambda _: pools[devices], RoleSpec(config, 64, pad_id=0))
        return Learner(config, roles, LearnerState(config.algorithm.kl_ctrl.kl_coef), total_steps=4), roles

    return start


def learn(learner, sessions, step=1):
    log = StepLog(step)
    learner.learn(Experience.of(sessions), log)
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


@pytest.mark.parametrize("model", ["llama", "gpt2", "mixtral", "lfm2"])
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


def test_a_pool_that_cannot_be_placed_says_what_it_needs_and_what_there_is(pools):
    cpus = int(ray.cluster_resources()["CPU"])
    for changes, message in [
        ({"n_gpus_per_node": cpus + 1}, f"with {cpus + 1} CPU.* but Ray has 1 node.* with {cpus} CPU"),
        ({"nnodes": 2}, "needs 2 node.* but Ray has 1 node"),
        ({"device": "cuda", "n_gpus_per_node": 99}, r"with 99 GPU.* with \d+ GPU"),
        ({"n_gpus_per_node": cpus, "placement_timeout": 1}, f"after 1 s only {cpus - 3} CPU.* are free"),
    ]:
        with pytest.raises(LockstepError, match=message):
            Pool(dataclasses.replace(TrainerConfig(device="cpu"), **changes), 120)
