import math
import typing

import numpy as np
import pytest
import torch

from configs.errors import LockstepError
from configs.schema import ActorConfig, CorrectionConfig, OptimizerConfig, PolicyLossConfig
from configs.schema.models import LossMode
from tests.support import plain
from trainer.learning.plan import actor_terms
from workers.model import head
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import ADVANTAGES, LOG_PROBS, OLD_LOG_PROBS, OLD_VALUES, RETURNS, VALUES
from workers.training.learning_rate import learning_rate
from workers.training.losses import ValueLoss, kl_estimate
from workers.training.objective import TermInputs
from workers.training.policy_losses import LossByName


def assert_same_value_and_gradient(ours, theirs, *inputs):
    gradients = [torch.autograd.grad(loss.sum(), inputs, retain_graph=True) for loss in (ours, theirs)]
    torch.testing.assert_close((ours, gradients[0]), (theirs, gradients[1]), atol=1e-5, rtol=1e-4)


def random_arrays(count):
    return np.random.default_rng(0).normal(size=(count, 300)).astype(np.float32)


def batch_of(lengths, columns):
    ones = [[1] * length for length in lengths]
    return TokenBatch.of([[2]] * len(lengths), ones, ones, [0] * len(lengths)).with_columns(columns)


def policy_loss(config, log_probs, old, advantages, lengths):
    [term] = actor_terms(config, CorrectionConfig(), LossByName(config.policy_loss.loss_mode))
    batch = batch_of(lengths, {ADVANTAGES: advantages, OLD_LOG_PROBS: old})
    return term.loss(TermInputs({LOG_PROBS: log_probs}, batch.with_columns(term.prepare(batch))))


def test_the_policy_loss_with_all_three_clips():
    new, old, advantages = random_arrays(3)
    log_probs = torch.tensor(new, requires_grad=True)
    config = ActorConfig(clip_ratio_low=0.1, clip_ratio_high=0.3, clip_ratio_c=2.0)
    terms = policy_loss(config, log_probs, old, advantages, [300])
    expected = plain.policy_losses(log_probs, torch.tensor(old), torch.tensor(advantages), 0.1, 0.3, 2.0)
    assert_same_value_and_gradient(terms.losses, expected, log_probs)
    ratio = np.exp(new - old)
    assert terms.diagnostics["pg_clipfrac"].tolist() == np.where(advantages > 0, ratio > 1.3, ratio < 0.9).tolist()
    assert terms.diagnostics["pg_clipfrac_lower"].tolist() == ((advantages < 0) & (ratio > 2)).tolist()
    np.testing.assert_allclose(terms.diagnostics["ppo_kl"].detach(), old - new)


@pytest.mark.parametrize("name", typing.get_args(LossMode))
def test_each_policy_loss_equals_a_plain_loop(name):
    rng, lengths = np.random.default_rng(1), [1, 7, 30, 2, 40]
    new, old = np.log(rng.uniform(0.02, 0.98, (2, 80)))
    advantages = rng.normal(size=80) * (rng.random(80) < 0.9)
    log_probs = torch.tensor(new, requires_grad=True)
    clips = {"clip_ratio_low": 0.1, "clip_ratio_high": 0.3, "clip_ratio_c": 2.0, "tau_pos": 0.7, "tau_neg": 1.3}
    config = ActorConfig(policy_loss=PolicyLossConfig(name), loss_agg_mode="seq-mean-token-mean", **clips)
    terms = policy_loss(config, log_probs, old, advantages, [0, *lengths])
    parts = zip(
        *(each.split(lengths) for each in (log_probs, torch.tensor(old), torch.tensor(advantages))), strict=True
    )
    expected = torch.cat([plain.sequence_losses(name, *own, *clips.values()) for own in parts])
    assert_same_value_and_gradient(terms.losses, expected, log_probs)
    assert name in ("gpg", "sapo") or 0 < terms.diagnostics["pg_clipfrac"].sum() < 80

    idle = policy_loss(config, log_probs, old, 0 * advantages, lengths)
    assert not idle.losses.any() and not torch.autograd.grad(idle.losses.sum(), log_probs)[0].any()


@pytest.mark.parametrize(
    ("body", "message"),
    [("actions.log_probs.mean()", "one entry per action"), ("actions.advantages", "has no gradient")],
)
def test_a_faulty_loss_of_the_users_is_named(body, message, tmp_path):
    (tmp_path / "my-loss.py").write_text(f"def mine(actions, config):\n    return {body}")
    config = ActorConfig(policy_loss=PolicyLossConfig(f"{tmp_path}/my-loss.py:mine"))
    with pytest.raises(LockstepError, match=message):
        policy_loss(config, torch.ones(3).requires_grad_(), np.ones(3), np.ones(3), [3])


def test_the_clipped_value_loss():
    new, old, returns = random_arrays(3)
    values = torch.tensor(new, requires_grad=True)
    terms = ValueLoss(0.4).loss(TermInputs({VALUES: values}, batch_of([300], {RETURNS: returns, OLD_VALUES: old})))
    expected = plain.value_losses(values, torch.tensor(old), torch.tensor(returns), 0.4)
    assert_same_value_and_gradient(terms.losses, expected, values)


@pytest.mark.parametrize(
    ("names", "formula"),
    [
        (["kl", "k1"], lambda x: x),
        (["abs"], abs),
        (["mse", "k2"], lambda x: x * x / 2),
        (["low_var_kl", "k3"], lambda x: min(math.exp(-x) + x - 1, 10)),
    ],
)
def test_kl_estimators_and_their_straight_through_forms(names, formula):
    gaps = [-30.0, -1.5, 0.0, 0.25, 4.0]
    for name in names:
        log_probs = torch.tensor(gaps, requires_grad=True)
        for estimator in (name, f"{name}+"):
            estimate = kl_estimate(log_probs, torch.zeros(5), estimator)
            assert estimate.tolist() == pytest.approx([formula(gap) for gap in gaps], abs=1e-6)
        assert torch.autograd.grad(estimate.sum(), log_probs)[0].tolist() == gaps


@pytest.mark.parametrize("is_fused", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (0.5, 2.0)])
def test_the_chunked_head_equals_a_whole_one(scale, cap, is_fused, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 90)
    torch.manual_seed(0)
    hidden, weight, bias = (torch.randn(shape, requires_grad=True) for shape in [(11, 6), (30, 6), (30,)])
    targets, mix = torch.randint(30, (11,)), torch.randn(2, 11)
    logits = (hidden @ weight.T + bias) * scale
    whole = torch.distributions.Categorical(logits=(logits if cap is None else cap * torch.tanh(logits / cap)) / 0.6)
    chunked = head.OutputHead(weight, bias, scale, cap, is_fused=is_fused)
    log_probs, entropy, *_ = chunked.log_probs(hidden, targets[:, None], 0.6, with_entropy=True)
    ours = torch.stack([log_probs[:, 0], entropy])
    theirs = torch.stack([whole.log_prob(targets), whole.entropy()])
    assert_same_value_and_gradient(ours * mix, theirs * mix, hidden, weight, bias)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [2, 2, 2, 2, 2, 2]),
        ({"lr_warmup_steps": 4, "lr_warmup_steps_ratio": 0.1}, [0, 0.5, 1, 1.5, 2, 2]),
        (
            {"lr_warmup_steps": 2, "lr_warmup_init": 1, "lr_scheduler_type": "linear", "lr_decay_steps": 4},
            [1, 1.5, 2, 1, 0, 0],
        ),
        ({"lr_warmup_steps_ratio": 0.4}, [0, 1, 2, 2, 2, 2]),
        (
            {"lr_warmup_steps": 2, "lr_scheduler_type": "cosine", "min_lr_ratio": 0.5},
            [0, 1, 2, 1.5 + 0.5**1.5, 1.5, 1.5 - 0.5**1.5],
        ),
    ],
)
def test_schedules(settings, expected):
    assert [learning_rate(OptimizerConfig(lr=2, **settings), step, 6) for step in range(6)] == pytest.approx(expected)


def test_the_fused_head_stays_compiled_past_dynamos_own_limit(monkeypatch):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(
        head, "_compiled", lambda function, **options: torch.compile(function, backend=counting, **options)
    )
    torch._dynamo.reset()
    fused = head.OutputHead(torch.randn(30, 6), None, is_fused=True)
    with torch._dynamo.config.patch(recompile_limit=1):
        for with_entropy in (False, True):
            fused.log_probs(torch.randn(5, 6), torch.arange(5)[:, None], 1.0, with_entropy)
    assert len(graphs) == 2
