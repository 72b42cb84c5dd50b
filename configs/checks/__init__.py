"""Checks that span several keys. They need no files, models or devices."""

import logging
from collections.abc import Iterator, Mapping
from operator import attrgetter
from pathlib import Path

from configs.checks.algorithm import algorithm_problems, algorithm_warnings
from configs.checks.data import data_problems, data_warnings
from configs.checks.distillation import distillation_problems, idle_teacher_keys
from configs.checks.engine import engine_warnings, policy_engine_problems
from configs.checks.idle import is_idle, pass_limits_by_prefix, pool_sections, switches
from configs.checks.long_tail import long_tail_problems
from configs.checks.reward import idle_reward_keys, reward_problems
from configs.checks.speculation import speculation_problems
from configs.errors import Problems
from configs.keys import KEYS
from configs.replicas import known_shape, own_pool
from configs.roles import engines_of, sharded_roles
from configs.schema import Config, TrainerConfig, UpdateConfig
from configs.sections import ACTOR, CRITIC, MODEL, ROLLOUT

logger = logging.getLogger("lockstep")


def check_config(config: Config) -> None:
    pool = own_pool(config.actor_rollout_ref.rollout, ROLLOUT) or known_shape(config.trainer)
    problems = [
        *_input_problems(config),
        *data_problems(config.data, config.trainer),
        *_output_problems(config.trainer),
        *policy_engine_problems(config.actor_rollout_ref.rollout, ROLLOUT, pool),
        *(problem for engine in engines_of(config) for problem in speculation_problems(engine)),
        *reward_problems(config.reward, known_shape(config.trainer)),
        *_update_problems(config),
        *algorithm_problems(config),
        *distillation_problems(config),
        *long_tail_problems(config.actor_rollout_ref.rollout.long_tail),
    ]
    if problems:
        raise Problems(problems)
    for warning in _warnings(config):
        logger.warning(warning)


def _input_problems(config: Config) -> Iterator[str]:
    model = config.actor_rollout_ref.model
    if not model.path:
        yield f"{MODEL}.path is not set. Give a Hugging Face model id or folder."
    if model.custom_chat_template is not None and "messages" not in model.custom_chat_template:
        yield f"{MODEL}.custom_chat_template never reads messages. Give the Jinja text, not a path."
    if not isinstance(config.ray_kwargs.ray_init.get("runtime_env") or {}, Mapping):
        yield "ray_kwargs.ray_init.runtime_env must be a mapping, such as {env_vars: {NAME: value}}."


def _output_problems(trainer: TrainerConfig) -> Iterator[str]:
    if trainer.keep_best.metric == "val/loss" and trainer.keep_best.mode == "max":
        yield "trainer.keep_best would keep the highest val/loss. Set trainer.keep_best.mode=min."
    if trainer.keep_best.metric and trainer.test_freq <= 0 and not trainer.val_only:
        yield "trainer.keep_best.metric needs validation. Set trainer.test_freq."
    is_by_path = trainer.resume_mode == "resume_path" or bool(trainer.val_only and trainer.resume_from_path)
    if is_by_path != (trainer.resume_from_path is not None):
        yield "trainer.resume_mode=resume_path and trainer.resume_from_path go together. Set both or neither."
    dump_folders = [name for name in (trainer.rollout_data_dir, trainer.validation_data_dir) if name]
    if len({Path(name).expanduser().resolve() for name in dump_folders}) < len(dump_folders):
        yield "trainer.rollout_data_dir and trainer.validation_data_dir must differ: both write <step>.jsonl."
    if trainer.dump_token_ids and not dump_folders:
        yield "trainer.dump_token_ids needs trainer.rollout_data_dir or trainer.validation_data_dir."


def _update_problems(config: Config) -> Iterator[str]:
    for path, pool in pool_sections(config):
        has_devices = pool.nnodes and pool.n_gpus_per_node
        if pool.enable_resource_pool and not has_devices and not is_idle(config, f"{path}.nnodes"):
            yield f"{path}.enable_resource_pool needs {path}.nnodes and n_gpus_per_node of at least 1."
    for role in sharded_roles(config):
        if role.layout.context > 1 and not role.model.use_remove_padding:
            yield (
                f"{role.section}.ulysses_sequence_parallel_size needs packed sequences. "
                f"Set it to 1, or set {role.model_section}.use_remove_padding=true."
            )
    for prefix, limits in pass_limits_by_prefix(config).items():
        if limits.tokens is None and limits.sequences is None and not is_idle(config, prefix):
            yield f"{prefix}_micro_batch_size_per_gpu must be set when its use_dynamic_bsz is false."
            break  # The later ones default to the first.


def _idle_warnings(config: Config) -> Iterator[str]:
    """Keys that were set, but belong to something that is off."""
    for switch in switches(config):
        idle = [key for key in KEYS.values() if not key.is_section and switch.idles(key.path)]
        changed = [key.path for key in idle if attrgetter(key.path)(config) != key.default]
        if changed:
            yield f"No effect, because {switch.reason}: {', '.join(changed)}."
    for reason, changed in [*idle_reward_keys(config.reward), *idle_teacher_keys(config.distillation)]:
        if changed:
            yield f"No effect, because {reason}: {', '.join(changed)}."


def _warnings(config: Config) -> Iterator[str]:
    rollout = config.actor_rollout_ref.rollout
    trainer = config.trainer
    yield from _idle_warnings(config)
    yield from data_warnings(config.data)
    for engine in engines_of(config):
        yield from engine_warnings(engine.config, engine.section)
    if rollout.val_kwargs.n > 1 and rollout.val_kwargs.sampling_temperature == 0:
        yield f"Validation is greedy, so its n responses are all the same. Set {ROLLOUT}.val_kwargs.temperature."
    for path, sampling in [(ROLLOUT, rollout), (f"{ROLLOUT}.val_kwargs", rollout.val_kwargs)]:
        if sampling.do_sample and sampling.temperature == 0:
            yield f"{path}.do_sample is true, but its temperature is 0, which is greedy. Set {path}.temperature."
    if trainer.val_only:
        return
    yield from algorithm_warnings(config)
    if rollout.sampling_temperature == 0:
        yield "Training rollouts are greedy: they do not explore, and log-probs are taken at temperature 1."
    if not trainer.saves:
        yield (
            f"No checkpoint will be saved, not even at the end, because trainer.save_freq={trainer.save_freq}. "
            "Remove it to keep the model."
        )
        return
    updates: list[tuple[str, UpdateConfig]] = [(ACTOR, config.actor_rollout_ref.actor), (CRITIC, config.critic)]
    for path, update in updates:
        if "model" not in update.checkpoint.save_contents:
            yield f"{path}.checkpoint.save_contents lacks model, so this run cannot be resumed."
