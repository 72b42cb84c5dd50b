"""Reads and checks everything that a run is given, before any worker is used or any weights load."""

import functools
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from configs.checks.long_tail import epoch_problem
from configs.errors import Findings, LockstepError
from configs.replicas import known_shape
from configs.roles import sharded_roles
from configs.schema import Config, TrainerConfig
from configs.sections import MODEL, ROLLOUT
from configs.user_code import UserCode
from reward.models.sizing import size_models
from reward.plan import RewardPlan
from rollout.agents.catalog import Catalog
from rollout.agents.generation import GenerationPlan
from rollout.engines.servers.drafts import check_drafts
from rollout.engines.servers.sizes import check_split_heads
from rollout.prompts import PromptFormat, PromptRenderer, Row, Schemas
from trainer.data.dialogue_tokens import DialogueTokenizer
from trainer.data.holdout import Overlap
from trainer.data.rows import Fitted, Split, fit_to_length, load_rows, load_with_holdout
from trainer.learning.plan import Goal
from trainer.learning.teaching import Teaching
from trainer.preflight.agents import check_template, load_catalog
from trainer.preflight.algorithm import check_algorithm
from trainer.preflight.cluster import check_sizes
from trainer.preflight.experts import check_experts
from trainer.preflight.images import (
    check_pictures,
    check_same_tower,
    picture_tokens,
    with_images_decided,
    with_sound_pictures,
)
from trainer.preflight.teachers import check_rows_have_teachers, reconcile
from trainer.preflight.user_code import check_given_functions, code_digests
from trainer.verl_adapter.custom_rows import read_custom_records
from workers.decoding.requests import Sampling
from workers.model import files
from workers.model.family import family_of
from workers.model.lora.targets import check_targets
from workers.model.vision.tokens import PictureTokens
from workers.parallel.layout_check import check_split_experts
from workers.tokens.arrays import Ints
from workers.training.distillation import MergedEnds

logger = logging.getLogger("lockstep")

_MODEL_KEY = f"{MODEL}.path"


@dataclass(frozen=True)
class Inputs:
    config: Config  # The run's, with what only its rows and its model could decide.
    goal: Goal
    renderer: PromptRenderer
    train_rows: list[Row]
    val_rows: list[Row]
    train_plan: GenerationPlan
    val_plan: GenerationPlan
    reward: RewardPlan
    catalog: Catalog
    model_configs: dict[str, Any]  # Of each role that has shards, by its name.
    prompt_lengths: dict[Split, Ints]  # Before any row was dropped or cut.
    overlap: Overlap
    code: UserCode
    code_digests: dict[str, str]  # Of that code as it was read, by file or given:// location.

    def image_tokens(self, rows: list[Row]) -> list[int]:
        """Of each of their images."""
        pictures = self.renderer.format.pictures
        return [pictures.tokens_of(picture) for row in rows for picture in row.pictures] if pictures else []


@dataclass(frozen=True)
class _Task:
    """The rows, and what plays and scores them. A part is None or empty if it could not be read."""

    rows: dict[Split, list[Row]]
    catalog: Catalog | None
    reward: RewardPlan | None


@dataclass(frozen=True)
class _Models:
    config: Config
    tokenizer: Any
    pictures: PictureTokens | None
    configs: dict[str, Any]  # Of each role that has shards, by its name.
    context_length: int
    ends: MergedEnds


def load_inputs(config: Config, code: UserCode) -> Inputs:
    findings = Findings()
    inputs = read_inputs(config, code, findings)
    findings.raise_any()
    assert inputs
    return inputs


def read_inputs(
    config: Config,
    code: UserCode,
    findings: Findings,
    try_rewards: Callable[[RewardPlan, Catalog, list[Row]], None] | None = None,
) -> Inputs | None:
    """Makes every check that an earlier problem does not rule out. None if something could not be read.

    `code` must be in use.
    """
    rollout = config.actor_rollout_ref.rollout
    findings.attempt(_check_folders, config.trainer)
    _check_functions(config, code, findings)
    task = _read_task(config, code, findings)
    if try_rewards and task.reward and task.catalog and not config.trainer.supervised:
        findings.attempt(try_rewards, task.reward, task.catalog, with_sound_pictures(_joined(task.rows)))

    models = _read_models(config, _joined(task.rows), findings)
    if models is None:
        return None
    config = models.config
    renderer = _renderer(config, models)
    stop_ids = findings.attempt(_stop_ids, config, models)
    rows, prompt_lengths = _fit_rows(config, task, renderer, stop_ids or (), findings)
    has_rows = rows.keys() == task.rows.keys() and any(rows.values())
    if not has_rows or task.catalog is None or task.reward is None or stop_ids is None:
        return None

    context = models.context_length
    if not config.trainer.supervised:  # Its rows have been rendered whole.
        findings.attempt(check_template, task.catalog, renderer, _joined(rows), stop_ids)
    findings.attempt(size_models, task.reward, _joined(rows), min(rollout.response_length, context))
    if config.distillation.teachers:
        findings.attempt(check_rows_have_teachers, config.distillation, _joined(rows))
    overlap = Overlap.of(rows.get("train", []), rows["val"])
    if overlap:
        logger.warning("%s", overlap)
    return Inputs(
        config=config,
        goal=_goal(config, renderer, models.ends),
        renderer=renderer,
        train_rows=rows.get("train", []),
        val_rows=rows["val"],
        train_plan=_generation_plan(config, renderer, context, stop_ids, validating=False),
        val_plan=_generation_plan(config, renderer, context, stop_ids, validating=True),
        reward=task.reward,
        catalog=task.catalog,
        model_configs=models.configs,
        prompt_lengths=prompt_lengths,
        overlap=overlap,
        code=code,
        code_digests=code_digests(config, task.catalog.source, code),
    )


def _goal(config: Config, renderer: PromptRenderer, ends: MergedEnds) -> Goal:
    teaching = Teaching(config.distillation, renderer.format.vocabulary_size, _banned_ids(renderer), ends)
    return Goal(config.uses_rewards, teaching if config.distillation.enabled else None, config.trainer.supervised)


def _banned_ids(renderer: PromptRenderer) -> tuple[int, ...]:
    return renderer.format.pictures.vision.banned_ids if renderer.format.pictures else ()


def _check_functions(config: Config, code: UserCode, findings: Findings) -> None:
    findings.attempt(check_given_functions, config, code)
    if not config.trainer.val_only:  # They may be the user's own.
        check_algorithm(config, findings)


def _read_task(config: Config, code: UserCode, findings: Findings) -> _Task:
    splits: list[Split] = ["val"] if config.trainer.val_only else ["train", "val"]
    if config.data.holds_out:
        both = findings.attempt(load_with_holdout, config.data, config.trainer.supervised) or {}
        rows = {split: both.get(split, []) for split in splits}
    else:
        rows = {split: findings.attempt(_read_rows, config, split) or [] for split in splits}
    catalog = findings.attempt(load_catalog, config.actor_rollout_ref.rollout, code, _joined(rows))

    def may_score_itself(row: Row) -> bool:
        return catalog is None or catalog.may_score_itself(row)

    train, val = ([], []) if config.trainer.supervised else (rows.get("train", []), rows["val"])  # Those to score.
    reward = findings.attempt(RewardPlan.of, config.reward, train, val, may_score_itself, config.uses_rewards)
    if reward is None and config.uses_rewards and config.distillation.enabled:
        findings.add("To distil without rewards, set distillation.distillation_loss.use_task_rewards=false.")
    if reward and config.uses_rewards:
        for split in splits:
            rows[split] = findings.attempt(reward.answerable, rows[split], may_score_itself) or []
    return _Task(rows, catalog, reward)


def _read_models(given: Config, rows: list[Row], findings: Findings) -> _Models | None:
    if not given.actor_rollout_ref.model.path:
        return None
    policy = findings.attempt(files.load_model_config, given.actor_rollout_ref.model, _MODEL_KEY)
    config = findings.attempt(with_images_decided, given, policy, rows) if policy else None
    if policy is None or config is None:
        return None
    model = config.actor_rollout_ref.model
    tokenizer = findings.attempt(files.load_tokenizer, model)
    if tokenizer is None:
        return None
    pictures = findings.attempt(picture_tokens, config, policy, tokenizer) if model.use_images else None
    if model.use_images and pictures is None:
        return None
    reconciled = findings.attempt(reconcile, config, policy, tokenizer)
    if reconciled is None:
        return None
    config = reconciled.config

    configs: dict[str, Any] = {}
    for role in sharded_roles(config):
        found: Any
        if role.path_key == _MODEL_KEY:
            found = policy
        elif role.outputs == "values":
            found = findings.attempt(files.load_critic_config, config.critic, model, policy, tokenizer)
        else:
            found = findings.attempt(files.load_model_config, role.model, role.path_key)
        if found is not None:
            configs[role.name] = found
            if pictures and role.outputs == "values":
                findings.attempt(check_same_tower, found, policy, role.path_key)
            findings.attempt(check_targets, role.model, found, role.model_section)
            findings.attempt(check_experts, role, found)
    findings.attempt(check_split_experts, config.actor_rollout_ref.rollout, ROLLOUT, policy)
    findings.attempt(check_split_heads, config.actor_rollout_ref.rollout, ROLLOUT, policy)
    findings.attempt(_check_servers_can_start, config)
    findings.attempt(check_drafts, model, config.actor_rollout_ref.rollout.name, policy)
    findings.attempt(check_sizes, config, configs, known_shape(config.trainer))
    limits = [family_of(each).position_limit for each in configs.values()]
    context_length = findings.attempt(_context_length, config, limits, reconciled.position_limit)
    return _Models(config, tokenizer, pictures, configs, context_length, reconciled.ends) if context_length else None


def _check_servers_can_start(config: Config) -> None:
    """The policy's servers are sent plain weights, so they must not build their layers for quantized files."""
    policy = config.actor_rollout_ref
    rollout = policy.rollout
    reads_files = rollout.name != "embedded" and (rollout.quantization or rollout.load_format not in ("auto", "dummy"))
    if reads_files and files.is_stored_quantized(policy.model, _MODEL_KEY):
        raise LockstepError(
            f"{_MODEL_KEY}: {policy.model.path} is stored quantized, so {rollout.name} cannot start from its files. "
            f"Remove {ROLLOUT}.quantization and load_format, or give a copy of the model in bf16."
        )


def _fit_rows(
    config: Config, task: _Task, renderer: PromptRenderer, stop_ids: tuple[int, ...], findings: Findings
) -> tuple[dict[Split, list[Row]], dict[Split, Ints]]:
    """The rows that fit, and the lengths of all prompts. A split with a problem is left out."""
    data = config.data

    def tools_of(row: Row) -> Schemas:
        return task.catalog.schemas_for(row) if task.catalog else ()

    def fit(candidates: list[Row], key: str) -> Fitted:
        if renderer.format.pictures:
            check_pictures(candidates, renderer.format.pictures, key)
        if config.trainer.supervised:
            call_format = config.actor_rollout_ref.rollout.multi_turn.format
            tokenizer = DialogueTokenizer(renderer, stop_ids, call_format, tools_of, data.filter_overlong_prompts)
            return tokenizer.fit(candidates, key)
        return fit_to_length(candidates, renderer, tools_of, data.filter_overlong_prompts, key)

    rows = {}
    lengths = {}
    for split, candidates in task.rows.items():
        key = "data.val_holdout" if split == "val" and data.holds_out else f"data.{split}_files"
        fitted = findings.attempt(fit, candidates, key)
        if fitted:
            rows[split] = fitted.rows
            lengths[split] = fitted.lengths
    count = len(rows.get("train", []))
    if 0 < count < data.train_batch_size:
        findings.add(f"data.train_batch_size={data.train_batch_size}, but there are {count} training rows. Lower it.")
    elif count and (problem := epoch_problem(config, count)):
        findings.add(problem)
    return rows, lengths


def _joined(rows: dict[Split, list[Row]]) -> list[Row]:
    return [*rows.get("train", []), *rows["val"]]


def _stop_ids(config: Config, models: _Models) -> tuple[int, ...]:
    if config.actor_rollout_ref.rollout.ignore_eos:
        return ()
    model = config.actor_rollout_ref.model  # It may have gained a teacher's end tokens since its config was read.
    ends = files.eos_ids(model, files.load_model_config(model, _MODEL_KEY), models.tokenizer, _MODEL_KEY)
    if config.trainer.supervised and not ends:
        raise LockstepError(f"{_MODEL_KEY} names no end token. Set {MODEL}.override_config.eos_token_id.")
    return ends


def _read_rows(config: Config, split: Split) -> list[Row]:
    if config.data.custom_cls.path is None:
        return load_rows(config.data, split, as_dialogues=config.trainer.supervised)
    tokenizer = files.load_tokenizer(config.actor_rollout_ref.model)
    return load_rows(config.data, split, functools.partial(read_custom_records, config.data, tokenizer=tokenizer))


def _renderer(config: Config, models: _Models) -> PromptRenderer:
    if models.tokenizer.chat_template is None:
        logger.warning(
            "The tokenizer has no chat template, so a prompt is the text of its messages. "
            "To use one, set actor_rollout_ref.model.custom_chat_template."
        )
    data = config.data
    limits = {
        "data.max_prompt_length": data.max_prompt_length,
        f"{ROLLOUT}.prompt_length": config.actor_rollout_ref.rollout.prompt_length,
        f"{ROLLOUT}.max_model_len (if the model allows)": models.context_length - 1,
    }
    if config.trainer.supervised:
        limits = {"data.max_length": models.context_length}
    key = min(limits, key=limits.__getitem__)
    vocabulary_size = family_of(models.configs["actor"]).vocabulary_size
    prompt_format = PromptFormat(
        limits[key], data.truncation, data.apply_chat_template_kwargs, vocabulary_size, key, models.pictures
    )
    return PromptRenderer(models.tokenizer, prompt_format)


def _generation_plan(
    config: Config, renderer: PromptRenderer, context: int, stop_ids: tuple[int, ...], validating: bool
) -> GenerationPlan:
    rollout = config.actor_rollout_ref.rollout
    options = rollout.val_kwargs if validating else rollout
    temperature = options.sampling_temperature
    penalty = rollout.repetition_penalty
    replays = rollout.replay_top_p and rollout.narrows_sampling and not validating
    records_routes = config.actor_rollout_ref.actor.router_replay.mode == "R3" and not validating
    banned = _banned_ids(renderer)
    sampling = Sampling(temperature, options.top_k, options.top_p, penalty, stop_ids, replays, records_routes, banned)
    return GenerationPlan(
        options.n,
        sampling,
        rollout.response_length,
        context,
        rollout.seed,
        validating,
        renderer.format.vocabulary_size,
        records_versions=rollout.long_tail.mode == "partial" and not validating,
    )


def _check_folders(trainer: TrainerConfig) -> None:
    """Makes them, unless this is a dry run."""
    for key in ("default_local_dir", "rollout_data_dir", "validation_data_dir"):
        name = getattr(trainer, key)
        if name is None:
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


def _context_length(config: Config, limits: list[int | None], teachers_limit: int | None) -> int:
    """The most tokens that a prompt and its response can have together. `limits` are the models'."""
    rollout = config.actor_rollout_ref.rollout
    asked = rollout.max_model_len
    wanted = min(config.data.max_prompt_length, rollout.prompt_length) + rollout.response_length
    positions = min((limit for limit in limits if limit), default=None)
    if config.trainer.supervised:
        return min(filter(None, [config.data.max_length or wanted, positions]))
    if asked and positions and asked > positions:
        raise LockstepError(f"{ROLLOUT}.max_model_len={asked}, but the model has {positions} positions.")
    # Not by `asked` alone: verl's scripts give both engines one more than a prompt and its response can take.
    if asked and teachers_limit and min(asked, wanted) > teachers_limit:
        raise LockstepError(
            f"A prompt and its response may have {min(asked, wanted)} tokens, but a teacher can read {teachers_limit}. "
            f"Lower {ROLLOUT}.max_model_len, or raise the teacher's inference.max_model_len."
        )
    context = min(filter(None, [asked, positions, teachers_limit, wanted]))
    if context < wanted:
        logger.warning(
            f"The prompt and response limits add up to {wanted} tokens, but the context holds {context}. "
            f"A prompt may have at most {context - 1}, and a response ends where the context does."
        )
    return context
