"""Checks that span several keys. They need no files, models or devices."""

import logging
from collections.abc import Iterator

from configs.errors import LockstepError
from configs.schema import Config, UpdateConfig

logger = logging.getLogger("lockstep")

_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"


def check_config(config: Config) -> None:
    problems = [*_input_problems(config), *_rollout_problems(config), *_update_problems(config)]
    if problems:
        raise LockstepError("\n".join(problems))
    for warning in _warnings(config):
        logger.warning(warning)


def _input_problems(config: Config) -> Iterator[str]:
    trainer, data, function = config.trainer, config.data, config.reward.custom_reward_function
    if not config.actor_rollout_ref.model.path:
        yield "actor_rollout_ref.model.path is not set. Give a Hugging Face model id or folder."
    if not data.train_files and not trainer.val_only:
        yield "data.train_files is not set. Give a .parquet, .jsonl or .json file, or a list of them."
    if not data.val_files and (trainer.val_only or trainer.test_freq > 0 or trainer.validation_data_dir):
        yield "data.val_files is not set, but trainer.val_only, test_freq or validation_data_dir needs it."
    for name, cap in [("train_max_samples", data.train_max_samples), ("val_max_samples", data.val_max_samples)]:
        if cap == 0:
            yield f"data.{name}=0 leaves no rows. Use -1 for all of them."
    if (trainer.resume_mode == "resume_path") != (trainer.resume_from_path is not None):
        yield "trainer.resume_mode=resume_path and trainer.resume_from_path go together. Set both or neither."
    if trainer.rollout_data_dir and trainer.rollout_data_dir == trainer.validation_data_dir:
        yield "trainer.rollout_data_dir and trainer.validation_data_dir must differ: both write <step>.jsonl."
    if trainer.dump_token_ids and not (trainer.rollout_data_dir or trainer.validation_data_dir):
        yield "trainer.dump_token_ids needs trainer.rollout_data_dir or trainer.validation_data_dir."
    if function.path is None and (function.name != "compute_score" or function.reward_kwargs):
        yield "reward.custom_reward_function has a name or reward_kwargs but no path. Set its path."


def _rollout_problems(config: Config) -> Iterator[str]:
    rollout = config.actor_rollout_ref.rollout
    for name, size in [
        ("tensor_model_parallel_size", rollout.tensor_model_parallel_size),
        ("data_parallel_size", rollout.data_parallel_size),
        ("pipeline_model_parallel_size", rollout.pipeline_model_parallel_size),
    ]:
        if size != 1:
            yield f"{_ROLLOUT}.{name}={size}, but the embedded engine runs one replica per device. Set it to 1."
    for path, sampling in [(_ROLLOUT, rollout), (f"{_ROLLOUT}.val_kwargs", rollout.val_kwargs)]:
        if sampling.do_sample and sampling.temperature == 0:
            yield f"{path}.do_sample is true, but {path}.temperature is 0, which is greedy. Set a temperature."


def _update_problems(config: Config) -> Iterator[str]:
    roles = config.actor_rollout_ref
    if config.algorithm.adv_estimator == "gae" and not config.uses_critic:
        yield "algorithm.adv_estimator=gae needs a critic, but critic.enable is false. Use grpo, or enable it."
    if config.trainer.critic_warmup > 1 and not config.uses_critic:
        yield "trainer.critic_warmup would hold the actor back, but there is no critic to warm up. Set it to 0."
    for prefix, limits in [
        (f"{_ACTOR}.ppo", roles.actor.pass_limits),
        ("critic.ppo", config.critic.pass_limits),
        ("actor_rollout_ref.ref.log_prob", roles.ref.pass_limits),
        (f"{_ROLLOUT}.log_prob", roles.rollout.pass_limits),
    ]:
        if limits.tokens is None and limits.rows is None:
            yield f"{prefix}_micro_batch_size_per_gpu must be set when its use_dynamic_bsz is false."
            break  # The later ones default to the first.


def _warnings(config: Config) -> Iterator[str]:
    rollout, trainer = config.actor_rollout_ref.rollout, config.trainer
    if rollout.val_kwargs.n > 1 and rollout.val_kwargs.sampling_temperature == 0:
        yield f"Validation is greedy, so its n responses are all the same. Set {_ROLLOUT}.val_kwargs.temperature."
    if trainer.val_only:
        return
    if config.algorithm.adv_estimator == "grpo" and rollout.n == 1:
        yield f"GRPO with {_ROLLOUT}.n=1 has no baseline: each advantage is the raw reward. Set n to 2 or more."
    if rollout.sampling_temperature == 0:
        yield "Training rollouts are greedy: they do not explore, and log-probs are taken at temperature 1."
    if trainer.save_freq <= 0:
        yield "No checkpoint will be saved, not even at the end. Set trainer.save_freq to keep the model."
        return
    updates: list[tuple[str, UpdateConfig]] = [(_ACTOR, config.actor_rollout_ref.actor), ("critic", config.critic)]
    for path, update in updates:
        if "model" not in update.checkpoint.save_contents:
            yield f"{path}.checkpoint.save_contents lacks model, so this run cannot be resumed."
