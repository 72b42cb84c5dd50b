"""A target's config: the run's own settings, under the overrides and the command's options."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from configs.build import build_config
from configs.checks import check_config
from configs.checks.reward import reward_problems
from configs.compose import compose, to_plain
from configs.errors import LockstepError, Problems
from configs.leaves import Leaves, leaves_of, matches
from configs.replicas import known_shape
from configs.schema import Config
from configs.schema.data import INHERITED
from configs.secrets import secret_values, watch
from configs.sections import ACTOR, MODEL, ROLLOUT
from configs.stored import as_literal, chosen_leaves, cleared_by, is_within, refuse_masked, without
from trainer.evaluate.arguments import Arguments
from trainer.evaluate.targets import Dumps, Weights

logger = logging.getLogger("lockstep")

DUMP_FOLDER = "dumps"  # In an evaluation's.

_SAMPLING = f"{ROLLOUT}.val_kwargs"
_OF_THE_TRAINER = (
    *("project_name", "experiment_name", "seed", "device", "precision", "nnodes", "n_gpus_per_node"),
    *("placement_timeout", "node_timeout", "max_restarts", "stall_seconds", "deterministic", "dump_token_ids"),
)
_OF_THE_ACTOR = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "expert_model_parallel_size", "fsdp_config"),
    *("ulysses_sequence_parallel_size", "use_dynamic_bsz", "ppo_max_token_len_per_gpu", "ppo_micro_batch_size_per_gpu"),
)
_TAKEN_FROM_A_RUN = (
    *("data", "reward", "ray_kwargs", MODEL, ROLLOUT, "actor_rollout_ref.nccl_timeout"),
    *(f"trainer.{name}" for name in _OF_THE_TRAINER),
    *(f"{ACTOR}.{name}" for name in _OF_THE_ACTOR),
)
_OF_THE_RUNS_VALIDATION = ("data.val_files", "data.val_holdout", "data.val_holdout_seed", "data.val_max_samples")
# The keys that the command has no use for, and what takes their place.
_REFUSED = {
    "trainer.resume_mode": "Name the step, or give --steps",
    "trainer.resume_from_path": "Name the step, or give --steps",
    "trainer.default_local_dir": "Give --output",
    "trainer.validation_data_dir": "Give --output",
    "trainer.rollout_data_dir": "Give --output",
    "trainer.logger": "The figures go to the terminal, the report and evaluation.json",
    "trainer.dry_run": "It checks its inputs before any weights load. For a trial, set data.val_max_samples",
}
# Whatever differs in these is compared along with the weights.
_SHAPING_THE_SCORES = (
    *("data.prompt_*", "data.system_prompt", "data.ground_truth_*", "data.apply_chat_template_kwargs.*"),
    *(f"{_SAMPLING}.*", f"{ROLLOUT}.response_length", f"{ROLLOUT}.repetition_penalty", f"{ROLLOUT}.ignore_eos"),
    *(f"{ROLLOUT}.agent.*agent_loop*", f"{ROLLOUT}.agent.*turn*", f"{ROLLOUT}.multi_turn.*", f"{ROLLOUT}.custom.*"),
    *(f"{ROLLOUT}.environment.*", f"{ROLLOUT}.name", f"{MODEL}.custom_chat_template"),
    *("reward.custom_reward_function.*", "reward.judge.*", "reward.reward_model.model_path", "*.overlong_buffer_cfg.*"),
    *(f"reward.components.*.{name}" for name in ("type", "weight", "data_sources", "*path", "name", "template")),
    *("reward.components.*.reward_kwargs.*", "reward.components.*.judge.*"),
)
_SHAPING_A_FILES_SCORES = ("scorer", "prompt_*", "system_prompt", "ground_truth_*")


def refuse_idle_keys(arguments: Arguments) -> None:
    """A YAML file may have them, since it serves training too."""
    for override in arguments.overrides:
        key = override.partition("=")[0].lstrip("+")
        if key in _REFUSED:
            raise LockstepError(f"{key} does not apply to trainer.evaluate. {_REFUSED[key]}.")


def config_to_generate(target: Weights, lent: Mapping[str, Any] | None, arguments: Arguments) -> Config:
    """A plain model takes the `lent` settings, of a run beside it, but for those of that run's model."""
    values: Leaves = {"trainer.val_only": True, "trainer.resume_mode": "disable", "trainer.resume_from_path": None}
    values |= {"trainer.logger": [], "trainer.dry_run": False, "trainer.validation_data_dir": DUMP_FOLDER}
    values |= {"trainer.rollout_data_dir": None}
    if target.settings:
        ground = _taken_from(target.settings)
    else:
        ground = without(_taken_from(lent), [MODEL])
        values[f"{MODEL}.path"] = as_literal(target.name)
    if arguments.data:
        values["data.val_files"] = as_literal(arguments.data)
        _warn_of_entries_settings(ground)
    if arguments.data or any(each.lstrip("+").startswith("data.val_files=") for each in arguments.overrides):
        ground = without(ground, _OF_THE_RUNS_VALIDATION)
    if arguments.samples:
        values[f"{_SAMPLING}.n"] = arguments.samples
    if arguments.temperature is not None:
        values |= {f"{_SAMPLING}.temperature": arguments.temperature, f"{_SAMPLING}.do_sample": None}
    config = _composed(ground, values, arguments)
    if arguments.samples and arguments.samples > 1 and arguments.temperature is None:
        config = _sampling(config)
    if not config.data.has_validation:
        why = "had no validation rows" if target.settings else "is no run's folder, and so is taken for a model"
        raise LockstepError(f"{target.name} {why}. Give the rows to evaluate on with --data.")
    if max(arguments.k, default=1) > config.actor_rollout_ref.rollout.val_kwargs.n:
        raise LockstepError(f"--k {max(arguments.k)} needs at least as many responses to a prompt. Give --samples.")
    check_config(config)
    return config


def config_to_rescore(target: Dumps, arguments: Arguments) -> Config:
    """Nothing is taken from the old reward, so that the new one is all that its keys say."""
    ground = without(_taken_from(target.settings), ["reward"])
    config = _composed(ground, {"trainer.val_only": True}, arguments)
    problems = list(reward_problems(config.reward, known_shape(config.trainer)))
    if problems:
        raise Problems(problems)
    return config


def writing_to(folder: Path, config: Config) -> Config:
    places = {"default_local_dir": str(folder), "validation_data_dir": str(folder / DUMP_FOLDER)}
    return dataclasses.replace(config, trainer=dataclasses.replace(config.trainer, **places))  # type: ignore[arg-type]


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Of the settings by which two evaluations were played and scored."""
    old = _shaping_the_scores(before)
    new = _shaping_the_scores(after)
    return [f"{key}: {old.get(key)!r:.80} -> {new.get(key)!r:.80}" for key in old | new if old.get(key) != new.get(key)]


def _shaping_the_scores(settings: Mapping[str, Any]) -> Leaves:
    """With the own settings of the files that the rows came from."""
    leaves = leaves_of(settings)
    found = {key: value for key, value in leaves.items() if matches(key, _SHAPING_THE_SCORES)}
    for entry in leaves.get("data.val_files") or leaves.get("data.train_files") or []:
        for name, value in entry.items() if isinstance(entry, dict) else ():
            if value != INHERITED and matches(name, _SHAPING_A_FILES_SCORES):
                is_switched_off = value is None and name != "scorer"
                found[f"{name} of {entry['path']}"] = "off" if is_switched_off else value
    return found


def _taken_from(settings: Mapping[str, Any] | None) -> Leaves:
    chosen = chosen_leaves(leaves_of(settings or {}))
    return {key: value for key, value in chosen.items() if is_within(key, _TAKEN_FROM_A_RUN)}


def _composed(ground: Leaves, values: Leaves, arguments: Arguments) -> Config:
    overrides = arguments.overrides
    ground = without(ground, cleared_by(overrides))
    literal = {key: as_literal(value) for key, value in ground.items()}
    tree = compose(overrides, arguments.config_path, arguments.config_name, values, ground=literal).tree
    config = build_config(to_plain(tree, resolve=True))
    watch(secret_values(config))
    refuse_masked(ground, config, overrides)
    return config


def _sampling(config: Config) -> Config:
    """Greedy responses would all be the same, so they are then drawn as in training."""
    rollout = config.actor_rollout_ref.rollout
    if rollout.val_kwargs.sampling_temperature > 0:
        return config
    sampling = dataclasses.replace(
        rollout.val_kwargs,
        temperature=rollout.sampling_temperature or 1.0,
        top_p=rollout.val_kwargs.top_p if rollout.val_kwargs.top_p < 1 else rollout.top_p,
        top_k=rollout.val_kwargs.top_k if rollout.val_kwargs.top_k > 0 else rollout.top_k,
        do_sample=None,
    )
    policy = dataclasses.replace(config.actor_rollout_ref, rollout=dataclasses.replace(rollout, val_kwargs=sampling))
    return dataclasses.replace(config, actor_rollout_ref=policy)


def _warn_of_entries_settings(ground: Leaves) -> None:
    entries = [*ground.get("data.train_files", []), *ground.get("data.val_files", [])]
    if any(isinstance(entry, dict) for entry in entries):
        logger.warning(
            "The run's files have settings of their own, which --data does not get. To give it a template or a scorer, "
            "write data.val_files='{path: FILE, ...}' in its place."
        )
