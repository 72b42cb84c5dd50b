"""Decides whether a run uses images, and checks each of them against the model."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from configs.errors import LockstepError
from configs.roles import sharded_roles
from configs.schema import Config, DataConfig
from configs.sections import CRITIC, MODEL, ROLLOUT
from rollout.content import text_of
from rollout.prompts import Row
from trainer.data.images import MARK
from trainer.data.problems import BadRows
from workers.cluster.processes.cores import default_worker_count
from workers.media.picture import BadImage
from workers.media.refs import PlaceholderError
from workers.model.family import family_of
from workers.model.loading import POLICY_KEY, has_text_class
from workers.model.vision.kinds import KINDS
from workers.model.vision.processor import OPTIONS_KEY, read_processor
from workers.model.vision.tokens import PictureTokens

logger = logging.getLogger("lockstep")

_SWITCH = f"{MODEL}.use_images"
_WITH_IMAGES: dict[str, Any] = {"use_images": True, "use_remove_padding": True}
# They decide how many features a picture gives, and where they lie.
_OF_THE_TOWER = ("patch_size", "image_size", "spatial_merge_size", "temporal_patch_size")


def with_images_decided(config: Config, policy: Any, rows: Sequence[Row]) -> Config:
    """If the run uses images, every role's model says so. `policy` is the config of the policy's."""
    if not _uses_images(config, policy, next((row for row in rows if row.pictures), None)):
        if family_of(policy).vision and config.actor_rollout_ref.model.use_images is None:
            _refuse_marks(config, rows)
        _warn_of_idle_keys(config)
        return config
    roles = config.actor_rollout_ref
    if roles.rollout.name == "sglang" and policy.model_type == "gemma3":
        raise LockstepError(
            f"Gemma 3 with images is not supported on sglang, which has lost track of an image's tokens in a dialogue. "
            f"Set {ROLLOUT}.name to vllm or embedded."
        )
    roles = dataclasses.replace(roles, model=dataclasses.replace(roles.model, **_WITH_IMAGES))
    critic = dataclasses.replace(config.critic, model=dataclasses.replace(config.critic.model, **_WITH_IMAGES))
    if config.uses_critic and config.critic.model.use_images is False:
        raise LockstepError(f"{CRITIC}.model.use_images is false, but the critic reads the actor's images. Remove it.")
    for section in sorted({role.model_section for role in sharded_roles(config) if not role.model.use_remove_padding}):
        logger.warning(f"No effect, because rows with images are always packed: {section}.use_remove_padding.")
    return dataclasses.replace(config, actor_rollout_ref=roles, critic=critic)


def _uses_images(config: Config, policy: Any, with_image: Row | None) -> bool:
    model = config.actor_rollout_ref.model
    if not family_of(policy).vision:
        if with_image or model.use_images:
            cause = f"{with_image.origin} has an image" if with_image else f"{_SWITCH} is true"
            raise LockstepError(
                f"{cause}, but {model.path} is a {policy.model_type} model, which reads text only here. "
                f"Take a model of one of the types {', '.join(KINDS)}."
            )
        return False
    if with_image and model.use_images is False:
        raise LockstepError(f"{with_image.origin} has an image, but {_SWITCH} is false. Remove that key.")
    if model.use_images is None:
        return with_image is not None or not has_text_class(policy)
    return model.use_images


def _refuse_marks(config: Config, rows: Sequence[Row]) -> None:
    """The model could have seen the images that these stand for, and would train without them."""
    for row in rows:
        if any(MARK in text_of(message) for message in row.messages):
            raise LockstepError(
                f"{row.origin}: the prompt has an {MARK} placeholder, but no row has an image in the column "
                f"data.image_key={config.data.image_key}. Name one of its columns, {', '.join(row.columns):.300}. "
                f"If that is only text, set {_SWITCH}=false."
            )


def _warn_of_idle_keys(config: Config) -> None:
    values = {
        f"{MODEL}.freeze_vision_tower": config.actor_rollout_ref.model.freeze_vision_tower,
        f"{ROLLOUT}.limit_images": config.actor_rollout_ref.rollout.limit_images,
        OPTIONS_KEY: config.data.mm_processor_kwargs,
        "data.image_key": config.data.image_key != DataConfig.image_key,
    }
    idle = [key for key, value in values.items() if value]
    if idle:
        logger.warning(f"No effect, because no row has an image and {_SWITCH} is not true: {', '.join(idle)}.")


def check_same_tower(other: Any, policy: Any, key: str) -> None:
    """It gets the pixels and the placeholders that were made for the actor."""

    def described(config: Any) -> list[Any]:
        vision = family_of(config).vision
        if not vision:
            return []
        sizes = [getattr(config.vision_config, name, None) for name in _OF_THE_TOWER]
        return [type(vision), vision.placeholder, vision.patches_per_token, *sizes]

    if described(other) != described(policy):
        raise LockstepError(
            f"{key}: this {other.model_type} model does not read images as the actor does. "
            "Take the actor's model, or another of its family with the same patches."
        )


def picture_tokens(config: Config, policy: Any, tokenizer: Any) -> PictureTokens:
    vision = family_of(policy).vision
    assert vision
    if tokenizer.chat_template is None:
        raise LockstepError(f"{POLICY_KEY}: images need a chat template. Set {MODEL}.custom_chat_template.")
    roles = config.actor_rollout_ref
    options = config.data.mm_processor_kwargs
    processor = read_processor(roles.model, POLICY_KEY, vision, options)
    limit = (roles.rollout.limit_images, f"{ROLLOUT}.limit_images")
    return PictureTokens(vision, processor, options, tokenizer, config.data.max_image_pixels, *limit)


def with_sound_pictures(rows: list[Row]) -> list[Row]:
    """The rows whose pictures all decode. `check_pictures` names the others, and need not decode these again."""

    def is_sound(row: Row) -> bool:
        try:
            return all(picture.size for picture in row.pictures)
        except BadImage:
            return False

    if not any(row.pictures for row in rows):
        return rows
    with ThreadPoolExecutor(default_worker_count(1)) as threads:
        return list(itertools.compress(rows, threads.map(is_sound, rows)))


def check_pictures(rows: Sequence[Row], tokens: PictureTokens, key: str) -> None:
    """Decodes each one, and keeps only its size."""

    def problem_of(row: Row) -> str | None:
        if any(MARK in text_of(message) for message in row.messages):
            return f"the prompt has an {MARK} placeholder without an image. Add one in the column data.image_key."
        try:
            tokens.check_count(len(row.pictures))
        except PlaceholderError as error:
            return f"{error}. Raise it, or remove the row."
        for number, picture in enumerate(row.pictures, 1):
            try:
                tokens.read(picture)
            except BadImage as error:
                return f"image {number} {error}"
        return None

    problems = BadRows(key)
    with ThreadPoolExecutor(default_worker_count(1)) as threads:
        for row, problem in zip(rows, threads.map(problem_of, rows), strict=True):
            if problem:
                problems.add(row.file, f"{row.origin}: {problem}")
    problems.raise_any()
