"""Has each sequence read by its teacher, and measures how far the actor is from them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from configs.errors import LockstepError
from configs.schema import DistillationConfig
from rollout.prompts import Row
from trainer.data.cells import is_blank, value_at
from trainer.learning.experience import Experience
from trainer.step_log import Metrics, StepLog
from workers.cluster.pool import Pool
from workers.model.flops import Work
from workers.roles.handles import Reader, Role
from workers.tokens.arrays import Floats, Ints, segment_sums
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import (
    CANDIDATES,
    TEACHER_LOG_PROBS,
    TEACHER_TOP_IDS,
    TEACHER_TOP_LOG_PROBS,
    TOP_IDS,
    TOP_LOG_PROBS,
    Column,
    Columns,
)
from workers.training.distillation import MergedEnds


def teacher_of(config: DistillationConfig, row: Row) -> str:
    """The name of its role."""
    teachers = config.teachers
    if len(teachers) == 1:
        return next(iter(teachers))
    column = config.teacher_key
    value = row.data_source if column == "data_source" else value_at(row.columns, column)
    for name, teacher in teachers.items():
        if not is_blank(value) and teacher.key == str(value).strip():
            return name
    keys = ", ".join(str(teacher.key) for teacher in teachers.values())
    raise LockstepError(
        f"{row.origin}: its {column} is {value!r:.80}, and the teachers' keys are {keys}. Add a teacher with that key, "
        "or name another column in distillation.teacher_key."
    )


@dataclass(frozen=True)
class Teaching:
    """The settings, with what only the models' files could decide."""

    config: DistillationConfig
    vocabulary_size: int  # The student's.
    banned_ids: tuple[int, ...] = ()
    ends: MergedEnds = field(default_factory=MergedEnds)


class Lesson:
    """The teachers' part of one step. `columns` is filled once all its `jobs` have run."""

    def __init__(
        self, teaching: Teaching, teachers: Mapping[str, Reader], experience: Experience, log: StepLog
    ) -> None:
        self._teaching = teaching
        self._teachers = teachers
        self._experience = experience
        self._batch = experience.batch.only()
        self._log = log
        self._top_k = teaching.config.distillation_loss.top_k
        actions = self._batch.num_actions
        self.columns: dict[Column[Any], Any] = {TEACHER_LOG_PROBS: np.empty(actions, np.float32)}
        if self._top_k:
            self.columns[TEACHER_TOP_IDS] = np.empty((actions, self._top_k), np.int32)
            self.columns[TEACHER_TOP_LOG_PROBS] = np.empty((actions, self._top_k), np.float32)

    def jobs(self) -> list[tuple[Pool, Callable[[], None]]]:
        experience = self._experience
        names = experience.per_sequence([teacher_of(self._teaching.config, each.row) for each in experience.sessions])
        jobs: list[tuple[Pool, Callable[[], None]]] = []
        for name, teacher in self._teachers.items():
            sequences = np.flatnonzero((names == name) & (self._batch.action_counts > 0))
            if len(sequences):
                jobs.append((teacher.pool, partial(self._read, teacher, sequences)))
        return jobs

    def reverse_kl(self, actor: Role[Any]) -> Metrics:
        """By data source: the mean over its tokens. It estimates the KL if they were sampled as in training."""
        experience = self._experience
        ends = self._teaching.ends
        batch = self._batch.with_columns(ends.asked_of(self._batch))
        gaps = ends.log_probs(batch, actor.read(batch)) - self.columns[TEACHER_LOG_PROBS]
        per_session = zip(
            segment_sums(gaps, experience.action_offsets), np.diff(experience.action_offsets), strict=True
        )
        totals: dict[str, Floats] = defaultdict(partial(np.zeros, 2))
        for scored, own in zip(experience.sessions, per_session, strict=True):
            totals[scored.row.data_source] += own
        samples = len(experience.sessions) // experience.prompts
        return {
            f"val-core/{source}/reverse_kl/mean@{samples}": total / tokens
            for source, (total, tokens) in totals.items()
            if tokens
        }

    def _read(self, teacher: Reader, sequences: Ints) -> None:
        ends = self._teaching.ends
        own = self._batch.select(sequences)
        if not teacher.spec.model.use_images and any(map(own.media_of, range(len(own)))):
            raise LockstepError(f"A session has an image, but {teacher.spec.path_key} reads text only. Take another.")
        with self._log.timed("teacher"):
            outputs = teacher.read(own.with_columns(self._asked_of(own)))
        places = self._batch.actions_of(sequences)
        self.columns[TEACHER_LOG_PROBS][places] = ends.log_probs(own, outputs)
        if self._top_k:
            self.columns[TEACHER_TOP_IDS][places], self.columns[TEACHER_TOP_LOG_PROBS][places] = self._sayable(outputs)
        if isinstance(teacher, Role) and len(self._teachers) == 1:
            self._log.work["teacher"] = teacher.cost.forward(Work.of(self._batch, sequences)), teacher.pool.peak_rate

    def _asked_of(self, batch: TokenBatch) -> dict[Column[Any], Ints]:
        if self._top_k:  # Only their number matters.
            return {CANDIDATES: np.zeros((batch.num_actions, self._top_k), np.int32)}
        return self._teaching.ends.asked_of(batch)

    def _sayable(self, outputs: Columns) -> tuple[Ints, Floats]:
        """The teacher's top k, without the tokens that the student cannot give any probability."""
        ids = outputs[TOP_IDS]
        is_sayable = (ids < self._teaching.vocabulary_size) & ~np.isin(ids, self._teaching.banned_ids)
        return np.where(is_sayable, ids, 0), np.where(is_sayable, outputs[TOP_LOG_PROBS], -np.inf)
