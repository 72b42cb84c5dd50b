"""Checks that each teacher can read the student's tokens and rows, and reconciles their end tokens."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from configs.errors import LockstepError
from configs.schema import Config, DistillationConfig, TeacherConfig
from configs.schema.setting import with_setting
from configs.sections import MODEL
from rollout.engines.servers.sizes import check_split_heads
from rollout.prompts import Row
from trainer.data.problems import BadRows
from trainer.learning.teaching import teacher_of
from trainer.preflight.images import check_same_tower
from workers.model import files
from workers.model.family import family_of
from workers.model.loading import POLICY_KEY, has_text_class
from workers.parallel.layout_check import check_split_experts
from workers.training.distillation import MergedEnds

logger = logging.getLogger("lockstep")


@dataclass(frozen=True)
class Reconciled:
    config: Config  # Its student stops at the teachers' end tokens too, and each teacher says whether it sees images.
    ends: MergedEnds
    position_limit: int | None  # On a sequence, among the teachers that are servers.


def reconcile(config: Config, policy: Any, tokenizer: Any) -> Reconciled:
    """`policy` is the config of the student's model."""
    if not config.distillation.teachers:
        return Reconciled(config, MergedEnds(), None)
    student = config.actor_rollout_ref.model
    own_ends = set(files.eos_ids(student, policy, tokenizer, POLICY_KEY))
    all_ends = set(own_ends)
    differing = []
    limits = []
    for section, teacher in config.distillation.teachers.items():
        key = f"{section}.model_path"
        model = files.load_model_config(teacher.model, key)
        theirs = files.read_tokenizer(teacher.model.path, teacher.trust_remote_code, key, "Copy its own into it.")
        _check_vocabulary(teacher, key, model, theirs, policy, tokenizer)
        ends = set(files.eos_ids(teacher.model, model, theirs, key)) & set(range(family_of(policy).vocabulary_size))
        if ends != own_ends or theirs.eos_token_id != tokenizer.eos_token_id:
            differing.append(section)
        all_ends |= ends
        if _sees_images(teacher, model, bool(student.use_images)):
            if student.use_images:
                check_same_tower(model, policy, key)
            config = with_setting(config, f"{section}.use_images", True)
        if teacher.is_served:
            limits.append(_served_limit(teacher, section, model))
    _check_top_k(config.distillation, policy)
    limit = min(filter(None, limits), default=None)
    if config.actor_rollout_ref.rollout.ignore_eos:
        return Reconciled(config, MergedEnds(), limit)
    if all_ends != own_ends:
        added = ", ".join(tokenizer.convert_ids_to_tokens(sorted(all_ends - own_ends)))
        logger.info("A teacher ends with %s, so the student's responses and its export end there too.", added)
        section = "" if family_of(policy).text_config is policy else "text_config."
        config = with_setting(config, f"{MODEL}.override_config.{section}eos_token_id", sorted(all_ends))
    return Reconciled(config, _merged(config.distillation, sorted(all_ends), differing, tokenizer), limit)


def check_rows_have_teachers(config: DistillationConfig, rows: Sequence[Row]) -> None:
    problems = BadRows("distillation.teacher_key")
    teachers = config.teachers
    idle = dict(teachers)
    for row in rows:
        try:
            section = teacher_of(config, row)
        except LockstepError as error:
            problems.add(row.file, str(error))
            continue
        idle.pop(section, None)
        if not teachers[section].use_images and row.pictures:
            problems.add(row.file, f"{row.origin} has an image, but its teacher {section} reads text only.")
    problems.raise_any()
    for section, teacher in idle.items() if rows else ():
        logger.warning(f"No row has the {config.teacher_key} {teacher.key}, so {section} teaches nothing.")


def _check_vocabulary(teacher: TeacherConfig, key: str, model: Any, theirs: Any, policy: Any, tokenizer: Any) -> None:
    vocabulary = theirs.get_vocab()
    others = sorted((index, token) for token, index in tokenizer.get_vocab().items() if vocabulary.get(token) != index)
    fix = "Take a teacher of the student's family."
    if others:
        index, token = others[0]
        found = f"the id {vocabulary[token]}" if token in vocabulary else "no id"
        raise LockstepError(
            f"{key}: {teacher.model_path} has another vocabulary than the student, whose ids it must read. "
            f"{len(others):,} token(s) differ: {token!r} has {found} there, and {index} here. {fix}"
        )
    own, students = (family_of(each).vocabulary_size for each in (model, policy))
    if own < students:
        raise LockstepError(
            f"{key}: {teacher.model_path} has a vocabulary of {own:,} ids, but the student has {students:,}. {fix}"
        )


def _check_top_k(config: DistillationConfig, policy: Any) -> None:
    size = family_of(policy).vocabulary_size
    if config.distillation_loss.top_k > size:
        raise LockstepError(f"distillation.distillation_loss.topk is more than the student's {size} tokens. Lower it.")


def _sees_images(teacher: TeacherConfig, model: Any, run_has_images: bool) -> bool:
    if teacher.use_images is not None:
        return teacher.use_images
    return bool(family_of(model).vision) and (run_has_images or not has_text_class(model))


def _served_limit(teacher: TeacherConfig, section: str, model: Any) -> int | None:
    """A server scores a prompt, and so keeps a place for the token that it would generate."""
    inference = teacher.inference
    check_split_experts(inference, f"{section}.inference", model)
    check_split_heads(inference, f"{section}.inference", model)
    limit = min(filter(None, [inference.max_model_len, family_of(model).position_limit]), default=None)
    return limit and limit - 1


def _merged(config: DistillationConfig, ends: list[int], differing: Sequence[str], tokenizer: Any) -> MergedEnds:
    """A loss over the top k raises the teacher's own end token, sampled or not, and so needs no merging."""
    is_wanted = bool(differing) if config.merge_end_tokens is None else config.merge_end_tokens
    if not is_wanted or len(ends) < 2 or config.distillation_loss.top_k:
        return MergedEnds()
    names = ", ".join(tokenizer.convert_ids_to_tokens(ends))
    for section, teacher in config.teachers.items():
        if teacher.is_served:
            raise LockstepError(
                f"Student and teachers end their responses differently ({names}), and {teacher.inference.name} cannot "
                f"score those tokens as one. The student would learn not to end. Leave out {section}.inference.name, "
                "or set distillation.distillation_loss.loss_mode=forward_kl_topk."
            )
    logger.info("Distillation counts the end tokens %s as one.", names)
    return MergedEnds(tuple(ends))
