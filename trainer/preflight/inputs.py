"""Reads and checks everything that a run is given, before Ray starts or any weights load."""

import functools
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from configs.errors import Findings, LockstepError
from configs.replicas import known_shape
from configs.schema import Config, RolloutConfig, TrainerConfig
from configs.sections import ACTOR, CRITIC, MODEL, REFERENCE
from reward.models.sizing import size_models
from reward.plan import RewardPlan
from rollout.agents.catalog import Catalog
from rollout.agents.generation import GenerationPlan
from rollout.prompts import PromptFormat, PromptRenderer, Row
from trainer.data.custom import read_custom_records
from trainer.data.rows import Split, fit_to_length, load_rows
from trainer.learning.advantages import estimator_of
from trainer.preflight.agents import check_template, load_catalog
from trainer.preflight.cluster import check_sizes
from workers.arrays import Ints
from workers.cluster.pools import own_pool_shapes
from workers.decoding.requests import Sampling
from workers.model import files
from workers.model.lora.targets import check_targets
from workers.training.policy_losses import loss_called

logger = logging.getLogger("lockstep")

_MODEL_KEY = "actor_rollout_ref.model.path"


@dataclass(frozen=True)
class Inputs:
    renderer: PromptRenderer
    train_rows: list[Row]
    val_rows: list[Row]
    train_plan: GenerationPlan
    val_plan: GenerationPlan
    reward: RewardPlan
    catalog: Catalog
    model_configs: dict[str, Any]  # Of each role, by its section.
    prompt_lengths: dict[Split, Ints]  # Before any row was dropped or cut.


def load_inputs(config: Config) -> Inputs:
    inputs = read_inputs(config, findings := Findings())
    findings.raise_any()
    assert inputs
    return inputs


def read_inputs(
    config: Config, findings: Findings, try_rewards: Callable[[RewardPlan, Catalog, list[Row]], None] | None = None
) -> Inputs | None:
    """Makes every check that an earlier problem does not rule out. None if something could not be read."""
    data = config.data
    model = config.actor_rollout_ref.model
    rollout = config.actor_rollout_ref.rollout
    attempt = findings.attempt
    trains = not config.trainer.val_only
    attempt(_check_folders, config.trainer)
    if trains:  # They may be the user's own.
        attempt(estimator_of, config.algorithm)
        attempt(loss_called, config.actor_rollout_ref.actor.policy_loss.loss_mode)
    splits: list[Split] = ["train", "val"] if trains else ["val"]
    rows = {split: attempt(_read_rows, config, split) or [] for split in splits}
    train_rows, val_rows = rows.get("train", []), rows["val"]
    catalog = attempt(load_catalog, rollout, [*train_rows, *val_rows])
    is_custom = catalog.is_custom if catalog else lambda row: True
    reward = attempt(RewardPlan.of, config.reward, train_rows, val_rows, may_score_itself=is_custom)
    if reward:
        rows = {split: attempt(reward.answerable, own, is_custom) or [] for split, own in rows.items()}
        train_rows, val_rows = rows.get("train", []), rows["val"]
    if try_rewards and reward and catalog:
        attempt(try_rewards, reward, catalog, [*train_rows, *val_rows])

    model_config = attempt(files.load_model_config, model, _MODEL_KEY) if model.path else None
    if model_config is None or (tokenizer := attempt(files.load_tokenizer, model)) is None:
        return None
    model_configs = {ACTOR: model_config}
    if trains and config.uses_reference and not config.reference_is_actor:
        model_configs[REFERENCE] = model_config
    if trains and config.uses_critic:
        critic = attempt(files.load_critic_config, config.critic, model, model_config, tokenizer)
        model_configs |= {CRITIC: critic} if critic else {}
    attempt(check_targets, model, model_config, MODEL)
    if CRITIC in model_configs:
        attempt(check_targets, config.critic.model, model_configs[CRITIC], "critic.model")
    attempt(check_sizes, config, model_configs, lambda key: own_pool_shapes(config).get(key) or known_shape(config))
    if not (context := attempt(_context_length, config, list(model_configs.values()))):
        return None
    renderer = _renderer(config, tokenizer, context, model_config.get_text_config().vocab_size)
    tools_of = catalog.schemas_for if catalog else lambda row: ()
    drops = data.filter_overlong_prompts
    fitted = {split: attempt(fit_to_length, rows[split], renderer, tools_of, drops, split) for split in splits}
    kept = {split: own.rows for split, own in fitted.items() if own}
    if 0 < (count := len(kept.get("train", ()))) < data.train_batch_size:
        findings.add(f"data.train_batch_size={data.train_batch_size}, but there are {count} training rows. Lower it.")
    stop_ids = () if rollout.ignore_eos else attempt(files.eos_ids, model, model_config, tokenizer, _MODEL_KEY)
    if not (catalog and reward and stop_ids is not None and len(kept) == len(splits) and any(kept.values())):
        return None
    attempt(check_template, catalog, renderer, [*kept.get("train", []), *kept["val"]], stop_ids)
    attempt(size_models, reward, [*kept.get("train", []), *kept["val"]], min(rollout.response_length, context))
    plans = [_generation_plan(rollout, validating, renderer, context, stop_ids) for validating in (False, True)]
    lengths = {split: own.lengths for split, own in fitted.items() if own}
    return Inputs(
        renderer, kept.get("train", []), kept["val"], plans[0], plans[1], reward, catalog, model_configs, lengths
    )


def _read_rows(config: Config, split: Split) -> list[Row]:
    if config.data.custom_cls.path is None:
        return load_rows(config.data, split)
    tokenizer = files.load_tokenizer(config.actor_rollout_ref.model)
    return load_rows(config.data, split, functools.partial(read_custom_records, config.data, tokenizer=tokenizer))


def _renderer(config: Config, tokenizer: Any, context: int, vocabulary_size: int) -> PromptRenderer:
    if tokenizer.chat_template is None:
        logger.warning(
            "The tokenizer has no chat template, so a prompt is the text of its messages. "
            "To use one, set actor_rollout_ref.model.custom_chat_template."
        )
    data = config.data
    limits = {
        "data.max_prompt_length": data.max_prompt_length,
        "actor_rollout_ref.rollout.prompt_length": config.actor_rollout_ref.rollout.prompt_length,
        "actor_rollout_ref.rollout.max_model_len (if the model allows)": context - 1,
    }
    key = min(limits, key=limits.__getitem__)
    return PromptRenderer(
        tokenizer, PromptFormat(limits[key], data.truncation, data.apply_chat_template_kwargs, vocabulary_size, key)
    )


def _generation_plan(
    rollout: RolloutConfig, validating: bool, renderer: PromptRenderer, context: int, stop_ids: tuple[int, ...]
) -> GenerationPlan:
    options = rollout.val_kwargs if validating else rollout
    temperature = options.sampling_temperature
    penalty = rollout.repetition_penalty
    replays = rollout.replay_top_p and rollout.narrows_sampling and not validating
    sampling = Sampling(temperature, options.top_k, options.top_p, penalty, stop_ids, replays)
    return GenerationPlan(
        options.n, sampling, rollout.response_length, context, rollout.seed, validating, renderer.format.vocabulary_size
    )


def _check_folders(trainer: TrainerConfig) -> None:
    """Makes them, unless this is a dry run."""
    for key in ("default_local_dir", "rollout_data_dir", "validation_data_dir"):
        if (name := getattr(trainer, key)) is None:
            continue
        folder = Path(name).expanduser().absolute()
        try:
            if not trainer.dry_run:
                folder.mkdir(parents=True, exist_ok=True)
            nearest = next(each for each in [folder, *folder.parents] if each.exists())
        except OSError as error:
            raise LockstepError(f"trainer.{key}: cannot make the folder {name}: {error.strerror}.") from None
        if not nearest.is_dir() or not (trainer.val_only or os.access(nearest, os.W_OK)):
            raise LockstepError(f"trainer.{key}: cannot make the folder {name}, or write in it. Choose another.")


def _context_length(config: Config, model_configs: list[Any]) -> int:
    """The most tokens that a prompt and its response can have together."""
    rollout = config.actor_rollout_ref.rollout
    asked = rollout.max_model_len
    wanted = min(config.data.max_prompt_length, rollout.prompt_length) + rollout.response_length
    positions = min(filter(None, map(files.position_limit, model_configs)), default=None)
    if asked and positions and asked > positions:
        raise LockstepError(
            f"actor_rollout_ref.rollout.max_model_len={asked}, but the model has {positions} positions."
        )
    context = min(asked or positions or wanted, wanted)
    if context < wanted:
        logger.warning(
            f"The prompt and response limits add up to {wanted} tokens, but the context holds {context}. "
            f"A prompt may have at most {context - 1}, and a response ends where the context does."
        )
    return context
