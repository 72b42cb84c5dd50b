"""Reads and checks everything that a run is given, before Ray starts or any weights load."""

import functools
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from configs.errors import LockstepError
from configs.replicas import known_shape
from configs.schema import Config, SamplingConfig
from reward.plan import RewardPlan
from rollout.agents.catalog import Catalog
from rollout.agents.generation import GenerationPlan
from rollout.prompts import PromptFormat, PromptRenderer, Row
from trainer.agent_checks import check_template, load_catalog
from trainer.cluster_checks import check_sizes
from trainer.data.custom import read_custom_records
from trainer.data.rows import fit_to_length, load_rows
from trainer.learning.advantages import estimator_of
from workers.cluster.pools import ACTOR, CRITIC, REFERENCE, own_pool_shapes
from workers.decoding.requests import Sampling
from workers.model import files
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


def load_inputs(config: Config) -> Inputs:
    data, model, rollout = config.data, config.actor_rollout_ref.model, config.actor_rollout_ref.rollout
    source = (
        functools.partial(read_custom_records, data, tokenizer=files.load_tokenizer(model))
        if data.custom_cls.path
        else None
    )
    train_rows, val_rows = (
        [] if config.trainer.val_only else load_rows(data, "train", source),
        load_rows(data, "val", source),
    )
    catalog = load_catalog(rollout, [*train_rows, *val_rows])
    reward = RewardPlan.of(config.reward, train_rows, val_rows, may_score_itself=catalog.is_custom)
    _make_folders(config)
    if not config.trainer.val_only:  # They may be the user's own.
        estimator_of(config.algorithm)
        loss_called(config.actor_rollout_ref.actor.policy_loss.loss_mode)

    model_config, tokenizer = files.load_model_config(model, _MODEL_KEY), files.load_tokenizer(model)
    model_configs, trains = {ACTOR: model_config}, not config.trainer.val_only
    if trains and config.uses_reference and not config.reference_is_actor:
        model_configs[REFERENCE] = model_config
    if trains and config.uses_critic:
        model_configs[CRITIC] = files.load_critic_config(config.critic, model, model_config, tokenizer)
    check_sizes(config, model_configs, lambda section: own_pool_shapes(config).get(section) or known_shape(config))
    if tokenizer.chat_template is None:
        logger.warning(
            "The tokenizer has no chat template, so a prompt is the text of its messages. "
            "To use one, set actor_rollout_ref.model.custom_chat_template."
        )
    prompt_length = min(data.max_prompt_length, rollout.prompt_length)
    context = _context_length(config, list(model_configs.values()), prompt_length + rollout.response_length)
    limits = {
        "data.max_prompt_length": data.max_prompt_length,
        "actor_rollout_ref.rollout.prompt_length": rollout.prompt_length,
        "actor_rollout_ref.rollout.max_model_len (if the model allows)": context - 1,
    }
    limit_key, vocabulary_size = min(limits, key=limits.__getitem__), model_config.get_text_config().vocab_size
    prompt_format = PromptFormat(
        limits[limit_key], data.truncation, data.apply_chat_template_kwargs, vocabulary_size, limit_key
    )
    renderer = PromptRenderer(tokenizer, prompt_format)
    train_rows = fit_to_length(train_rows, renderer, catalog.schemas_for, data.filter_overlong_prompts, "train")
    val_rows = fit_to_length(val_rows, renderer, catalog.schemas_for, data.filter_overlong_prompts, "val")
    if train_rows and len(train_rows) < data.train_batch_size:
        raise LockstepError(
            f"data.train_batch_size={data.train_batch_size}, but there are {len(train_rows)} training rows. Lower it."
        )
    stop_ids = () if rollout.ignore_eos else files.eos_ids(model, model_config, tokenizer, _MODEL_KEY)
    check_template(catalog, renderer, [*train_rows, *val_rows], stop_ids)

    def plan(options: SamplingConfig, validating: bool) -> GenerationPlan:
        temperature, penalty = options.sampling_temperature, rollout.repetition_penalty
        replays = rollout.replay_top_p and rollout.narrows_sampling and not validating
        sampling = Sampling(temperature, options.top_k, options.top_p, penalty, stop_ids, replays)
        return GenerationPlan(
            options.n, sampling, rollout.response_length, context, rollout.seed, validating, vocabulary_size
        )

    return Inputs(
        renderer,
        train_rows,
        val_rows,
        plan(rollout, False),
        plan(rollout.val_kwargs, True),
        reward,
        catalog,
        model_configs,
    )


def _make_folders(config: Config) -> None:
    for key, folder in [
        ("default_local_dir", config.trainer.default_local_dir),
        ("rollout_data_dir", config.trainer.rollout_data_dir),
        ("validation_data_dir", config.trainer.validation_data_dir),
    ]:
        try:
            if folder is not None:
                Path(folder).expanduser().mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise LockstepError(f"trainer.{key}: cannot make the folder {folder}: {error.strerror}.") from None


def _context_length(config: Config, model_configs: list[Any], wanted: int) -> int:
    """The most tokens that a prompt and its response can have together."""
    asked = config.actor_rollout_ref.rollout.max_model_len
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
