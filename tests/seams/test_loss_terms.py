"""A distillation loss joins the actor's, and the step's plan follows. Only this file knows of it."""

import numpy as np
import pytest
import torch

from configs.errors import LockstepError
from configs.schema import ActorConfig
from tests.support import plain
from tests.support.in_process import start_roles
from tests.support.models import load_plain
from tests.support.ranks import gradients
from tests.support.sessions import config_with, scored
from trainer.learning.learner import Learner, LearnerState
from trainer.learning.plan import plan_update
from workers.decoding.requests import Generation
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import ADVANTAGES, ENTROPY, LOG_PROBS, REF_LOG_PROBS, VALUES, Column, Columns
from workers.training.objective import Needs, Objective

TEACHER = Column("teacher_log_probs")
TERMS = '''
import dataclasses

import numpy as np

from workers.tokens.columns import LOG_PROBS, OLD_ENTROPY, REF_LOG_PROBS, Column
from workers.training.objective import LossTerm, Needs, TermLoss

TEACHER = Column("teacher_log_probs")
PER_SEQUENCE = Column("mean_per_sequence")


@dataclasses.dataclass
class Distillation(LossTerm):
    """Half the squared gap to the teacher, as a mean of the sequences' means, whatever the policy loss takes."""

    weight: float = 1.0
    needs = Needs(outputs=(LOG_PROBS,), columns=(TEACHER,))

    def prepare(self, mini_batch):
        counts = mini_batch.action_counts
        return {PER_SEQUENCE: 1 / np.repeat(counts * np.count_nonzero(counts), counts)}

    def loss(self, inputs):
        gaps = inputs[LOG_PROBS] - inputs[TEACHER]
        return TermLoss("distillation", gaps.square() / 2, PER_SEQUENCE, self.weight, diagnostics={"gap": gaps})


class FromReference(Distillation):
    needs = Needs((LOG_PROBS,), (REF_LOG_PROBS,))


class Rival(Distillation):
    def prepare(self, mini_batch):
        return {PER_SEQUENCE: np.zeros(mini_batch.num_actions)}


class ByEntropy(Distillation):
    needs = Needs((LOG_PROBS,), ahead=(OLD_ENTROPY,), zero_advantage_has_no_gradient=True)
'''


@pytest.fixture
def with_terms(tmp_path, user_code):
    (tmp_path / "my_terms.py").write_text(TERMS)

    def with_terms(names, settings):
        listed = ",".join(f"'{tmp_path}/my_terms.py:{name}'" for name in names)
        return config_with({"algorithm.adv_estimator": "grpo", "actor.extra_terms": f"[{listed}]", **settings})

    return with_terms


def test_a_distillation_term_gives_the_loss_and_gradient_of_plain_code(cpu_pool, tiny_model, with_terms):
    """The second group has zero advantage, so it runs only for the new term."""
    responses = [[5], [6, 7, 8, 9], [6, 7], [10, 11, 12], [13]]
    scores, groups = [1.0, 0.0, 3.0, 2.0, 2.0], "aaabb"
    padded = plain.Padded.of([[2, 7, 8]] * 5, responses)
    teacher = plain.log_probs_and_entropy(load_plain(tiny_model("qwen2")), padded, temperature=0.1)[0].detach()
    model = load_plain(tiny_model())
    log_probs, _ = plain.log_probs_and_entropy(model, padded)
    advantages = torch.tensor(plain.grpo(scores, groups))[:, None]
    policy_loss = plain.aggregate(plain.policy_losses(log_probs, log_probs.detach(), advantages), padded.mask)
    distillation = plain.aggregate((log_probs - teacher).square() / 2, padded.mask, "seq-mean-token-mean")
    loss = policy_loss + 0.3 * distillation
    loss.backward()

    sessions = [scored(groups[index], index, scores[index], [[]]) for index in range(5)]
    for index, response in enumerate(responses):
        recorded = Columns({TEACHER: teacher[index][padded.mask[index] > 0].numpy()})
        sessions[index].session.final.append_generation(Generation(response, [-1.0] * len(response), "stop", recorded))
    settings = {"model.path": tiny_model(), "actor.optim.clip_grad": 1e9, "actor.loss_kwargs.weight": 0.3}
    settings["actor.ppo_micro_batch_size_per_gpu"] = 1
    roles = start_roles(with_terms([], settings), cpu_pool(2))

    def learn(term):
        config = with_terms([term], settings)
        sections = config.algorithm, config.actor_rollout_ref, config.critic
        return Learner(*sections, roles, LearnerState(0.0), total_steps=1).learn(sessions, 1)

    metrics = learn("Distillation").metrics
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    plain.assert_tensors_agree(roles.actor.shards.call(gradients)[0], expected)
    assert metrics["actor/loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert metrics["actor/distillation"] == pytest.approx(distillation.item(), rel=1e-5)
    assert metrics["actor/gap"] == pytest.approx(plain.aggregate(log_probs - teacher, padded.mask).item(), rel=1e-4)
    assert metrics["actor/zero_advantage_rows"] == 0
    with pytest.raises(LockstepError, match="needs ref_log_probs, but this run has no reference"):
        learn("FromReference")


CORRECTION = "algorithm.rollout_correction"
REJECTS = {f"{CORRECTION}.rollout_rs": "token_k2", f"{CORRECTION}.rollout_rs_threshold": 1}


@pytest.mark.parametrize(
    ("settings", "extra_terms", "expected"),
    [
        ({}, [], ([], "first update", "nothing", True)),
        ({}, ["Distillation"], ([], "first update", "nothing", False)),
        ({}, ["FromReference"], (["reference"], "first update", "nothing", False)),
        ({}, ["ByEntropy"], ([], "own pass", "nothing", True)),
        ({"actor.entropy_coeff": 0.1}, [], ([], "first update", "nothing", False)),
        ({"actor.use_kl_loss": True}, [], (["reference"], "first update", "nothing", False)),
        ({"algorithm.use_kl_in_reward": True}, [], (["reference"], "own pass", "nothing", True)),
        ({"algorithm.adv_estimator": "gae"}, [], (["critic"], "first update", "nothing", True)),
        ({f"{CORRECTION}.rollout_is": "token"}, [], ([], "first update", "nothing", True)),
        (REJECTS, [], ([], "own pass", "step", True)),
        ({**REJECTS, f"{CORRECTION}.bypass_mode": True}, [], ([], "metrics only", "each update", True)),
    ],
)
def test_the_plan_follows_from_the_config_and_the_terms(settings, extra_terms, expected, with_terms):
    config = with_terms(extra_terms, settings)
    plan = plan_update(config.algorithm, config.actor_rollout_ref, config.critic if config.uses_critic else None)
    roles = [forward.role for forward in plan.forward_passes]
    assert (roles, plan.start_from, plan.corrects_ahead, plan.skips_zero_advantage) == expected


@pytest.mark.parametrize(
    ("needs", "message"),
    [
        (Needs((LOG_PROBS,)), "reads teacher_log_probs, but does not list it"),
        (Needs((ENTROPY,), (TEACHER,)), "reads log_probs, but does not list it"),
        (Needs((LOG_PROBS,), (TEACHER, REF_LOG_PROBS)), "needs the column ref_log_probs, which nothing"),
        (Needs((LOG_PROBS, VALUES), (TEACHER,)), "needs the output values, which this network does not give"),
    ],
)
def test_a_wrong_declaration_is_named(needs, message, tmp_path, with_terms, user_code):
    term = user_code.function(f"{tmp_path}/my_terms.py:Distillation", "")()
    term.needs = needs
    batch = TokenBatch.of([[2]], [[5]], [[1]], [0]).with_columns({TEACHER: np.zeros(1)})
    objective = Objective([term], ActorConfig())
    with pytest.raises(LockstepError, match=message):
        objective.evaluate({LOG_PROBS: torch.zeros(1), ENTROPY: torch.zeros(1)}, objective.prepare(batch))


def test_a_term_cannot_replace_the_column_of_another(with_terms):
    config = with_terms(["Distillation", "Rival"], {})
    objective = plan_update(config.algorithm, config.actor_rollout_ref, None).actor_objective
    batch = TokenBatch.of([[2]], [[5]], [[1]], [0]).with_columns({TEACHER: np.zeros(1), ADVANTAGES: np.ones(1)})
    with pytest.raises(LockstepError, match="Two loss terms prepare a column called mean_per_sequence"):
        objective.prepare(batch)
