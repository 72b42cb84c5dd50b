"""verl's own config tree at its defaults. Set VERL_CHECKOUT to a checkout of verl to run these."""

import os
from pathlib import Path

import hydra
import pytest
from omegaconf import OmegaConf

from configs.checks import check_config
from configs.compose import DEFAULT_NAME, compose
from configs.leaves import leaves_of

CHECKOUT = os.environ.get("VERL_CHECKOUT")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHECKOUT, reason="needs VERL_CHECKOUT, the path of a checkout of verl"),
]

# What verl itself needs before it runs.
OF_RL = ["actor_rollout_ref.rollout.name=vllm", "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1"]
OF_RL += ["actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=1", "critic.ppo_micro_batch_size_per_gpu=1"]
WITH_OTHER_MODELS = ["reward.reward_model.enable=true", "reward.reward_model.model_path=m"]
WITH_OTHER_MODELS += ["reward.reward_model.rollout.name=vllm", "distillation.enabled=true"]
WITH_OTHER_MODELS += ["distillation.teacher_models.teacher_model.model_path=m"]


def verls_settings(name, overrides):
    with hydra.initialize_config_dir(str(Path(CHECKOUT).absolute() / "verl/trainer/config"), version_base=None):
        return leaves_of(OmegaConf.to_container(hydra.compose(name, overrides), resolve=True))


@pytest.mark.parametrize("others", [[], WITH_OTHER_MODELS], ids=["alone", "with a reward model and a teacher"])
@pytest.mark.parametrize("backend", ["dp", "megatron", "veomni", "torchtitan"])
def test_every_key_of_rl_is_accepted_at_its_default(backend, others):
    settings = verls_settings("ppo_trainer", [f"model_engine={backend}", *OF_RL, *others])
    check_config(compose([], None, DEFAULT_NAME, settings).config())


@pytest.mark.parametrize("backend", ["fsdp", "megatron", "veomni", "torchtitan", "automodel"])
def test_every_key_of_supervised_training_is_accepted_at_its_default(backend):
    settings = verls_settings("sft_trainer_engine", [f"engine={backend}", f"optim={backend}"])
    check_config(compose(["trainer.supervised=true"], None, DEFAULT_NAME, settings).config())
