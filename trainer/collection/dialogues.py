"""The batch source of supervised training. Its sessions are read, so it has no engine, agent or scorer."""

import dataclasses
from collections.abc import Sequence

from reward.score import Score
from rollout.prompts import Row
from rollout.trajectory import Session, SessionId
from trainer.collection.scored import ScoredSession
from trainer.collection.source import Batch, SourceState
from trainer.data.dialogues import Dialogue
from trainer.data.stream import PromptStream, as_prompts
from trainer.step_log import StepLog


class DialogueSource:
    def __init__(self, stream: PromptStream, batch_size: int, val_rows: Sequence[Row]) -> None:
        self._stream = stream
        self._batch_size = batch_size
        self._val_rows = val_rows

    @property
    def state(self) -> SourceState:
        return SourceState(self._stream.position)

    def next_batch(self, step: int) -> Batch:
        sessions = _sessions(self._stream.draw(self._batch_size), f"step{step}")
        log = StepLog(step)
        tokens = sum(len(scored.session.final.ids) for scored in sessions)
        log.add({"training/global_step": step, "training/epoch": self._stream.position.epoch})
        log.add({"perf/total_num_tokens": tokens})
        return Batch(sessions, log)

    def validate(self, step: int) -> Batch:
        return Batch(_sessions(self._val_rows, "val"), StepLog(step))

    def follow_actor(self, step: int) -> StepLog:
        return StepLog(step)

    def abort(self) -> None:
        """Nothing runs between calls."""

    def free_devices(self) -> None:
        """It uses none."""

    def abandon(self) -> None:
        """No call waits for anything."""


def _sessions(rows: Sequence[Row], label: str) -> list[ScoredSession]:
    sessions = []
    for prompt in as_prompts(rows, label):
        row = prompt.row
        assert isinstance(row, Dialogue) and row.trajectory
        opening, turns = row.messages[: row.first_reply], row.messages[row.first_reply :]
        session = Session(SessionId(prompt.uid, 0), [row.trajectory], {"stop_reason": "completed"}, messages=turns)
        sessions.append(ScoredSession(dataclasses.replace(row, messages=opening), session, Score(0.0, is_blank=True)))
    return sessions
